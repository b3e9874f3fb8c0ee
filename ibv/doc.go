// Package ibv has the plain values and errors of the verbs interface. Its constants have the values of
// their counterparts in libibverbs, so the man pages apply.
//
// Packages device, cq and qp have names of their own for these types and for the usual constants. Look here
// for their fields and methods, and for the rest of the constants.
package ibv

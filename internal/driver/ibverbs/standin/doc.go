// Package standin holds the tests of package ibverbs on a stand-in for libibverbs, which plays providers
// and releases that no test host has. They need a C compiler and no device, so they stay out of the guest.
package standin

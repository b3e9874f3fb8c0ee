// Package handovertest passes a listening socket from one server to the next, as a restart does.
package handovertest

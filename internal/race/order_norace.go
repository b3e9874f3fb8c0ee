//go:build !race

package race

// Sending is called before bytes leave.
func Sending() {}

// Received is called after bytes have arrived.
func Received() {}

// Package race tells the race detector of the order that a message gives. The detector sees none in
// mapped memory or raw system calls, and would report as a race what a message orders.
package race

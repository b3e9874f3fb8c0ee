// Package cq has completion queues, and the futures that they resolve.
//
// Nobody writes a polling loop. A goroutine that waits for a [Future] polls the queue for a moment
// and then sleeps. The device's reactor fetches completion events, acknowledges them in batches,
// arms the queue again and drains it.
package cq

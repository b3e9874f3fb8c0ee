// Package rc carries frames on reliable-connection queue pairs: of a NIC for the rdma transport, and
// of the soft device for shm and tcp, with a peer of wire version 1 or under injected faults.
//
//	Transport            one for an endpoint: the budget of pinned memory
//	  Shard              one for each reactor
//	    deviceContext    one for each device in use: its protection domain and completion queue
//	      memory         pools, and registration
//	      receiveQueue   the shared receive queue, and its slots
//	      receiveStock   or, on a device without one, the memory that links borrow for long receives
//	      router         takes completions to their links
//	      sendResources  completion queue entries and staging memory, which links wait for in turn
//	      Link           one for each connection: a queue pair and the handshake's socket
//	        sendQueue    frames and operations on their way out
//	        ownReceives  its receives, if it has no shared queue
//	        remoteAccess memory windows and one-sided operations
//
// A frame goes out through sendQueue.Next and sendQueue.Push, and comes in through router.Complete.
// Every size and threshold is in sizes.go.
package rc

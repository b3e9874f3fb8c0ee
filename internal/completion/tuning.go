package completion

import "time"

// Batches.
const (
	// PollBatch is the most completions that a Sink is given at once.
	PollBatch = 32
	// AckBatch is how many events are acknowledged with one call, which takes a lock in the library.
	AckBatch = 64
	// turnPolls bounds one turn, so that a busy queue cannot starve the others.
	turnPolls = 16
)

// Spinning.
const (
	// maxSpinners lets a sender and a reader of one queue each keep a processor.
	maxSpinners = 2
	// A round of polls shares one reading of the clock, and on a NIC one call into C. Either takes
	// about a microsecond.
	pollsPerRound, spinsPerRound = 8, 32

	// The limit of a spin is longSpin times the cost of waking, within these bounds. That outlasts the
	// answer of a peer who has to be woken first.
	minSpin, maxSpin = 10 * time.Microsecond, time.Millisecond
	longSpin         = 3
	// parkCost is the processor time that going to sleep takes, besides that of being woken.
	parkCost = 10 * time.Microsecond
	// assumedWake stands for the cost of waking until it has been measured.
	assumedWake = 20 * time.Microsecond
	// The cost of waking is the median of wakeSamples, and is measured again when it is wakeLifetime old.
	wakeSamples  = 5
	wakeLifetime = 100 * time.Millisecond
	// maxSkips bounds the back-off, in waits that do not spin. Spinning in vain then costs a light load
	// about a microsecond for each wait.
	maxSkips = 255
	// maxExcused bounds the time that a spin's clock leaves out, because other goroutines ran or had yet
	// to post. More would keep this processor from the network poller for too long.
	maxExcused = 500 * time.Microsecond
)

// Yielding. runtime.Gosched wakes an idle thread, which costs more than a round trip.
const (
	// So a spinner calls it every eagerYield only if it is known to be in some goroutine's way, and
	// otherwise half-way through its spin, or after lateYield.
	eagerYield, lateYield = 2 * time.Microsecond, 50 * time.Microsecond
	// sharingSpins is for how many spins it counts as in the way after another goroutine has posted.
	sharingSpins = 16
	// The runtime preempts a goroutine that has run for 10 ms. If it finds that one in a call into C, it
	// takes its processor, and then wakes its monitor every 20 µs. Yielding before that is far cheaper.
	sliceYield = 4 * time.Millisecond
	// threadYield is how often a spinner that is in no goroutine's way lets the kernel run another
	// thread, which may be the peer.
	threadYield = 8 * time.Microsecond
	// A yield that takes longer than crowdedYield waited for a goroutine to be preempted. Parking is
	// quicker than that, so spinners stop yielding until a park has been as short as uncrowdedPark.
	crowdedYield, uncrowdedPark = 5 * time.Millisecond, time.Millisecond
)

// Deferred arming.
const (
	// A queue that its pollers have left is armed within two periods. A period is the limit of a spin,
	// but at least minDeferral, since each costs a system call.
	minDeferral = 500 * time.Microsecond
	// deferralStreak is how many visits in a row must have come back in time, with nobody parking,
	// before arming is deferred although others sleep on the queue.
	deferralStreak = 16
)

var epoch = time.Now()

func clock() time.Duration { return time.Since(epoch) }

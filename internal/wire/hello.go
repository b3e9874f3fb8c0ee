package wire

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/internal/fabric"
)

// A Transport names a way to carry a connection. A peer may list names that are unknown here.
type Transport string

// The known transports.
const (
	SHM  Transport = "shm"
	RDMA Transport = "rdma"
	TCP  Transport = "tcp"
)

// A Feature names an optional part of the protocol, which is used only if both hellos list it.
type Feature string

// The features.
const (
	// FeaturePullAhead lets the receiver of a large message pull an extent while it reads the one before.
	FeaturePullAhead Feature = "pull-ahead"
	// FeatureBareFrames lets a data frame go without a trailer, and with a BareTag as its immediate.
	FeatureBareFrames Feature = "bare-frames"
	// FeatureYield lets an idle sender give back what its credit window has grown by.
	FeatureYield Feature = "yield"
	// FeatureNativeSHM and FeatureNativeTCP have their transport carry frames without the soft device.
	FeatureNativeSHM Feature = "native-shm"
	FeatureNativeTCP Feature = "native-tcp"
	// FeatureBareStream makes a stream on the native tcp transport the socket itself.
	FeatureBareStream Feature = "bare-stream"
	// FeatureRoutes lets a Grant or an Offer on a NIC have a Route, so that it needs no memory window.
	FeatureRoutes Feature = "routes"
	// FeatureRails, with FeatureRoutes, lets a connection use several pairs of NICs.
	FeatureRails Feature = "rails"
	// FeatureFrameCredit lets a queue pair without a shared receive queue announce its receives in Signals.
	FeatureFrameCredit Feature = "frame-credit"
	// FeatureShortProbe has a short probe go before the full one on a NIC, and lets a Proposal lower the MTU.
	FeatureShortProbe Feature = "short-probe"
)

// Features is a set of features.
type Features []Feature

// Has reports whether the set holds a feature.
func (f Features) Has(feature Feature) bool { return slices.Contains(f, feature) }

// Intersect returns the features that are in both sets.
func (f Features) Intersect(other Features) Features {
	var both Features
	for _, feature := range f {
		if other.Has(feature) {
			both = append(both, feature)
		}
	}
	return both
}

// A Hello describes an endpoint.
type Hello struct {
	Window     int `json:"window"`
	MaxMessage int `json:"maxMessage"`
	// Host and Network are digests of the boot and of the network namespace.
	Host    string `json:"host"`
	Network string `json:"network"`
	User    int    `json:"user"`
	// Transports and Features are what the sender offers, from version 2 on.
	Transports []Transport `json:"transports,omitempty"`
	Features   Features    `json:"features,omitempty"`
	// Nonce and Start are as in an Attach, for the native transports.
	Nonce []byte `json:"nonce,omitempty"`
	Start uint32 `json:"start,omitempty"`
	// Meeting names the socket on which a server takes shared memory.
	Meeting []byte `json:"meeting,omitempty"`
	// Folder says that the sender has a folder for such sockets.
	Folder bool `json:"folder,omitempty"`
	// Socket is the client's address and the server's, as the sender sees them. If both hellos have one and
	// they differ, a proxy may be between, and each side writes a byte now and then to a socket that would be idle.
	Socket string `json:"socket,omitempty"`
	// Declines says why the sender does not offer a transport.
	Declines map[Transport]string `json:"declines,omitempty"`
	// Candidates are the sender's RDMA addresses. From version 2 on, ReadStep leaves a zero
	// Candidate in place of each that it does not understand, so that the others keep their indexes.
	Candidates []fabric.Candidate `json:"candidates,omitempty"`
}

// Offers reports whether the sender offers a transport. In version 1 it offers each of that
// version's three that it does not decline.
func (h *Hello) Offers(transport Transport, version Version) bool {
	if version >= Version2 {
		return slices.Contains(h.Transports, transport)
	}
	_, declined := h.Declines[transport]
	return !declined && (transport == SHM || transport == RDMA || transport == TCP)
}

// A receivedHello leaves the candidates undecoded, so that each can fail alone.
type receivedHello struct {
	Hello
	Candidates []json.RawMessage `json:"candidates"` // hides the Hello's
}

func (r *receivedHello) parse(version Version) (*Hello, error) {
	hello := r.Hello
	switch {
	case hello.Window < MinWindow || hello.Window > MaxWindow:
		return nil, fmt.Errorf("window of %d bytes", hello.Window)
	case hello.MaxMessage < 0:
		return nil, fmt.Errorf("message limit of %d bytes", hello.MaxMessage)
	case len(hello.Nonce) != NonceSize && (hello.Features.Has(FeatureNativeSHM) || hello.Features.Has(FeatureNativeTCP)):
		return nil, fmt.Errorf("nonce of %d bytes", len(hello.Nonce))
	case len(r.Candidates) > fabric.MaxCandidates:
		return nil, fmt.Errorf("%d RDMA addresses", len(r.Candidates))
	}
	for transport, reason := range hello.Declines {
		hello.Declines[transport] = Reason(reason)
	}
	for _, text := range r.Candidates {
		candidate, err := parseCandidate(text)
		if err != nil && version == Version1 {
			return nil, err // the peer would rank the candidate, and so try other pairs than ours
		}
		hello.Candidates = append(hello.Candidates, candidate)
	}
	return &hello, nil
}

// parseCandidate returns the zero Candidate with any error.
func parseCandidate(text json.RawMessage) (fabric.Candidate, error) {
	var candidate fabric.Candidate
	if err := json.Unmarshal(text, &candidate); err != nil {
		return fabric.Candidate{}, err
	}
	if err := candidate.Validate(); err != nil {
		return fabric.Candidate{}, err
	}
	return candidate, nil
}

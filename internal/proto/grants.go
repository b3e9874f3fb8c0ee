package proto

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Rights say what a peer may do with granted memory, as a Grant frame encodes it.
type Rights uint8

// The rights, which may be combined.
const (
	AllowRead Rights = 1 << iota
	AllowWrite
	AllowAtomic

	AllRights = AllowRead | AllowWrite | AllowAtomic
)

func (r Rights) access() driver.Access {
	var access driver.Access
	if r&AllowRead != 0 {
		access |= driver.AccessRemoteRead
	}
	if r&AllowWrite != 0 {
		access |= driver.AccessRemoteWrite
	}
	if r&AllowAtomic != 0 {
		access |= driver.AccessRemoteAtomic
	}
	return access
}

// Use is what memory is pinned for, to be granted with these rights.
func (r Rights) Use() transport.Use { return transport.Use{Rights: r.access()} }

// MaxGrants is how many grants each side of a connection may have open.
const MaxGrants = 4096

// ErrTooManyGrants is the error of one more.
var ErrTooManyGrants = fmt.Errorf("the connection is at its limit of %d grants", MaxGrants)

// The states of a grant that we have given:
//
//	granted --Revoke--> revoking --the peer's Revoked--> invalidating --completion--> revoked
type grantState uint8

const (
	granted grantState = iota
	revoking
	invalidating
	revoked
)

// A Grant is memory of ours that the peer may use.
type Grant struct {
	ID uint32
	// Signal is told when Revoked becomes true.
	Signal   Signal
	Exposure transport.Exposure
	state    grantState
}

// Revoked reports whether the peer can no longer reach the memory.
func (g *Grant) Revoked() bool { return g.state == revoked }

// A HeldGrant is memory of the peer's that we may use.
type HeldGrant struct {
	Addr   uint64
	Size   int
	Key    uint32
	Route  wire.Route
	Rights Rights
}

// Grants holds the open grants of a connection, in both directions. Its methods need the send lock.
type Grants struct {
	peer                *Peer
	given               map[uint32]*Grant
	held                map[uint32]*HeldGrant
	lastGiven, lastHeld uint32
}

// Init is called before any other method.
func (s *Grants) Init(peer *Peer) { s.peer = peer }

// CheckGrant says why view cannot be granted with these rights, on a link with these abilities.
func CheckGrant(view mem.View, rights Rights, can transport.Abilities) error {
	readOnly := view.Block.Chunk().Access()&driver.AccessLocalWrite == 0
	switch {
	case can.Windows != nil:
		return can.Windows
	case rights == 0 || rights&^AllRights != 0:
		return fmt.Errorf("invalid rights %#x: combine AllowRead, AllowWrite and AllowAtomic", uint8(rights))
	case len(view.Data) == 0:
		return errors.New("the buffer is empty")
	case readOnly && rights != AllowRead:
		return errors.New("memory that was registered read-only can be granted with AllowRead alone")
	case readOnly && !can.ReadOnly:
		return fmt.Errorf("this peer cannot be granted read-only memory: upgrade it, or map the memory writable: %w", errors.ErrUnsupported)
	case uint64(len(view.Data)) > driver.MaxWindowSize && !can.AnySize:
		return fmt.Errorf("%d bytes is over the %d that this peer can be granted at once: grant them in parts: %w",
			len(view.Data), driver.MaxWindowSize, errors.ErrUnsupported)
	}
	return view.Check()
}

// Full reports whether Give would be one too many.
func (s *Grants) Full() bool { return len(s.given) >= MaxGrants }

// Give opens view to the peer, as g. It returns false if that needs a pin.
func (s *Grants) Give(g *Grant, view mem.View, rights Rights, pin transport.Pin) bool {
	if g.Exposure = s.peer.Remote.Expose(view, rights.Use(), pin); g.Exposure == nil {
		return false
	}
	if s.given == nil {
		s.given = map[uint32]*Grant{}
	}
	s.lastGiven++
	g.ID, s.given[s.lastGiven] = s.lastGiven, g
	sendExposure(s.peer.Link, wire.KindGrant, g.Exposure, view, wire.Control{ID: g.ID, Offset: uint64(rights)})
	return true
}

// sendExposure queues a Grant or an Offer, which tells the peer how to reach view.
func sendExposure(link transport.Link, kind wire.Kind, e transport.Exposure, view mem.View, control wire.Control) {
	control.Key, control.Addr, control.Length = e.Key(), mem.Addr(view.Data), uint64(len(view.Data))
	f := transport.SendControl(link, kind, 0, control)
	f.Body = e.Route().Append(f.Body)
}

// Revoke asks the peer to stop using a grant, unless that has been asked or the connection is ending.
func (s *Grants) Revoke(g *Grant) {
	if g.state == granted && s.peer.Closing.UseErr == nil {
		g.state = revoking
		transport.SendControl(s.peer.Link, wire.KindRevoke, 0, wire.Control{ID: g.ID})
	}
}

// RevokeAll is called once the link has been freed, and its memory windows with it.
func (s *Grants) RevokeAll() {
	for _, g := range s.given {
		s.finishRevoke(g)
	}
}

func (s *Grants) finishRevoke(g *Grant) {
	delete(s.given, g.ID)
	g.state, g.Exposure = revoked, nil
	g.Signal.Broadcast()
}

// Receive handles a Grant, a Revoke or a Revoked.
func (s *Grants) Receive(f *wire.Frame) error {
	_, held := s.held[f.ID]
	given := s.given[f.ID]
	switch {
	case f.Kind == wire.KindGrant && f.ID == s.lastHeld+1 && len(s.held) < MaxGrants &&
		f.Offset <= uint64(AllRights) && int(f.Length) > 0:
		if s.held == nil {
			s.held = map[uint32]*HeldGrant{}
		}
		s.lastHeld++
		s.held[f.ID] = &HeldGrant{f.Addr, int(f.Length), f.Key, wire.ParseRoute(f.Payload), Rights(f.Offset)}
	case f.Kind == wire.KindRevoke && held:
		delete(s.held, f.ID)
		// Without the fence, the answer could overtake our reads of that memory.
		transport.SendControl(s.peer.Link, wire.KindRevoked, 0, wire.Control{ID: f.ID}).Fence = true
	case f.Kind == wire.KindRevoked && given != nil && given.state == revoking:
		given.state = invalidating
		s.peer.Remote.Invalidate(given.Exposure, func() { s.finishRevoke(given) })
	default:
		return outOfTurn(f)
	}
	return nil
}

// Arrived reports whether the peer's grant with this id has come, whether or not it is still open.
func (s *Grants) Arrived(id uint32) bool { return int32(id-s.lastHeld) <= 0 }

// Held looks up a grant of the peer's.
func (s *Grants) Held(id uint32) (*HeldGrant, error) {
	if err := s.peer.Closing.UseErr; err != nil {
		return nil, err
	}
	if held := s.held[id]; held != nil {
		return held, nil
	}
	return nil, ErrRevoked
}

// AtomicSize is that of the integer which an atomic operation works on.
const AtomicSize = 8

// maxOperation is the longest read or write, whose length a completion and a packet can still hold.
const maxOperation = 2 << 30

// Check says why an operation on n bytes may not go to a range of the grant. The device would end
// the connection over such a mistake. A negative size stands for a range outside the grant.
func (g *HeldGrant) Check(op driver.Op, n, offset, size int, can *transport.Abilities) error {
	needs, name := AllowAtomic, "AllowAtomic"
	switch op {
	case driver.OpRead:
		needs, name = AllowRead, "AllowRead"
	case driver.OpWrite:
		needs, name = AllowWrite, "AllowWrite"
	default:
	}
	switch {
	case size < 0:
		return fmt.Errorf("the remote range was sliced outside its grant of %d bytes", g.Size)
	case uint64(n) > maxOperation:
		return fmt.Errorf("%d bytes is over one operation's limit of %d: use a block list", n, uint64(maxOperation))
	case n > size:
		return fmt.Errorf("%d bytes do not fit the remote range of %d", n, size)
	case g.Rights&needs == 0:
		return fmt.Errorf("the grant lacks %s", name)
	case needs != AllowWrite && !can.Reads, needs == AllowAtomic && !can.Atomics:
		return fmt.Errorf("one of the two devices cannot %v: %w", op, errors.ErrUnsupported)
	case needs == AllowAtomic && (g.Addr+uint64(offset))%AtomicSize != 0:
		return fmt.Errorf("the remote integer is not aligned to %d bytes", AtomicSize)
	}
	return nil
}

// A token is a version, the start of the granting side's nonce, and the grant's id in 4 bytes.
const (
	// TokenSize is the length of a grant's token.
	TokenSize    = 13
	tokenVersion = 1
	tokenTag     = TokenSize - 1 - 4
)

// Token names a grant of the side that has this nonce.
func Token(nonce [wire.NonceSize]byte, id uint32) []byte {
	token := append(make([]byte, 0, TokenSize), tokenVersion)
	token = append(token, nonce[:tokenTag]...)
	return binary.LittleEndian.AppendUint32(token, id)
}

// ParseToken undoes Token.
func ParseToken(nonce [wire.NonceSize]byte, token []byte) (id uint32, err error) {
	switch {
	case len(token) > 0 && token[0] != tokenVersion:
		return 0, fmt.Errorf("the token has version %d, and only %d is known", token[0], tokenVersion)
	case len(token) != TokenSize:
		return 0, fmt.Errorf("the token has %d bytes, and not %d", len(token), TokenSize)
	case string(token[1:][:tokenTag]) != string(nonce[:tokenTag]):
		return 0, errors.New("the token was not made by the peer of this connection")
	}
	return binary.LittleEndian.Uint32(token[1+tokenTag:]), nil
}

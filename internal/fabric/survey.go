package fabric

import (
	"errors"
	"io/fs"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// surveyLifetime bounds how long a change goes unseen if it raises no event, as a new device does.
const surveyLifetime = time.Second

// Devices gives a Survey the host's RDMA devices.
type Devices interface {
	// List names the devices that are present.
	List() ([]string, error)
	// Borrow returns an open device, which stays open until release is called.
	Borrow(name string) (device driver.Device, release func(), err error)
}

// A Survey lists the host's RDMA addresses. Querying every port is slow, so it keeps each list for
// a second, or until Invalidate. It is safe for concurrent use.
type Survey struct {
	devices Devices
	only    Restriction
	explain func(error) error
	subnets func() map[netip.Addr]int
	root    fs.FS

	generation atomic.Uint64 // counts the calls of Invalidate

	mu       sync.Mutex // held across a listing, so that a burst of callers shares one
	listings []listing
}

// A listing is the outcome of one pass over the devices.
type listing struct {
	selectors []Selector
	local     netip.Addr

	started    time.Time
	generation uint64
	candidates []Candidate
	err        error
}

// NewSurvey returns a survey of devices. It passes each failure through explain, which may add a
// diagnosis.
func NewSurvey(devices Devices, only Restriction, explain func(error) error) *Survey {
	return &Survey{devices: devices, only: only, explain: explain, subnets: hostSubnets, root: os.DirFS("/")}
}

// Invalidate makes later calls of Candidates query the devices again. It never blocks, so an event
// handler may call it. Call it too when a device is closed after a failure, since the device may
// have other addresses when it is opened again.
func (s *Survey) Invalidate() { s.generation.Add(1) }

// ChangesAddresses reports whether an async event calls for Survey.Invalidate.
func ChangesAddresses(event driver.EventType) bool {
	switch event {
	case driver.EventPortActive, driver.EventPortError, driver.EventGIDChange, driver.EventLIDChange,
		driver.EventPKeyChange, driver.EventDeviceFatal:
		return true
	}
	return false
}

// Candidates lists the addresses for channels on the selected ports, best first for a socket
// whose own address is local. The list is shared, so the caller must not change it. If there is no
// address, the error gives each device's reason, and is never older than the call.
func (s *Survey) Candidates(selectors []Selector, local netip.Addr) ([]Candidate, error) {
	asked := time.Now()
	s.mu.Lock()
	defer s.mu.Unlock()
	generation := s.generation.Load() // read first, so that an event during the listing outdates it
	s.listings = slices.DeleteFunc(s.listings, func(l listing) bool {
		return l.generation != generation || !l.servesCallAt(asked)
	})
	for _, l := range s.listings {
		if l.local == local && slices.Equal(l.selectors, selectors) {
			return l.candidates, l.err
		}
	}
	l := listing{selectors: slices.Clone(selectors), local: local, started: time.Now(), generation: generation}
	h := newHost(local, s.subnets)
	h.Restriction = s.only
	l.candidates, l.err = s.list(selectors, h)
	s.listings = append(s.listings, l)
	return l.candidates, l.err
}

// servesCallAt shares a failure only with the callers that were already waiting when it began.
func (l listing) servesCallAt(asked time.Time) bool {
	if l.err != nil {
		return l.started.After(asked)
	}
	return asked.Sub(l.started) < surveyLifetime
}

func (s *Survey) list(selectors []Selector, h host) ([]Candidate, error) {
	names, err := s.devices.List()
	if err == nil {
		names, err = Select(names, selectors)
	}
	if err != nil {
		return nil, s.explain(err)
	}
	var all []Candidate
	var failures []error
	isFar := newFarTest(s.root)
	for _, name := range names {
		found, err := s.listDevice(name, selectors, h)
		if err != nil {
			failures = append(failures, err)
			continue
		}
		far := isFar(name)
		for _, c := range found {
			c.Far = far
			all = append(all, c)
		}
	}
	if len(all) > 0 {
		slices.SortStableFunc(all, byRank)
		return all, nil
	}
	for i, err := range failures {
		failures[i] = s.explain(err)
	}
	return nil, errors.Join(failures...)
}

func (s *Survey) listDevice(name string, selectors []Selector, h host) ([]Candidate, error) {
	device, release, err := s.devices.Borrow(name)
	if err != nil {
		return nil, err
	}
	defer release()
	if device.Attr().Quirks.Has(driver.QuirkNoRC) {
		return nil, &unusableError{name, "has no reliable connections, which channels need"}
	}
	return candidates(device, selectors, h)
}

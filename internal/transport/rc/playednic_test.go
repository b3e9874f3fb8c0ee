//go:build linux

package rc

import (
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/soft"
)

// A playedNIC is the soft device with what soft.Faults lacks: a port speed, a view of rights, sizes
// and deregistrations, and failures to close.
type playedNIC struct {
	soft.Driver
	gbps float64

	limits      chan int // each that a shared receive queue was given
	deregisters atomic.Pointer[func()]
	wedged      atomic.Bool // queue pairs can be neither stopped nor destroyed
	closeFails  atomic.Bool // a device reports an error, having closed

	mu  sync.Mutex
	log nicLog
}

type nicLog struct {
	registered []driver.Access
	boundOver  []driver.Access // the rights of the region under each bind
	qps        []driver.QP
	bareFrames int
}

func newPlayedNIC(faults *soft.Faults, gbps float64) *playedNIC {
	return &playedNIC{Driver: soft.Driver{Options: soft.Options{Faults: faults}}, gbps: gbps, limits: make(chan int, 256)}
}

func (n *playedNIC) note(change func(*nicLog)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	change(&n.log)
}

func (n *playedNIC) seen() (log nicLog) {
	n.note(func(l *nicLog) { log = *l })
	return log
}

func (n *playedNIC) Open(name string) (driver.Device, error) {
	device, err := n.Driver.Open(name)
	if err != nil {
		return nil, err
	}
	return playedDevice{device, n}, nil
}

type playedDevice struct {
	driver.Device
	nic *playedNIC
}

func (d playedDevice) Port(port uint8) (driver.PortAttr, error) {
	attr, err := d.Device.Port(port)
	attr.Gbps = d.nic.gbps
	return attr, err
}

func (d playedDevice) AllocPD() (driver.PD, error) {
	pd, err := d.Device.AllocPD()
	if err != nil {
		return nil, err
	}
	return playedPD{pd, d.nic}, nil
}

func (d playedDevice) Close() error {
	if d.nic.closeFails.Load() {
		return errors.Join(d.Device.Close(), syscall.EIO)
	}
	return d.Device.Close()
}

type playedPD struct {
	driver.PD
	nic *playedNIC
}

func (p playedPD) Register(memory []byte, access driver.Access) (driver.MR, error) {
	region, err := p.PD.Register(memory, access)
	if err != nil {
		return nil, err
	}
	p.nic.note(func(l *nicLog) { l.registered = append(l.registered, access) })
	return playedMR{region, p.nic, access}, nil
}

// Close starts the log afresh, which leaves out the trial that a NIC begins with.
func (p playedPD) Close() error {
	p.nic.note(func(l *nicLog) { *l = nicLog{} })
	return p.PD.Close()
}

func (p playedPD) CreateSRQ(config driver.SRQConfig) (driver.SRQ, error) {
	srq, err := p.PD.CreateSRQ(config)
	if err != nil {
		return nil, err
	}
	return playedSRQ{srq, p.nic}, nil
}

func (p playedPD) CreateQP(config driver.QPConfig) (driver.QP, error) {
	if srq, ok := config.SRQ.(playedSRQ); ok {
		config.SRQ = srq.SRQ
	}
	qp, err := p.PD.CreateQP(config)
	if err != nil {
		return nil, err
	}
	p.nic.note(func(l *nicLog) { l.qps = append(l.qps, qp) })
	return playedQP{qp, p.nic}, nil
}

type playedMR struct {
	driver.MR
	nic    *playedNIC
	access driver.Access
}

func (m playedMR) Close() error {
	if watch := m.nic.deregisters.Load(); watch != nil {
		(*watch)()
	}
	return m.MR.Close()
}

type playedSRQ struct {
	driver.SRQ
	nic *playedNIC
}

func (s playedSRQ) SetLimit(limit int) error {
	err := s.SRQ.SetLimit(limit)
	select {
	case s.nic.limits <- limit:
	default: // the test is not looking
	}
	return err
}

type playedQP struct {
	driver.QP
	nic *playedNIC
}

func (q playedQP) PostSend(wrs []driver.SendWR) (int, error) {
	wrs = slices.Clone(wrs)
	for i := range wrs {
		if wrs[i].Op == driver.OpSendImm {
			q.nic.note(func(l *nicLog) { l.bareFrames++ })
		}
		if wrs[i].Op == driver.OpBind {
			region := wrs[i].Region.(playedMR)
			wrs[i].Region = region.MR
			q.nic.note(func(l *nicLog) { l.boundOver = append(l.boundOver, region.access) })
		}
	}
	return q.QP.PostSend(wrs)
}

func (q playedQP) Modify(attr driver.QPAttr, mask driver.QPMask) error {
	if q.nic.wedged.Load() {
		return syscall.EIO
	}
	return q.QP.Modify(attr, mask)
}

func (q playedQP) Close() error {
	if q.nic.wedged.Load() {
		return syscall.EIO
	}
	return q.QP.Close()
}

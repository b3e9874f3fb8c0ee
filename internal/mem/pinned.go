package mem

import "github.com/verbena-rdma/verbena/internal/driver"

// A Pinned is a memory region that was made for one use, beside any that its chunk has.
type Pinned struct {
	MR     driver.MR
	n      int
	domain *Domain
}

// Pin registers data in pd, which need not be the domain's own, and counts it as registered in the domain.
// It is outside the budget.
func (d *Domain) Pin(pd driver.PD, data []byte, access driver.Access) (*Pinned, error) {
	mr, err := pd.Register(data, access)
	if err != nil {
		return nil, err
	}
	d.registered.Add(int64(len(data)))
	return &Pinned{mr, len(data), d}, nil
}

// Len is the number of bytes.
func (p *Pinned) Len() int { return p.n }

// Close deregisters the region. It is called once.
func (p *Pinned) Close() error {
	if err := p.MR.Close(); err != nil {
		return err
	}
	p.domain.registered.Add(-int64(p.n))
	return nil
}

package main

import (
	"context"
	"fmt"
	"io"
	"net"
	"strconv"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/qp"
)

const (
	recordFormat = "%04x:%06x:%06x:%x\x00"
	recordSize   = 52
	// srqRecords is how many records ibv_srq_pingpong sends, however many it uses.
	srqRecords = 256
	done       = "done\x00"
)

// meet swaps addresses over TCP and connects. The server answers only once it is ready, and the
// client sends first.
func (p *player) meet(ctx context.Context, out io.Writer, listen listenFunc) error {
	records, err := p.ownRecords(out)
	if err != nil {
		return err
	}
	conn, err := p.dial(ctx, listen)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()

	// The stock tools read once, so each of these is a single Write.
	if p.host != "" {
		if _, err := conn.Write(records); err != nil {
			return err
		}
	}
	theirs := make([]byte, len(records))
	if _, err := io.ReadFull(conn, theirs); err != nil {
		return fmt.Errorf("read the remote address: %w", err)
	}
	for i, r := range p.order {
		if err := r.connect(out, theirs[i*recordSize:][:recordSize]); err != nil {
			return err
		}
	}
	if p.host != "" {
		_, err = io.WriteString(conn, done)
	} else if _, err = conn.Write(records); err == nil {
		_, err = io.ReadFull(conn, make([]byte, len(done)))
	}
	return err
}

func (p *player) dial(ctx context.Context, listen listenFunc) (net.Conn, error) {
	address := net.JoinHostPort(p.host, strconv.Itoa(p.port))
	if p.host != "" {
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}
	listener, err := listen("tcp", address)
	if err != nil {
		return nil, err
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	return listener.Accept()
}

func (p *player) ownRecords(out io.Writer) (records []byte, err error) {
	port, err := p.device.Port(uint8(p.ibPort))
	addresses, separator := make([]qp.Address, 1), ","
	switch p.kind {
	case "srq":
		addresses = make([]qp.Address, srqRecords)
	case "ud":
		separator = ":" // as ibv_ud_pingpong has it
	}
	for i, a := range addresses {
		if i < len(p.order) {
			if a = p.order[i].Address(); p.gidIndex < 0 && port.LinkLayer == device.LinkInfiniBand {
				a.GID = device.GID{} // a stock tool with no -g could not answer one
			}
			fmt.Fprintf(out, "  local address:  LID 0x%04x, QPN 0x%06x, PSN 0x%06x%s GID %v\n", a.LID, a.QP, a.PSN, separator, a.GID)
		}
		records = fmt.Appendf(records, recordFormat, a.LID, a.QP, a.PSN, a.GID[:])
	}
	return records, err
}

func (r *rally) connect(out io.Writer, record []byte) error {
	var a qp.Address
	var gid []byte
	if _, err := fmt.Sscanf(string(record), recordFormat, &a.LID, &a.QP, &a.PSN, &gid); err != nil || len(gid) != len(a.GID) {
		return fmt.Errorf("the remote address %q is not a pingpong's", record)
	}
	a.GID = device.GID(gid)
	fmt.Fprintf(out, "  remote address: LID 0x%04x, QPN 0x%06x, PSN 0x%06x, GID %v\n", a.LID, a.QP, a.PSN, a.GID)
	if r.Type() != qp.UD {
		return r.Connect(a)
	}
	handle, err := r.NewAddressHandle(a)
	r.to = []qp.Option{qp.To(handle)}
	return err
}

package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"syscall"

	"github.com/verbena-rdma/verbena/device"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/driver/ibverbs"
	"github.com/verbena-rdma/verbena/internal/hardware"
	"github.com/verbena-rdma/verbena/qp"
)

// NewQP creates the connection's queue pair, which can post receives at once and the rest once it
// is connected. Call it once, before Connect or Accept. The connection closes it.
//
// Config is as for [qp.New], with any queues made on [Conn.Device]. The type is RC, and the route
// gives Port, GID, MTU, ServiceLevel and TrafficClass, so leave those unset. It also gives the
// default AckTimeout, which is about 2 s on RoCE.
func (c *Conn) NewQP(config *qp.Config) (q *qp.QP, err error) {
	var own qp.Config
	if config != nil {
		own = *config
	}
	err = c.locked(func() error {
		switch {
		case c.pair != nil:
			return errors.New("it has one already")
		case cmp.Or(own.Type, qp.RC) != qp.RC:
			return fmt.Errorf("the Type is %v, and not RC: %w", own.Type, errors.ErrUnsupported)
		case own.Port != 0 || own.GID != nil || own.MTU != 0 || own.ServiceLevel != 0 || own.TrafficClass != 0:
			return errors.New("the route gives Port, GID, MTU, ServiceLevel and TrafficClass, so they cannot be set")
		}
		own.Manual, own.Port = true, c.route.Port
		if q, err = qp.New(c.device, &own); err != nil {
			return err
		}
		c.config = own
		if err := c.advance(q, qp.StateInit, nil); err != nil {
			return errors.Join(err, q.Close())
		}
		c.pair = q
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("create the queue pair for %v: %w", c.route.Remote, err)
	}
	return q, nil
}

// advance moves q to the next state. The kernel knows the path and what the peer has said, and
// agreed has the depths that we are about to accept, if any.
func (c *Conn) advance(q *qp.QP, to qp.State, agreed *ibverbs.CMParams) error {
	attr, err := c.id.QPAttr(to)
	if err != nil {
		return err
	}
	if agreed != nil {
		attr.MaxReadsIn, attr.MaxReadsOut = agreed.ReadsIn, agreed.ReadsOut
	}
	// With a depth of 0 a read would wait for ever. With 1, a peer that serves none refuses it.
	attr.MaxReadsOut = max(attr.MaxReadsOut, 1)
	attr.State, attr.Access = to, qp.AccessRead|qp.AccessWrite
	if c.device.Info().Capabilities.Has(device.Atomics) {
		attr.Access |= qp.AccessAtomic
	}
	attr.Retries, attr.RNRRetries = hardware.Retries, hardware.RNRForever
	attr.MinRNRTimer = hardware.RNRTimer // the kernel proposes 655 ms
	if c.config.NoRNRRetry {
		attr.RNRRetries = 0
	}
	if c.config.AckTimeout > 0 {
		attr.Timeout = hardware.AckTimeout(c.config.AckTimeout)
	}
	required, _, _ := driver.Transition(qp.RC, to-1, to)
	return q.Modify(qp.Attr(attr), required)
}

func (c *Conn) makeReady(agreed *ibverbs.CMParams) error {
	if err := c.advance(c.pair, qp.StateRTR, agreed); err != nil {
		return err
	}
	return c.advance(c.pair, qp.StateRTS, agreed)
}

// begin claims the connection for Connect or Accept, and gives what to tell the peer. An error
// leaves the connection as it was.
func (c *Conn) begin(from stage, data []byte, limit int) (params ibverbs.CMParams, err error) {
	err = c.locked(func() error {
		if err := cmp.Or(c.requireLocked(from), checkData(data, limit)); err != nil {
			return err
		}
		if c.pair == nil {
			return errors.New("the connection has no queue pair; call NewQP first")
		}
		info := c.device.Info()
		params = ibverbs.CMParams{
			PrivateData: data, QP: c.pair.Num(), SRQ: c.config.SRQ != nil,
			Retries: hardware.Retries, RNRRetries: hardware.RNRForever,
			ReadsIn: uint8(min(info.MaxReadsIn, math.MaxUint8)), ReadsOut: uint8(min(info.MaxReadsOut, math.MaxUint8)),
		}
		c.stage = connecting
		return nil
	})
	return params, err
}

// finish closes a connection whose set-up has failed.
func (c *Conn) finish(err error) error {
	if err != nil {
		c.cancel(err)
		return errors.Join(err, c.Close())
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.stage = connected
	return nil
}

// Connect asks the peer for a connection, with up to [MaxConnectData] bytes of private data, and
// waits for the answer. A refusal is a [*RejectError].
//
// A mistake in the call leaves the Conn as it was. Any other failure closes it, as does the end of
// ctx before Connect returns.
func (c *Conn) Connect(ctx context.Context, privateData []byte) error {
	params, err := c.begin(resolved, privateData, MaxConnectData)
	if err == nil {
		err = c.finish(c.connect(ctx, params))
	}
	if err != nil {
		return fmt.Errorf("connect to %v: %w", c.route.Remote, err)
	}
	return nil
}

func (c *Conn) connect(ctx context.Context, params ibverbs.CMParams) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	response, err := c.step(ctx, ibverbs.CMConnectResponse, func() error { return c.id.Connect(params) })
	if err != nil {
		return err
	}
	return c.locked(func() error {
		c.peer = response.Params
		if err := c.makeReady(nil); err != nil {
			return err
		}
		return c.id.Establish()
	})
}

// Accept grants a request, with up to [MaxAcceptData] bytes of private data, and waits until the
// client is ready too. It fails as [Conn.Connect] does, also if the client has given up.
func (c *Conn) Accept(ctx context.Context, privateData []byte) error {
	params, err := c.begin(requested, privateData, MaxAcceptData)
	if err == nil {
		err = c.finish(c.accept(ctx, params))
	}
	if err != nil {
		return fmt.Errorf("accept %v: %w", c.route.Remote, err)
	}
	return nil
}

func (c *Conn) accept(ctx context.Context, params ibverbs.CMParams) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	_, err := c.step(ctx, ibverbs.CMEstablished, func() error {
		params.ReadsIn, params.ReadsOut = min(params.ReadsIn, c.peer.ReadsIn), min(params.ReadsOut, c.peer.ReadsOut)
		err := c.makeReady(&params)
		if err == nil {
			err = c.id.Accept(params)
		}
		if errors.Is(err, syscall.EINVAL) { // the kernel reports no event for a request before its accept
			return fmt.Errorf("the client has given up, or its request is invalid: %w", err)
		}
		return err
	})
	return err
}

// Reject refuses a request, with up to [MaxRejectData] bytes of private data, and closes the Conn.
// A mistake in the call leaves the Conn as it was.
func (c *Conn) Reject(privateData []byte) error {
	var sendErr error
	err := c.locked(func() error {
		if err := cmp.Or(c.requireLocked(requested), checkData(privateData, MaxRejectData)); err != nil {
			return err
		}
		c.cancel(errConnClosed)
		sendErr = c.id.Reject(privateData)
		return nil
	})
	if err == nil {
		err = errors.Join(sendErr, c.Close())
	}
	if err != nil {
		return fmt.Errorf("reject %v: %w", c.route.Remote, err)
	}
	return nil
}

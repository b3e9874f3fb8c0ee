package proto

import (
	"errors"
	"io"
	"net"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/verbena-rdma/verbena/internal/transport"
	"github.com/verbena-rdma/verbena/internal/transport/fake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	errCut = errors.New("the link was cut")

	closingFrames = map[string]wire.Trailer{
		"fin":        {Kind: wire.KindFin},
		"closingFin": {Kind: wire.KindFin, Flags: wire.FlagClosing},
		"finAck":     {Kind: wire.KindFinAck},
	}
)

// A closingLink says that its frames have reached the peer once it is told so.
type closingLink struct {
	fake.Link
	reached bool
}

func (l *closingLink) Reached(transport.Ticket) bool { return l.reached }

// playClosing runs a script of calls and of arriving frames, up to the first error.
func playClosing(c *Closing, link *closingLink, script string) (err error) {
	for step := range strings.FieldsSeq(script) {
		switch step {
		case "CloseWrite":
			err = c.CloseWrite(link)
		case "Close":
			c.Close(link, false)
		case "Answer":
			c.Answer(link)
		case "reached":
			link.reached = true
		case "End":
			c.End(errCut, true)
		case "EndInMessage":
			c.End(errCut, false)
		default:
			err = c.Receive(&wire.Frame{Trailer: closingFrames[step]})
		}
		if err != nil {
			break
		}
	}
	return err
}

func TestClosingTransitions(t *testing.T) {
	type refusals struct{ send, use, recv error }
	var (
		closed   = refusals{net.ErrClosed, net.ErrClosed, net.ErrClosed}
		peerGone = refusals{errPeerClosed, errPeerClosed, io.EOF}
		cut      = refusals{errCut, errCut, errCut}
	)
	for script, want := range map[string]struct {
		sends     string
		refuses   refusals
		complete  bool
		err, loss error
	}{
		"Answer":                          {},
		"CloseWrite CloseWrite":           {sends: "fin", refuses: refusals{send: ErrWriteClosed}},
		"fin Answer":                      {refuses: refusals{recv: io.EOF}},
		"Close reached":                   {sends: "closingFin", refuses: closed},
		"CloseWrite Close":                {sends: "fin closingFin", refuses: closed},
		"Close finAck":                    {sends: "closingFin", refuses: closed, complete: true},
		"Close finAck End":                {sends: "closingFin", refuses: closed, complete: true, err: net.ErrClosed},
		"Close End":                       {sends: "closingFin", refuses: closed, err: errCut, loss: errCut},
		"closingFin CloseWrite":           {refuses: peerGone},
		"fin closingFin Answer Answer":    {sends: "finAck", refuses: peerGone},
		"closingFin Answer reached":       {sends: "finAck", refuses: peerGone},
		"closingFin Close reached":        {refuses: closed},
		"closingFin Answer Close":         {sends: "finAck", refuses: closed},
		"closingFin Answer Close reached": {sends: "finAck", refuses: closed, complete: true},
		"Close closingFin finAck Answer":  {sends: "closingFin finAck", refuses: closed},
		"Close closingFin Answer reached": {sends: "closingFin finAck", refuses: closed, complete: true},
		"Close closingFin End":            {sends: "closingFin", refuses: closed, err: net.ErrClosed},
		"closingFin End Answer":           {refuses: peerGone, err: io.EOF},
		"closingFin EndInMessage":         {refuses: refusals{errPeerClosed, errPeerClosed, errCut}, err: errCut, loss: errCut},
		"fin End":                         {refuses: refusals{errCut, errCut, io.EOF}, err: errCut, loss: errCut},
		"fin EndInMessage":                {refuses: cut, err: errCut, loss: errCut},
		"End":                             {refuses: cut, err: errCut, loss: errCut},
		"End Close":                       {refuses: closed, err: errCut, loss: errCut},
	} {
		t.Run(script, func(t *testing.T) {
			var c Closing
			var link closingLink
			require.NoError(t, playClosing(&c, &link, script))
			link.Push(transport.Now)
			var sent, due []wire.Trailer
			for _, f := range link.Take() {
				sent = append(sent, f.Trailer)
			}
			for name := range strings.FieldsSeq(want.sends) {
				due = append(due, closingFrames[name])
			}
			require.Equal(t, due, sent)
			require.Equal(t, want.refuses, refusals{c.SendErr, c.UseErr, c.RecvErr})
			require.Equal(t, want.complete, c.Complete(&link))
			require.Equal(t, want.err, c.Err())
			require.Equal(t, want.loss, c.Loss())
		})
	}
}

func TestClosingRefusesAStepOutOfTurn(t *testing.T) {
	for script, want := range map[string]error{
		"finAck":                       wire.ErrProtocol,
		"CloseWrite finAck":            wire.ErrProtocol,
		"Close finAck finAck":          wire.ErrProtocol,
		"fin fin":                      wire.ErrProtocol,
		"closingFin fin":               wire.ErrProtocol,
		"closingFin closingFin":        wire.ErrProtocol,
		"closingFin Answer closingFin": wire.ErrProtocol,
		"Close CloseWrite":             net.ErrClosed,
		"End CloseWrite":               errCut,
	} {
		require.ErrorIs(t, playClosing(new(Closing), new(closingLink), script), want, script)
	}
}

package rpc

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/channel"
)

var (
	// ErrUnavailable means that there was no connection, so the call was not sent and is safe to
	// make again. The error also matches the reason.
	ErrUnavailable = errors.New("rpc: the server is unavailable")
	// ErrUnknownMethod means that the server has no handler of that name.
	ErrUnknownMethod = errors.New("rpc: unknown method")
	// ErrPanic means that the handler panicked. The value and the stack go to the server's log.
	ErrPanic = errors.New("rpc: the handler panicked")
	// ErrServerClosed is what Serve returns after Shutdown or Close.
	ErrServerClosed = errors.New("rpc: the server is closed")
)

// An Error is a handler's error, as its caller gets it. A handler returns or wraps one to choose
// the Code.
type Error struct {
	// Code means what the application says. It is 0 if the handler's error had none.
	Code uint32
	// Message is the text of the handler's error, cut to 1 KiB.
	Message string
	// Details is any bytes, up to MaxMetadataSize, such as a marshalled message that says more.
	Details string
}

func (e *Error) Error() string { return e.Message }

// Is matches an *Error with the same Code, other than 0, so that both sides can share sentinels.
func (e *Error) Is(target error) bool {
	other, ok := target.(*Error)
	return ok && e.Code != 0 && e.Code == other.Code
}

const maxErrorText = 1 << 10

// replyError is the error that a reply stands for, or nil.
func replyError(f *frame, method string, text []byte) error {
	if f.status == statusOK {
		return nil
	}
	text = text[:min(len(text), maxErrorText)]
	switch f.status {
	case statusUnknownMethod:
		return fmt.Errorf("%w %q", ErrUnknownMethod, method)
	case statusPanic:
		return fmt.Errorf("%w in method %q", ErrPanic, method)
	case statusExpired:
		return context.DeadlineExceeded
	case statusTooLarge:
		return &tooLargeError{"rpc: the reply was not sent: " + string(text)}
	default:
		return &Error{Code: uint32(f.value), Message: string(text), Details: f.envelope.details}
	}
}

// A tooLargeError has the server's words for a channel.ErrTooLarge.
type tooLargeError struct{ text string }

func (e *tooLargeError) Error() string { return e.text }
func (e *tooLargeError) Unwrap() error { return channel.ErrTooLarge }

func outOfTurn(f *frame) error {
	if f.kind.namesStream() {
		return violation("its message of kind %d for stream %d is out of turn", f.kind, f.stream)
	}
	return violation("its message of kind %d for call %d is out of turn", f.kind, f.slot)
}

func violation(format string, args ...any) error {
	return fmt.Errorf("rpc: %w: %s", channel.ErrProtocol, fmt.Sprintf(format, args...))
}

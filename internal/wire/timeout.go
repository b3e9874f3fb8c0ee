package wire

// Timeout returns an error that says what did not happen in time, and matches another. It is a
// net.Error by itself, since net.OpError and net/http look no deeper.
func Timeout(text string, matches error) error { return &timeoutError{text, matches} }

type timeoutError struct {
	text    string
	matches error
}

func (e *timeoutError) Error() string   { return e.text }
func (e *timeoutError) Unwrap() error   { return e.matches }
func (e *timeoutError) Timeout() bool   { return true }
func (e *timeoutError) Temporary() bool { return false }

package ibv_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/verbena-rdma/verbena/ibv"
)

// These texts are the keys of channel's CompletionErrors, and so the labels of users' metrics.
func TestTheTextOfAStatusNeverChanges(t *testing.T) {
	for value, text := range map[ibv.Status]string{
		0: "success", 1: "local length error", 2: "local operation error", 4: "local protection error", 5: "flushed",
		6: "window bind error", 7: "bad response", 8: "local access error", 9: "remote invalid request",
		10: "remote access error", 11: "remote operation error", 12: "the peer does not answer",
		13: "the peer has no receive posted", 19: "fatal error", 21: "general error",
	} {
		assert.Equal(t, text, value.String())
	}
}

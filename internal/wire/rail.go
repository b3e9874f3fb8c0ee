package wire

import (
	"encoding/json"

	"github.com/verbena-rdma/verbena/internal/fabric"
)

// A RailEnd is the payload of a frame that describes a queue pair which is made after the handshake.
type RailEnd struct {
	Attach Attach `json:"attach"`
	// Address is where that queue pair is now, which may differ from what the hello said.
	Address fabric.Candidate `json:"address"`
}

// Append encodes the end.
func (e *RailEnd) Append(dst []byte) []byte {
	text, _ := json.Marshal(e) // it has no type that could fail
	return append(dst, text...)
}

// ParseRailEnd decodes and checks a payload.
func ParseRailEnd(payload []byte) (*RailEnd, error) {
	end := new(RailEnd)
	err := json.Unmarshal(payload, end)
	if err == nil {
		err = end.Attach.check()
	}
	if err == nil {
		err = end.Address.Validate()
	}
	if err != nil {
		return nil, Violation("it described a rail wrongly: " + Reason(err.Error()))
	}
	return end, nil
}

package rpc

import (
	"cmp"
	"fmt"
	"log/slog"
)

// ServerConfig configures a Server. Nil and the zero value work.
type ServerConfig struct {
	// Workers is how many handlers of calls run at once. Connections take turns at them. While several
	// connections hold workers, the last eighth is kept for those that hold none. The default is 256.
	Workers int
	// MaxCalls is how many calls one connection may have in flight, up to 65535, and so the most
	// workers that it can hold. Further callers wait. The default is 128.
	MaxCalls int
	// MaxBytes bounds the request bodies of those calls, at 1 GiB or less. One body that is longer
	// may be in flight beside them, and so may short ones that add up to an eighth as much. A connection
	// also starts no handler while this much of its replies, less one, is unsent. The default is 64 MiB.
	MaxBytes int
	// Logger gets panics, and clients that break the protocol. The default is slog.Default, so that
	// no panic goes unseen.
	Logger *slog.Logger
	// MaxStreams is how many streams one connection may have open, up to 1048576. Further callers
	// wait. The default is 1024.
	MaxStreams int
}

func (c *ServerConfig) withDefaults() (ServerConfig, error) {
	config := *cmp.Or(c, &ServerConfig{})
	switch {
	case config.Workers < 0:
		return config, fmt.Errorf("rpc: Workers is %d, and cannot be negative", config.Workers)
	case config.MaxCalls < 0 || config.MaxCalls > maxSlots:
		return config, fmt.Errorf("rpc: MaxCalls is %d, and must be from 0 to %d", config.MaxCalls, maxSlots)
	case config.MaxBytes < 0 || config.MaxBytes > maxBody:
		return config, fmt.Errorf("rpc: MaxBytes is %d, and must be from 0 to %d", config.MaxBytes, maxBody)
	case config.MaxStreams < 0 || config.MaxStreams > maxStreams:
		return config, fmt.Errorf("rpc: MaxStreams is %d, and must be from 0 to %d", config.MaxStreams, maxStreams)
	}
	config.Workers = cmp.Or(config.Workers, 256)
	config.MaxCalls = cmp.Or(config.MaxCalls, 128)
	config.MaxBytes = cmp.Or(config.MaxBytes, 64<<20)
	config.MaxStreams = cmp.Or(config.MaxStreams, 1024)
	config.Logger = cmp.Or(config.Logger, slog.Default())
	return config, nil
}

func (c *ServerConfig) limits() limits { return limits{c.MaxCalls, c.MaxBytes, c.MaxStreams} }

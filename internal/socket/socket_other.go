//go:build !linux

package socket

import (
	"errors"
	"net"
)

func detach(conn net.Conn) (*Socket, error) {
	return nil, errors.Join(errors.ErrUnsupported, conn.Close())
}

func pair() (int, *net.UnixConn, error) { return -1, nil, errors.ErrUnsupported }

func closeFD(int) error { return errors.ErrUnsupported }

func sendByte(int) error { return errors.ErrUnsupported }

func discardBytes(int) (int, error) { return 0, errors.ErrUnsupported }

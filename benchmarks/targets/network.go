package main

import (
	"context"
	"errors"
	"net"

	"github.com/verbena-rdma/verbena/channel"
)

const loopback = "127.0.0.1:0"

// A network makes the connections under a stock library, which runs the same code on each.
type network struct {
	name      string
	transport channel.Transport // of Verbena's streams; empty for package net
}

var (
	plainTCP   = network{name: "TCP"}
	shmStreams = network{"Verbena", channel.SHM}
	tcpStreams = network{"Verbena's tcp", channel.TCP}
	networks   = []network{plainTCP, shmStreams, tcpStreams}
)

type dialFunc func(ctx context.Context, network, address string) (net.Conn, error)

// A streamServer serves until it is stopped, and closes the listener.
type streamServer func(net.Listener) error

func open(transport channel.Transport) (*channel.Endpoint, error) {
	return channel.Open(&channel.Config{Transport: transport})
}

// serve listens on loopback and runs a server, which the caller must stop when ctx ends.
func (n network) serve(ctx context.Context, announce func(net.Addr), server streamServer) error {
	listen := func(address string) (net.Listener, error) { return net.Listen("tcp", address) }
	if n != plainTCP {
		ep, err := open(n.transport)
		if err != nil {
			return err
		}
		defer ep.Close()
		listen = ep.ListenStream
	}
	listener, err := listen(loopback)
	if err != nil {
		return err
	}
	announce(listener.Addr())
	if err := server(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

// client builds a client on the network's dial function. Hanging up closes its endpoint too.
func (n network) client(build func(dialFunc) (caller, func() error, error)) (call caller, hangUp func() error, err error) {
	if n == plainTCP {
		return build(new(net.Dialer).DialContext)
	}
	ep, err := open(n.transport)
	if err != nil {
		return nil, nil, err
	}
	call, closeClient, err := build(ep.DialContext)
	if err != nil {
		return nil, nil, errors.Join(err, ep.Close())
	}
	return call, func() error { return errors.Join(closeClient(), ep.Close()) }, nil
}

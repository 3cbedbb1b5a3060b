// Package sni holds a client to the name that its connection was granted for,
// so that an address that many sites share opens only that one.
package sni

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/openshell/openshell/policy"
)

// Protocol is what a client was found to speak.
type Protocol string

// The protocols that carry a server's name.
const (
	TLS   Protocol = "TLS"
	HTTP1 Protocol = "HTTP"
	HTTP2 Protocol = "HTTP/2"
)

// Violation is a message that was kept from the server.
type Violation struct {
	Protocol Protocol
	// Named is the other host, or empty if the message could not be read.
	Named string
}

func (v *Violation) Error() string {
	if v.Named == "" {
		return fmt.Sprintf("the server's name could not be read from its %s", v.Protocol)
	}
	return fmt.Sprintf("its %s names another host, %s", v.Protocol, v.Named)
}

// Pass copies a client's bytes to its server, unchanged, for as long as they could
// name a host. It returns nil when the rest needs no check. Bytes are held back
// only once they are known to be TLS or HTTP, so no other protocol is delayed.
func Pass(server io.Writer, client io.Reader, name string) error {
	return pass(newReplayBuffer(server, client), name)
}

// PassEagerly is Pass for a client that sends no more until its last bytes have passed. The
// start of a message goes on as soon as it is clear that it names no other host so far.
func PassEagerly(server io.Writer, client io.Reader, name string) error {
	t := newReplayBuffer(server, client)
	t.isEager = true
	return pass(t, name)
}

func pass(t *replayBuffer, name string) error {
	defer t.release()
	for {
		more, err := passMessage(t, name)
		if err := cmp.Or(t.failure, err); err != nil {
			return err
		}
		if !more {
			return t.flush()
		}
		t.cut()
	}
}

func passMessage(t *replayBuffer, name string) (more bool, err error) {
	t.mode, t.checkStart, t.checked = sniffing, nil, 0
	switch sniff(t) {
	case startsTLS:
		t.checkStart = func(start []byte) error { return checkHelloStart(start, name) }
		return false, checkHello(t, name)
	case startsHTTP1:
		t.checkStart = func(start []byte) error { return checkRequestStart(start, name) }
		return true, passRequest(t, name)
	case startsHTTP2:
		return false, passFrames(t, name)
	case asksForTLS:
		return true, nil
	}
	return false, nil
}

// checkAuthority takes HOST or HOST:PORT. A message that names no host can open no other.
func checkAuthority(protocol Protocol, authority, name string) error {
	if authority == "" {
		return nil
	}
	if host, port, err := net.SplitHostPort(authority); err == nil && strings.Trim(port, "0123456789") == "" {
		authority = host
	}
	named, err := policy.NormalizeHost(authority)
	if err != nil || named != name {
		return &Violation{protocol, named}
	}
	return nil
}

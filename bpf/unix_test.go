package bpf

import (
	"bufio"
	"fmt"
	"io"
	"net"
	"testing"

	"golang.org/x/sys/unix"
)

func newAbstractRig(t *testing.T) *rig {
	r := newRig(t)
	var name unix.Utsname
	check(t, unix.Uname(&name))
	var major, minor int
	must(fmt.Sscanf(unix.ByteSliceToString(name.Release[:]), "%d.%d", &major, &minor))
	err := r.GuardAbstractSockets()
	if err != nil && (major < 6 || (major == 6 && minor < 7)) {
		t.Skip("hooks on Unix sockets need Linux 6.7")
	} else if err != nil {
		t.Fatalf("%+v", err)
	}
	return r
}

func listenUnix(t *testing.T, network, name string) {
	var socket io.Closer
	if network == "unixgram" {
		socket = must(net.ListenPacket(network, name))
	} else {
		socket = must(net.Listen(network, name))
	}
	t.Cleanup(func() { socket.Close() })
}

func TestTheHostsAbstractSocketsAreOutOfReach(t *testing.T) {
	r := newAbstractRig(t)
	listenUnix(t, "unix", "@stream")
	listenUnix(t, "unixgram", "@datagram")
	listenUnix(t, "unixpacket", "@packet")
	path := t.TempDir() + "/socket"
	listenUnix(t, "unix", path)
	r.newRun(1).expect(
		`socket(AF_UNIX).connect("\0stream")`, "EPERM",
		`socket(AF_UNIX, SOCK_SEQPACKET).connect("\0packet")`, "EPERM",
		`socket(AF_UNIX, SOCK_DGRAM).connect("\0datagram")`, "EPERM",
		`socket(AF_UNIX, SOCK_DGRAM).sendto(b"", "\0datagram")`, "EPERM",
		`socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b"", "\0datagram")`, "EPERM",
		`socket(AF_UNIX).connect("\0nobody")`, "ECONNREFUSED",
		fmt.Sprintf("socket(AF_UNIX).connect(%q)", path), "ok",

		// Neither a failed bind nor a socket with nearly the same address makes a name the run's own.
		`socket(AF_UNIX).bind("\0stream")`, "EADDRINUSE",
		`a = socket(AF_UNIX, SOCK_DGRAM); a.bind("\0stream")`, "ok",
		`b = socket(AF_UNIX); b.bind("\0stream\0"); b.listen()`, "ok",
		`c = socket(AF_UNIX); c.bind("\0srteam"); c.listen()`, "ok",
		`socket(AF_UNIX).connect("\0stream")`, "EPERM",
	)
	must(net.Dial("unix", "@stream")).Close()
}

func TestARunReachesItsOwnAbstractSockets(t *testing.T) {
	newAbstractRig(t).newRun(1).expect(
		`import random
held = []
for length in list(range(108)) + [20] * 600:
    for kind in [SOCK_STREAM, SOCK_SEQPACKET] if length != 20 else [SOCK_STREAM]:
        name = b"\0" + random.randbytes(length)
        held.append(socket(AF_UNIX, kind)); held[-1].bind(name); held[-1].listen()
for server in held: socket(AF_UNIX, server.type).connect(server.getsockname())`, "ok",
		`server = socket(AF_UNIX, SOCK_DGRAM); server.bind(b"\0" + b"\xff" * 107)`, "ok",
		`client = socket(AF_UNIX, SOCK_DGRAM); client.bind(""); client.sendto(b"?", server.getsockname())`, "ok",
		`server.sendto(b"!", server.recvfrom(1)[1]); assert client.recv(1) == b"!"`, "ok",
		`client.connect(server.getsockname()); client.send(b"?")`, "ok",
	)
}

func TestAnAbstractNameBelongsToWhoeverHasItNow(t *testing.T) {
	r := newAbstractRig(t)
	holder := r.newRun(1).command(python, "-uc", `
from socket import *
s = socket(AF_UNIX); s.bind("\0name"); s.listen()
print(socket(AF_UNIX).connect_ex("\0name")); input()
s.close()
print(socket(AF_UNIX).connect_ex("\0name")); input()
print(socket(AF_UNIX).connect_ex("\0name"))`)
	input, output := must(holder.StdinPipe()), bufio.NewReader(must(holder.StdoutPipe()))
	check(t, holder.Start())
	expect := func(want unix.Errno) {
		t.Helper()
		var got unix.Errno
		must(fmt.Fscanln(output, &got))
		if got != want {
			t.Errorf("got errno %d, want %d", got, want)
		}
	}
	expect(0)
	r.newRun(1).expect(`socket(AF_UNIX).connect("\0name")`, "EPERM")
	must(fmt.Fprintln(input))
	expect(unix.ECONNREFUSED)
	listenUnix(t, "unix", "@name")
	must(fmt.Fprintln(input))
	expect(unix.EPERM)
	check(t, holder.Wait())
}

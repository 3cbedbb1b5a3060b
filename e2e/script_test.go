package e2e

import (
	"bufio"
	"crypto/sha256"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/kerneltest"
)

// A step is one thing that a scripted client or server does with its connection.
type step struct {
	Do    action
	Bytes []byte
	Count int
}

type action int

const (
	nothing action = iota
	send
	sendfile // sends Bytes from a file
	read     // reads Count bytes
	drain    // reads to the end of the stream
	dawdle   // does nothing for a moment
	listen   // reads for a moment, and gives up
	shutdown
	dropTLS // closes the socket without TLS's alert
	reset
)

// A scriptedConn notes whether its socket has ended, which TLS hides.
type scriptedConn struct {
	net.Conn
	sawFIN bool
}

func (c *scriptedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	c.sawFIN = errors.Is(err, io.EOF)
	return n, err
}

// play takes the steps, closes the connection, and returns what it has seen. secure is nil for cleartext.
func play(socket *net.TCPConn, secure func(net.Conn) *tls.Conn, steps []step) (seen []string) {
	_ = socket.SetDeadline(time.Now().Add(kerneltest.Timeout))
	below := &scriptedConn{Conn: socket}
	conn, closeWrite := net.Conn(below), socket.CloseWrite
	if secure != nil {
		secured := secure(below)
		conn, closeWrite = secured, secured.CloseWrite
	}
	defer conn.Close()
	for _, s := range steps {
		var got []byte
		var err error
		switch s.Do {
		case send:
			if len(s.Bytes) > 0 {
				_, err = conn.Write(s.Bytes)
			}
		case sendfile:
			err = sendFromFile(socket, s.Bytes)
		case read:
			got, err = io.ReadAll(io.LimitReader(conn, int64(s.Count)))
		case drain:
			got, err = io.ReadAll(conn)
			seen = append(seen, fmt.Sprint("FIN before the end of the stream: ", below.sawFIN))
		case dawdle:
			time.Sleep(30 * time.Millisecond)
		case listen:
			_ = conn.SetReadDeadline(time.Now().Add(50 * time.Millisecond))
			got, err = io.ReadAll(conn)
			_ = conn.SetReadDeadline(time.Now().Add(kerneltest.Timeout))
		case shutdown:
			err = closeWrite()
		case dropTLS:
			err = socket.Close()
		case reset:
			awaitAcknowledged(socket)
			check(socket.SetLinger(0))
			err = socket.Close()
		}
		if len(got) > 0 || err != nil {
			seen = append(seen, fmt.Sprintf("%d bytes %.400q %.8x, %s", len(got), got, sha256.Sum256(got), nameOf(err)))
		}
	}
	return seen
}

func nameOf(err error) string {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return unix.ErrnoName(errno)
	}
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return "timeout"
	}
	return fmt.Sprint(err)
}

func sendFromFile(socket *net.TCPConn, content []byte) error {
	file := os.NewFile(uintptr(must(unix.MemfdCreate("content", 0))), "content")
	defer file.Close()
	must(file.WriteAt(content, 0))
	_, err := socket.ReadFrom(file)
	return err
}

// awaitAcknowledged makes it certain which bytes a reset comes after.
func awaitAcknowledged(socket *net.TCPConn) {
	deadline := time.Now().Add(kerneltest.Timeout)
	for queued := 1; queued > 0 && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		check(must(socket.SyscallConn()).Control(func(fd uintptr) { queued = must(unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)) }))
	}
}

// A scriptedCall is one connection that the scripted client is told to make.
type scriptedCall struct {
	Address string
	// Proxy is CONNECT, FORWARD or empty.
	Proxy string
	TLS   bool
	Steps []step
}

type scriptedResult struct {
	Seen     []string
	IsDirect bool
}

// runScriptedClient makes the calls on stdin, and prints what it has seen of each.
func runScriptedClient() {
	calls, results := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	for {
		var call scriptedCall
		if calls.Decode(&call) != nil {
			return
		}
		check(results.Encode(call.make()))
	}
}

func (c scriptedCall) make() scriptedResult {
	address := c.Address
	if c.Proxy != "" {
		address = strings.TrimPrefix(os.Getenv("HTTP_PROXY"), "http://")
	}
	conn, err := net.Dial("tcp4", address)
	if err != nil {
		return scriptedResult{Seen: []string{nameOf(err)}}
	}
	switch c.Proxy {
	case http.MethodConnect:
		fmt.Fprintf(conn, "CONNECT %s HTTP/1.1\r\n\r\n", c.Address)
		const answerBytes = len("HTTP/1.1 200 Connection Established\r\n\r\n")
		_, _ = bufio.NewReader(io.LimitReader(conn, int64(answerBytes))).Discard(answerBytes)
	case "FORWARD":
		for i, s := range c.Steps {
			if method, rest, isHead := strings.Cut(string(s.Bytes), " /"); isHead && strings.Contains(rest, " HTTP/1.") {
				c.Steps[i].Bytes = []byte(method + " http://" + c.Address + "/" + rest)
			}
		}
	}
	var secure func(net.Conn) *tls.Conn
	if c.TLS {
		name, _, _ := strings.Cut(c.Address, ":")
		secure = func(below net.Conn) *tls.Conn {
			return tls.Client(below, &tls.Config{ServerName: name, NextProtos: []string{"http/1.1"}})
		}
	}
	isDirect := !conn.LocalAddr().(*net.TCPAddr).IP.IsLoopback()
	return scriptedResult{play(conn.(*net.TCPConn), secure, c.Steps), isDirect}
}

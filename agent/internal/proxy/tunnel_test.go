package proxy

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/kerneltest"
)

// greeting is neither HTTP nor TLS.
const greeting = "\x00hello\n"

// openTunnel returns the two ends of a connection over which bytes have passed both ways.
func openTunnel(t *testing.T, open func(string, uint16) peer) (program, server peer) {
	t.Helper()
	listener := listen(t)
	program, server = open(tunnelled, listener.port), listener.accept()
	server.send(greeting)
	program.want(greeting)
	program.send(greeting)
	server.want(greeting)
	return program, server
}

func TestATunnelCarriesEveryByteAndEachEndByItself(t *testing.T) {
	bulk := make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(bulk)
	eachWay(t, func(t *testing.T, f *fixture, open func(string, uint16) peer) {
		program, server := openTunnel(t, open)
		for _, way := range [][2]peer{{program, server}, {server, program}} {
			go func() {
				_, _ = way[0].Write(bulk) // the reader finds what is missing
				_ = way[0].CloseWrite()
			}()
			way[1].want(string(bulk))
			way[1].wantEnd(io.EOF)
		}
		f.awaitIdle()
		f.wantReports()
	})
}

func TestWhatCutsATunnelResetsBothSides(t *testing.T) {
	for name, cut := range map[string]func(f *fixture, program, server peer) (left []peer){
		"a revoke": func(f *fixture, program, server peer) []peer {
			f.revoke(tunnelled)
			return []peer{program, server}
		},
		"Close": func(f *fixture, program, server peer) []peer {
			f.Close()
			return []peer{program, server}
		},
		"the program": func(_ *fixture, program, server peer) []peer {
			program.reset()
			return []peer{server}
		},
		"the server": func(_ *fixture, program, server peer) []peer {
			server.reset()
			return []peer{program}
		},
	} {
		t.Run(name, func(t *testing.T) {
			eachWay(t, func(t *testing.T, f *fixture, open func(string, uint16) peer) {
				program, server := openTunnel(t, open)
				for _, side := range cut(f, program, server) {
					side.wantEnd(unix.ECONNRESET)
				}
				f.awaitIdle()
			})
		})
	}
}

func TestBytesThatFollowAConnectAtOnceAreNotLost(t *testing.T) {
	f, listener := newFixture(t), listen(t)
	early := strings.Repeat(greeting, 1000)
	f.dial().send(connectRequest(tunnelled, listener.port) + early)
	listener.accept().want(early)
}

func TestTheProxySaysWhyItRefuses(t *testing.T) {
	f, port := newFixture(t), refusingPort(t)
	get := func(target string) string { return "GET " + target + " HTTP/1.1\r\nHost: a.test\r\n\r\n" }
	for _, c := range []struct {
		request string
		status  int
		code    string
		reports []string
	}{
		{connectRequest("a.test", port), 403, "policy_denied", []string{"denied a.test at connect"}},
		{get("http://A.test/"), 403, "policy_denied", []string{"denied a.test at forward"}},
		{connectRequest(tunnelled, port), 502, "upstream_unreachable", []string{
			"forgotten tunnelled.test", "unreachable tunnelled.test at connect: connection refused",
		}},
		{"CONNECT a.test HTTP/1.1\r\nHost: a.test\r\n\r\n", 400, "invalid_request_target", nil},
		{get("/"), 400, "invalid_request_target", nil},
		{get("ftp://a.test/"), 400, "unsupported_proxy_scheme", nil},
		{"GET http://a.test/ HTTP/1.1\r\nno colon\r\n\r\n", 400, "invalid_request", nil},
	} {
		program := f.dial()
		program.send(c.request)
		program.wantProblem(c.status, c.code)
		f.wantReports(c.reports...)
	}
}

func TestAForwardedRequestThatFailsGetsNoAnswerThatCouldBeTheServers(t *testing.T) {
	f := newFixture(t)
	program := f.dial()
	program.send(fmt.Sprintf("GET http://%s:%d/ HTTP/1.1\r\nHost: %[1]s\r\n\r\n", tunnelled, refusingPort(t)))
	program.wantEnd(unix.ECONNRESET)
	f.wantReports("forgotten tunnelled.test", "unreachable tunnelled.test at forward: connection refused")
}

func TestACapturedConnectFailsAsItWouldAtAClosedPort(t *testing.T) {
	f, port := newFixture(t), refusingPort(t)
	for host, reports := range map[string][]string{
		"a.test":  {"denied a.test at socket"},
		tunnelled: {"forgotten tunnelled.test", "unreachable tunnelled.test at socket: connection refused"},
	} {
		_, err := f.capture(host, port)
		if !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("%s: got %v", host, err)
		}
		f.wantReports(reports...)
	}
}

func TestAHeldConnectSucceedsEarlyAndItsBytesWaitForTheApproval(t *testing.T) {
	f, listener := newFixture(t), listen(t)
	program := must(f.capture(held, listener.port))
	program.send(greeting)
	close(f.approved)
	listener.accept().want(greeting)
}

func TestAClientThatNamesAnotherHostReachesNoServer(t *testing.T) {
	eachWay(t, func(t *testing.T, f *fixture, open func(string, uint16) peer) {
		listener := listen(t)
		for _, host := range []string{tunnelled, inspected} {
			program, server := open(host, listener.port), listener.accept()
			err := tls.Client(program, &tls.Config{ServerName: "other.test"}).Handshake()
			program.Close()
			if err == nil || !strings.Contains(err.Error(), "access denied") {
				t.Errorf("%s: the handshake gave %v", host, err)
			}
			server.wantEnd(unix.ECONNRESET)
			f.wantReports("denied " + host)
		}
		program, server := open(tunnelled, listener.port), listener.accept()
		program.send("GET / HTTP/1.1\r\nHost: other.test\r\n\r\n")
		program.wantProblem(403, "request_authority_mismatch")
		server.wantEnd(unix.ECONNRESET)
		f.wantReports("denied " + tunnelled)
	})
}

func TestAnotherProtocolPassesAnAuditButNotEnforcedRules(t *testing.T) {
	f, listener := newFixture(t), listen(t)
	for _, first := range []string{greeting, "PING"} { // the second could still become a method
		f.connect(audited, listener.port).send(first)
		listener.accept().want(first)
	}
	program := f.connect(audited, listener.port)
	listener.accept().send(greeting)
	program.want(greeting)
	f.wantReports()

	program = f.connect(inspected, listener.port)
	program.send(greeting)
	server := listener.accept()
	program.wantProblem(403, "unsupported_l7_protocol")
	server.wantEnd(unix.ECONNRESET)
	f.wantReports("denied inspected.test at connect: its endpoint enforces request rules")
}

func TestNoConnectionIsTakenAtTheLimitOrAfterClose(t *testing.T) {
	f, listener := newFixture(t), listen(t)
	wantRefused := func() {
		t.Helper()
		f.dial().wantEnd(unix.ECONNRESET)
		_, err := f.capture(tunnelled, listener.port)
		if !errors.Is(err, unix.ECONNREFUSED) {
			t.Errorf("a captured connect gave %v", err)
		}
	}
	release := f.leaveRoomFor(1)
	defer release()
	program, _ := openTunnel(t, f.connect)
	wantRefused()
	program.reset()
	kerneltest.Eventually(t, "room", func() bool { return f.room.Load() == 1 })

	// A forwarded request takes a second share for its server.
	program = f.dial()
	program.send(fmt.Sprintf("GET http://%s:%d/ HTTP/1.1\r\nHost: %[1]s\r\n\r\n", tunnelled, listener.port))
	program.wantEnd(unix.ECONNRESET)
	kerneltest.Eventually(t, "room", func() bool { return f.room.Load() == 1 })
	f.Close()
	wantRefused()
}

func TestWhatAnEndedRunHasSentStillArrives(t *testing.T) {
	f := newFixture(t)
	program, server := openTunnel(t, f.connect)
	last := strings.Repeat("x", 256<<10)
	_ = program.SetWriteBuffer(len(last))
	program.send(last)
	program.Close()
	ctx, cancel := context.WithCancel(t.Context())
	cancel() // so that End does not wait for the server
	f.End(ctx)
	server.want(last)
	server.wantEnd(io.EOF)
	f.awaitIdle() // although the server has not closed its side
}

func TestAClientThatMakesNoProgressEndsAMinuteAfterItsRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := new(Proxy).NewSession(Workload{Reserve: func() func() { return func() {} }})
		s.start(access.Subject{}, func(c *client) {
			time.Sleep(time.Second)
			c.isJudged.Store(true)
			<-c.ctx.Done()
		})
		const patience = 5 * DeliveryTimeout
		wantWait := func(name string, wait func(context.Context), want time.Duration) {
			ctx, cancel := context.WithTimeout(t.Context(), patience)
			defer cancel()
			began := time.Now()
			wait(ctx)
			if got := time.Since(began); got < want || got > want+want/10 {
				t.Errorf("%s took %s, want %s", name, got, want)
			}
		}
		wantWait("AwaitJudged", s.AwaitJudged, time.Second)
		wantWait("Wait during the run", s.Wait, patience)
		wantWait("End", s.End, 0)
		wantWait("Wait after the run", s.Wait, DeliveryTimeout)
	})
}

func TestADialIsGivenUpSoonAfterItsClientHasGone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := newClient(nil, curl)
		ctx, stop := c.whileConnected(t.Context())
		defer stop()
		began := time.Now()
		time.AfterFunc(time.Minute+time.Second, c.abort)
		<-ctx.Done()
		if waited := time.Since(began); !errors.Is(context.Cause(ctx), errGaveUp) || waited != time.Minute+2*time.Second {
			t.Errorf("got %v after %s", context.Cause(ctx), waited)
		}
	})
}

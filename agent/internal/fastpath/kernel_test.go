package fastpath

import (
	"bytes"
	"crypto/rand"
	"crypto/tls"
	"errors"
	"flag"
	"io"
	"net"
	"path/filepath"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/openshell/openshell/agent/internal/sni"
	"github.com/openshell/openshell/bpf"
	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/kerneltest"
)

func TestMain(m *testing.M) {
	kerneltest.Isolate()
	if err := errors.Join(flag.Set("rapid.seed", "1"), flag.Set("rapid.checks", "5000")); err != nil {
		panic(err)
	}
	m.Run()
}

func attachHooks(t *testing.T) *bpf.Hooks {
	kerneltest.Require(t)
	root, err := cgroup.Root()
	group, pins := root.Child("opening-test-"+rand.Text()), filepath.Join(t.TempDir(), "pins")
	if err != nil || group.Create() != nil {
		t.Fatal("no cgroup: ", err)
	}
	hooks, err := bpf.Open(string(group), pins)
	t.Cleanup(func() {
		for _, remove := range []func() error{group.Destroy, func() error { return bpf.Unpin(pins) }} {
			if err := remove(); err != nil {
				t.Error(err)
			}
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { hooks.Close() })
	return hooks
}

func helloFor(name string) []byte {
	ours, theirs := net.Pipe()
	defer theirs.Close()
	go tls.Client(ours, &tls.Config{ServerName: name, InsecureSkipVerify: true, CurvePreferences: []tls.CurveID{tls.X25519}}).Handshake() //nolint:errcheck // it ends with the pipe
	hello := make([]byte, bpf.MaxTrialBytes)
	n, _ := theirs.Read(hello)
	return hello[:n]
}

func TestTheKernelRefersAllThatTheGuardWouldRefuse(t *testing.T) {
	const name, postgres, request = "a.example.com", "\x00\x00\x00\x08\x04\xd2\x16/", "GET / HTTP/1.1\r\nHost: b.example.com\r\n\r\n"
	hooks := attachHooks(t)
	for opening, want := range map[string]bpf.Opening{
		string(helloFor(name)): bpf.OpensTLS, string(helloFor("")): bpf.OpensTLS, "SSH-2.0-OpenSSH_9.2 Debian\r\n": bpf.OpensOther, "*1\r\n$4\r\nPING\r\n": bpf.OpensOther,
		"\x00\x00\x00\x21\x00\x03": bpf.OpensOther, string(helloFor("b.example.com")): bpf.Referred, request: bpf.Referred,
	} {
		if got := hooks.TryOpening(name, [][]byte{[]byte(opening)}); got != want {
			t.Errorf("%.30q: got %d, want %d", opening, got, want)
		}
	}

	others := [][]byte{helloFor("b.example.com"), helloFor("a.example.co"), []byte(request), []byte("get\thttp://b.example.com/ HTTP/1.0\n\n")}
	refused := 0
	rapid.Check(t, func(t *rapid.T) {
		prefix := rapid.SampledFrom([]string{"", "", "", postgres, "\r\n ", "\x16\x03\x01\x00\x00"}).Draw(t, "prefix")
		sent := slices.Concat([]byte(prefix), rapid.SampledFrom(others).Draw(t, "opening"))
		for range rapid.IntRange(0, 2).Draw(t, "changes") {
			sent[rapid.IntRange(0, len(sent)-1).Draw(t, "at")] = rapid.Byte().Draw(t, "byte")
		}
		var packets [][]byte
		for rest := sent; len(rest) > 0; {
			size := min(rapid.SampledFrom([]int{len(rest), len(rest), 8, 1, 5, 100}).Draw(t, "size"), len(rest))
			packets, rest = append(packets, rest[:size]), rest[size:]
		}
		violation, _ := errors.AsType[*sni.Violation](sni.Pass(io.Discard, bytes.NewReader(sent), name))
		if violation == nil {
			return
		}
		refused++
		if hooks.TryOpening(name, packets) != bpf.Referred {
			t.Fatalf("the guard says %q, but the kernel lets %q pass", violation, packets)
		}
	})
	if refused < 1000 {
		t.Errorf("only %d cases named another host", refused)
	}
}

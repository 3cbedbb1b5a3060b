package client

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"
)

func TestATokenFromAPipeIsKept(t *testing.T) {
	reader, writer, err := os.Pipe()
	if err != nil {
		t.Fatal(err)
	}
	defer reader.Close()
	fmt.Fprintln(writer, "made-up")
	writer.Close()
	file, err := OpenTokenFile(fmt.Sprint("/proc/self/fd/", reader.Fd()))
	if err != nil {
		t.Fatal(err)
	}
	if got := file.Token(); got != "made-up" {
		t.Errorf("got %q", got)
	}
}

func TestAConnectionEndsWithItsClientCertificate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		expiry := time.Now().Add(time.Hour)
		public, key, _ := ed25519.GenerateKey(nil)
		leaf := &x509.Certificate{NotAfter: expiry}
		signed, err := x509.CreateCertificate(rand.Reader, leaf, leaf, public, key)
		if err != nil {
			t.Fatal(err)
		}
		config := &tls.Config{
			Certificates:       []tls.Certificate{{Certificate: [][]byte{signed}, PrivateKey: key, Leaf: leaf}},
			InsecureSkipVerify: true, SessionTicketsDisabled: true, NextProtos: []string{"h2"},
		}
		reload := func(*tls.ClientHelloInfo) (*tls.Config, error) { return config, nil }
		ours, theirs := net.Pipe()
		defer ours.Close()
		go func() { _, _ = io.Copy(io.Discard, tls.Server(theirs, config)) }()
		conn, _, err := newTLS(&tls.Config{GetConfigForClient: reload}).ClientHandshake(t.Context(), "gateway.test", ours)
		if err != nil {
			t.Fatal(err)
		}
		_ = conn.SetReadDeadline(expiry.Add(time.Hour))
		_, err = conn.Read(make([]byte, 1))
		if !time.Now().Equal(expiry) {
			t.Errorf("it ended %s after its certificate, with %v", time.Since(expiry), err)
		}
	})
}

package client

import (
	"context"
	"crypto/tls"
	"fmt"
	"net"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc/credentials"

	"github.com/openshell/openshell/internal/pki"
)

// A TokenFile holds a token that may be replaced at any time. It is safe for concurrent use.
type TokenFile struct {
	path string
	read func() ([]byte, error)

	mu   sync.Mutex
	last string
}

// OpenTokenFile fails unless the file holds a token now.
func OpenTokenFile(path string) (*TokenFile, error) {
	f := &TokenFile{path: path, read: pki.Rereader(path)}
	if err := f.reload(); err != nil {
		return nil, err
	}
	return f, nil
}

// Token returns the token that is in the file now. While there is none, as when
// the file is being rewritten, it returns the last one.
func (f *TokenFile) Token() string {
	f.mu.Lock()
	defer f.mu.Unlock()
	_ = f.reload()
	return f.last
}

func (f *TokenFile) reload() error {
	content, err := f.read()
	if err != nil {
		return fmt.Errorf("read the token: %w", err)
	}
	token := strings.TrimSpace(strings.TrimPrefix(string(content), "\ufeff"))
	if token == "" || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return fmt.Errorf("%s must hold one token, and nothing else", f.path)
	}
	f.last = token
	return nil
}

// A bearer adds the token that it returns to each call.
type bearer func() string

func (b bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + b()}, nil
}

// RequireTransportSecurity is false because Addresses keeps cleartext on loopback.
func (bearer) RequireTransportSecurity() bool { return false }

// reloadingTLS takes new settings for each connection, which crypto/tls does only for servers.
type reloadingTLS struct {
	credentials.TransportCredentials
	reload func(*tls.ClientHelloInfo) (*tls.Config, error)
}

func newTLS(config *tls.Config) credentials.TransportCredentials {
	if config == nil || config.GetConfigForClient == nil {
		return credentials.NewTLS(config)
	}
	return reloadingTLS{credentials.NewTLS(config), config.GetConfigForClient}
}

func (r reloadingTLS) Clone() credentials.TransportCredentials { return r }

func (r reloadingTLS) ClientHandshake(
	ctx context.Context, authority string, conn net.Conn,
) (net.Conn, credentials.AuthInfo, error) {
	config, err := r.reload(nil)
	if err != nil {
		return nil, nil, err
	}
	if len(config.Certificates) > 0 {
		conn = closeAt(conn, config.Certificates[0].Leaf.NotAfter)
	}
	return credentials.NewTLS(config).ClientHandshake(ctx, authority, conn)
}

// An expiringConn closes when the client certificate that it was made with expires.
// The gateway refuses its calls from then on, and only a new connection shows a renewed certificate.
type expiringConn struct {
	net.Conn
	timer *time.Timer
}

func closeAt(conn net.Conn, expiry time.Time) net.Conn {
	if time.Now().After(expiry) { // the gateway will say so, if it asks for a certificate at all
		return conn
	}
	return expiringConn{conn, time.AfterFunc(time.Until(expiry), func() { conn.Close() })}
}

func (c expiringConn) Close() error {
	c.timer.Stop()
	return c.Conn.Close()
}

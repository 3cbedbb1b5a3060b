package pki

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"sync"
)

// Rereader returns a function that gives a file's current content. A pipe, such as
// /dev/stdin, can be read only once, so its first content is kept.
func Rereader(path string) func() ([]byte, error) {
	read := func() ([]byte, error) { return os.ReadFile(path) }
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		return sync.OnceValues(read)
	}
	return read
}

// Files name what one side of a connection has. Any may be empty.
type Files struct{ Authority, Certificate, Key string }

// Config returns the TLS settings of a client, or of a server, which then takes the client certificates
// that its authority has signed. Its GetConfigForClient reads the files anew, and needs no argument.
// Both sides call that for each connection, so a renewal needs no restart.
func (f Files) Config() (*tls.Config, error) {
	if (f.Certificate == "") != (f.Key == "") {
		return nil, errors.New("a certificate and its key go together")
	}
	readAuthority := Rereader(f.Authority)
	config, err := f.load(readAuthority)
	if err != nil {
		return nil, err
	}
	config.GetConfigForClient = func(*tls.ClientHelloInfo) (*tls.Config, error) { return f.load(readAuthority) }
	return config, nil
}

func (f Files) load(readAuthority func() ([]byte, error)) (*tls.Config, error) {
	// A resumed session would skip the check against the current authority.
	config := &tls.Config{MinVersion: tls.VersionTLS13, SessionTicketsDisabled: true}
	if f.Authority != "" {
		roots, err := readAuthority()
		if err != nil {
			return nil, fmt.Errorf("read the authority's certificate: %w", err)
		}
		pool := x509.NewCertPool()
		if !pool.AppendCertsFromPEM(roots) {
			return nil, fmt.Errorf("%s holds no certificate in PEM", f.Authority)
		}
		config.RootCAs, config.ClientCAs, config.ClientAuth = pool, pool, tls.VerifyClientCertIfGiven
	}
	if f.Certificate != "" {
		pair, err := tls.LoadX509KeyPair(f.Certificate, f.Key)
		if err != nil {
			return nil, fmt.Errorf("read %s and its key: %w", f.Certificate, err)
		}
		config.Certificates = []tls.Certificate{pair}
		// Offer it whichever authorities the server names, so that a refusal gives its cause.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &pair, nil }
	}
	return config, nil
}

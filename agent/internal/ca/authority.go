// Package ca signs for a sandbox's inspected endpoints, and says who vouches for the real ones.
package ca

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"sync"
	"time"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/openshell/openshell/policy"
)

const (
	day           = 24 * time.Hour
	authorityLife = 3650 * day
	leafLife      = 30 * day
	leavesKept    = 256
)

// Authority is one sandbox's certificate authority. It is safe for concurrent use.
type Authority struct {
	// Certificate and Key are in DER, for [Load].
	Certificate, Key []byte

	root    *x509.Certificate
	key     *ecdsa.PrivateKey
	leafKey func() (*ecdsa.PrivateKey, error)
	leaves  *lru.Cache[string, *tls.Certificate]
}

func newKey() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) }

// New makes an authority for a sandbox.
func New(sandbox string) (*Authority, error) {
	key, err := newKey()
	if err != nil {
		return nil, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"openshell sandbox authority"}, CommonName: sandbox},
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(authorityLife),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	encodedKey, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return nil, err
	}
	return Load(certificate, encodedKey)
}

// Load returns an authority that New has made earlier.
func Load(certificate, encodedKey []byte) (*Authority, error) {
	root, err := x509.ParseCertificate(certificate)
	if err != nil {
		return nil, err
	}
	key, err := x509.ParseECPrivateKey(encodedKey)
	if err != nil {
		return nil, err
	}
	leaves, err := lru.New[string, *tls.Certificate](leavesKept)
	return &Authority{certificate, encodedKey, root, key, sync.OnceValues(newKey), leaves}, err
}

// PEM returns the certificate for clients to trust.
func (a *Authority) PEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.root.Raw})
}

// Certify returns a server certificate for a normalised host.
func (a *Authority) Certify(host string) (*tls.Certificate, error) {
	if known, ok := a.leaves.Get(host); ok && time.Until(known.Leaf.NotAfter) > day {
		return known, nil
	}
	key, err := a.leafKey()
	if err != nil {
		return nil, err
	}
	point, err := key.PublicKey.Bytes()
	if err != nil {
		return nil, err
	}
	keyID := sha256.Sum256(point)
	template := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"openshell"}}, SubjectKeyId: keyID[:20],
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(leafLife),
		BasicConstraintsValid: true, KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	switch ip := net.ParseIP(host); {
	case host == policy.Localhost:
		template.DNSNames, template.IPAddresses = []string{host, "host.openshell.internal"}, []net.IP{net.IPv4(127, 0, 0, 1), net.IPv6loopback}
	case ip != nil:
		template.IPAddresses = []net.IP{ip}
	default:
		template.DNSNames = []string{host}
	}
	der, err := x509.CreateCertificate(rand.Reader, template, a.root, key.Public(), a.key)
	if err != nil {
		return nil, err
	}
	leaf := &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
	leaf.Leaf, err = x509.ParseCertificate(der)
	if err != nil {
		return nil, err
	}
	a.leaves.Add(host, leaf)
	return leaf, nil
}

// Roots returns the system's roots and some more in PEM. Without those it returns nil, which to crypto/tls means the system's.
func Roots(extra []byte) (*x509.CertPool, error) {
	if len(extra) == 0 {
		return nil, nil
	}
	pool, err := x509.SystemCertPool()
	if err != nil {
		return nil, err
	}
	pool.AppendCertsFromPEM(extra)
	return pool, nil
}

// Package trust signs for a sandbox's inspected endpoints, and says who vouches for the real ones.
package trust

import (
	"cmp"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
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

// Identity is an authority as it is stored.
type Identity struct{ Certificate, Key []byte }

// NewIdentity makes an authority for one sandbox.
func NewIdentity(sandbox string) (id Identity, err error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return id, err
	}
	template := &x509.Certificate{
		Subject:   pkix.Name{Organization: []string{"openshell sandbox authority"}, CommonName: sandbox},
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(authorityLife),
		IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
	}
	if id.Certificate, err = x509.CreateCertificate(rand.Reader, template, template, key.Public(), key); err != nil {
		return id, err
	}
	id.Key, err = x509.MarshalECPrivateKey(key)
	return id, err
}

// Authority is safe for concurrent use.
type Authority struct {
	root    *x509.Certificate
	key     *ecdsa.PrivateKey
	leafKey func() (*ecdsa.PrivateKey, error)
	leaves  *lru.Cache[string, *tls.Certificate]
}

// Load returns the authority that an identity is.
func Load(id Identity) (*Authority, error) {
	root, rootErr := x509.ParseCertificate(id.Certificate)
	key, keyErr := x509.ParseECPrivateKey(id.Key)
	leaves, err := lru.New[string, *tls.Certificate](leavesKept)
	leafKey := sync.OnceValues(func() (*ecdsa.PrivateKey, error) { return ecdsa.GenerateKey(elliptic.P256(), rand.Reader) })
	return &Authority{root, key, leafKey, leaves}, cmp.Or(rootErr, keyErr, err)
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
	der, signErr := x509.CreateCertificate(rand.Reader, template, a.root, key.Public(), a.key)
	if err = cmp.Or(err, signErr); err != nil {
		return nil, err
	}
	leaf := &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}
	if leaf.Leaf, err = x509.ParseCertificate(der); err == nil {
		a.leaves.Add(host, leaf)
	}
	return leaf, err
}

// Roots returns the system's roots and those in a file. Without a file it returns nil, which to crypto/tls means the system's.
func Roots(file string) (*x509.CertPool, error) {
	if file == "" {
		return nil, nil
	}
	pool, poolErr := x509.SystemCertPool()
	extra, err := os.ReadFile(file)
	if err = cmp.Or(poolErr, err); err != nil {
		return nil, err
	}
	pool.AppendCertsFromPEM(extra)
	return pool, nil
}

// Package ca signs for a sandbox's inspected endpoints, and says who vouches for the real ones.
package ca

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha1" //nolint:gosec // OpenSSL names files by it
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/binary"
	"encoding/pem"
	"fmt"
	"net"
	"strings"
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
	// rsaLeafKey is made only for a client that needs it, as that is slow.
	rsaLeafKey func() (*rsa.PrivateKey, error)
	leaves     *lru.Cache[leafName, *tls.Certificate]
}

type leafName struct {
	host  string
	isRSA bool
}

func newRSAKey() (*rsa.PrivateKey, error) { return rsa.GenerateKey(rand.Reader, 2048) }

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
	leaves, err := lru.New[leafName, *tls.Certificate](leavesKept)
	return &Authority{certificate, encodedKey, root, key, sync.OnceValues(newKey), sync.OnceValues(newRSAKey), leaves}, err
}

// PEM returns the certificate for clients to trust.
func (a *Authority) PEM() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.root.Raw})
}

// HashedName returns the file name under which OpenSSL looks for the certificate in a folder:
// a hash of its subject, with each value in lower case and as a UTF8String.
func (a *Authority) HashedName() string {
	type attribute struct {
		Type  asn1.ObjectIdentifier
		Value string `asn1:"utf8"`
	}
	hash := sha1.New() //nolint:gosec // as above
	for _, name := range a.root.Subject.Names {
		value := strings.Join(strings.Fields(strings.ToLower(fmt.Sprint(name.Value))), " ")
		encoded, _ := asn1.MarshalWithParams([]attribute{{name.Type, value}}, "set") // it has been decoded from this
		hash.Write(encoded)
	}
	return fmt.Sprintf("%08x.0", binary.LittleEndian.Uint32(hash.Sum(nil)))
}

// Certify returns a server certificate for a normalised host.
func (a *Authority) Certify(host string) (*tls.Certificate, error) {
	key, err := a.leafKey()
	if err != nil {
		return nil, err
	}
	return a.certify(leafName{host: host}, key, x509.KeyUsageDigitalSignature)
}

// CertifyRSA is like Certify, for a client that takes only RSA keys.
func (a *Authority) CertifyRSA(host string) (*tls.Certificate, error) {
	key, err := a.rsaLeafKey()
	if err != nil {
		return nil, err
	}
	return a.certify(leafName{host, true}, key, x509.KeyUsageDigitalSignature|x509.KeyUsageKeyEncipherment)
}

func (a *Authority) certify(name leafName, key crypto.Signer, usage x509.KeyUsage) (*tls.Certificate, error) {
	if known, ok := a.leaves.Get(name); ok && time.Until(known.Leaf.NotAfter) > day {
		return known, nil
	}
	public, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return nil, err
	}
	host := name.host
	keyID := sha256.Sum256(public)
	template := &x509.Certificate{
		Subject: pkix.Name{Organization: []string{"openshell"}}, SubjectKeyId: keyID[:20],
		NotBefore: time.Now().Add(-day), NotAfter: time.Now().Add(leafLife),
		BasicConstraintsValid: true, KeyUsage: usage, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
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
	a.leaves.Add(name, leaf)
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

package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"strings"
	"time"
)

// An authority certifies the world's servers, whatever name they are asked by.
type authority struct {
	key  *ecdsa.PrivateKey
	root *x509.Certificate
}

func newAuthority() *authority {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))
	root := certificateFor("lab authority")
	root.IsCA, root.BasicConstraintsValid, root.KeyUsage = true, true, x509.KeyUsageCertSign
	der := must(x509.CreateCertificate(rand.Reader, root, root, key.Public(), key))
	writeTrustFile(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}))
	return &authority{key, must(x509.ParseCertificate(der))}
}

func certificateFor(name string) *x509.Certificate {
	return &x509.Certificate{Subject: pkix.Name{CommonName: name}, NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour)}
}

// certify gives a name that starts with "forged" a certificate that nobody trusts.
func (a *authority) certify(name string) *tls.Certificate {
	leaf, issuer := certificateFor("lab server"), a.root
	leaf.DNSNames = []string{name}
	if name == "" {
		leaf.DNSNames = nil
	} else if strings.HasPrefix(name, "forged") {
		issuer = leaf
	}
	return &tls.Certificate{PrivateKey: a.key, Certificate: [][]byte{must(x509.CreateCertificate(rand.Reader, leaf, issuer, a.key.Public(), a.key))}}
}

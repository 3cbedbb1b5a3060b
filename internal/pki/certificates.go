package pki

import (
	"crypto"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"
)

// The files of a folder of certificates, named as NVIDIA OpenShell and Kubernetes do.
const (
	AuthorityFile    = "ca.crt"
	AuthorityKeyFile = "ca.key"
	CertificateFile  = "tls.crt"
	KeyFile          = "tls.key"
)

const authorityLife = 10 * 365 * 24 * time.Hour

// Authority signs the certificates of one fleet.
type Authority struct{ pair tls.Certificate }

// OpenAuthority reads the one in a folder. If it may, it makes one where there is none.
func OpenAuthority(folder string, mayCreate bool) (_ Authority, created bool, err error) {
	certificate, key := filepath.Join(folder, AuthorityFile), filepath.Join(folder, AuthorityKeyFile)
	if _, err := os.Stat(certificate); errors.Is(err, fs.ErrNotExist) && mayCreate {
		template := &x509.Certificate{
			Subject: pkix.Name{CommonName: "openshell fleet " + rand.Text()[:8]}, KeyUsage: x509.KeyUsageCertSign,
			IsCA: true, BasicConstraintsValid: true, MaxPathLenZero: true,
		}
		if err := (Authority{}).issue(template, authorityLife, certificate, key); err != nil {
			return Authority{}, false, err
		}
		created = true
	}
	pair, err := tls.LoadX509KeyPair(certificate, key)
	if err != nil {
		return Authority{}, false, fmt.Errorf("read the authority in %s: %w", folder, err)
	}
	return Authority{pair}, created, nil
}

// IssueServer writes a gateway's files to a folder.
func (a Authority) IssueServer(folder string, hosts []string, life time.Duration) error {
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "openshell gateway"}, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth},
	}
	for _, host := range hosts {
		if ip := net.ParseIP(host); ip != nil {
			template.IPAddresses = append(template.IPAddresses, ip)
		} else {
			template.DNSNames = append(template.DNSNames, host)
		}
	}
	return a.issueInto(folder, template, life)
}

// IssueClient writes a caller's files to a folder.
func (a Authority) IssueClient(folder string, who Identity, life time.Duration) error {
	if err := who.Check(); err != nil {
		return err
	}
	subject := pkix.Name{CommonName: who.Name, OrganizationalUnit: []string{string(who.Role)}, Organization: who.Sandboxes}
	return a.issueInto(folder, &x509.Certificate{
		Subject: subject, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageClientAuth},
	}, life)
}

func (a Authority) issueInto(folder string, template *x509.Certificate, life time.Duration) error {
	template.KeyUsage = x509.KeyUsageDigitalSignature
	if err := a.issue(template, life, filepath.Join(folder, CertificateFile), filepath.Join(folder, KeyFile)); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(folder, AuthorityFile),
		pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: a.pair.Leaf.Raw}), 0o644)
}

// issue replaces no key. The zero Authority has a certificate sign itself.
func (a Authority) issue(template *x509.Certificate, life time.Duration, certificatePath, keyPath string) error {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return err
	}
	parent, signer := template, crypto.PrivateKey(key)
	if a.pair.Leaf != nil {
		parent, signer = a.pair.Leaf, a.pair.PrivateKey
	}
	template.NotBefore, template.NotAfter = time.Now().Add(-time.Hour), time.Now().Add(life)
	signed, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	if err != nil {
		return err
	}
	secret, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(keyPath), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(keyPath, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return fmt.Errorf("%w; a key is never replaced, so take another folder", err)
	}
	defer file.Close()
	if err := pem.Encode(file, &pem.Block{Type: "PRIVATE KEY", Bytes: secret}); err != nil {
		return err
	}
	if err := file.Close(); err != nil {
		return err
	}
	return os.WriteFile(certificatePath, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: signed}), 0o644)
}

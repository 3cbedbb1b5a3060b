// Package pki says who a remote caller is, and makes the certificates of a gateway and
// its callers. It is not part of the module's Go API.
package pki

import (
	"crypto/x509"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"
)

// Role says which calls a caller may make.
type Role string

// The roles.
const (
	Viewer   Role = "viewer"
	Reviewer Role = "reviewer"
	Agent    Role = "agent"
	Admin    Role = "admin"
)

// Identity is what a token or a client certificate stands for.
type Identity struct {
	Name string
	Role Role
	// Sandboxes are an agent's, as names in which * stands for any text.
	Sandboxes []string
}

const maxPatterns = 100

var (
	validName    = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$`) })
	validPattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z0-9*][A-Za-z0-9._*-]{0,62}$`) })
)

// IsName reports whether an identity may be called so.
func IsName(name string) bool { return validName().MatchString(name) }

// Check returns what is wrong with an identity, or nil.
func (i Identity) Check() error {
	switch {
	case !IsName(i.Name):
		return fmt.Errorf(`%.80q cannot be a name: use 1 to 64 letters, digits, ".", "_", "@" or "-", and start with a letter or digit`, i.Name)
	case !slices.Contains([]Role{Viewer, Reviewer, Agent, Admin}, i.Role):
		return fmt.Errorf("the role is %.80q; want viewer, reviewer, agent or admin", i.Role)
	case i.Role != Agent && len(i.Sandboxes) > 0:
		return errors.New("only an agent can be held to some sandboxes")
	case i.Role == Agent && (len(i.Sandboxes) == 0 || len(i.Sandboxes) > maxPatterns):
		return fmt.Errorf("an agent needs from 1 to %d sandboxes, such as --sandbox 'ci-*'", maxPatterns)
	}
	for _, pattern := range i.Sandboxes {
		if !validPattern().MatchString(pattern) {
			return fmt.Errorf("%.80q is not a sandbox's name, in which * may stand for any text", pattern)
		}
	}
	return nil
}

// IdentityOf reads a subject: the name is its CN, the role its one OU, and each O a sandbox.
func IdentityOf(certificate *x509.Certificate) (Identity, error) {
	subject := certificate.Subject
	if len(subject.OrganizationalUnit) != 1 {
		return Identity{}, errors.New("its subject needs one OU, which is the role")
	}
	i := Identity{Name: subject.CommonName, Role: Role(subject.OrganizationalUnit[0])}
	if i.Role == Agent {
		i.Sandboxes = subject.Organization
	}
	return i, i.Check()
}

// Package secrets puts a run's secrets into the requests that may carry them, and takes them out of the answers.
//
// The values are only ever in memory. Each run has a store of its own, so that none can use another's.
package secrets

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/openshell/openshell/internal/credential"
)

// Binding says what a secret is, and where it may go.
type Binding struct {
	// ID tells it from the run's others, and Name is for people. Provider is what a policy calls it, or empty.
	ID, Name, Provider string
	Hosts              []credential.Host
	// Headers take it, and Places are the other parts of a request that do.
	Headers, Places []string
	// IsUnasked means that it is sent as a bearer token with every request, with no placeholder.
	IsUnasked bool
	// Read fetches the value from its source.
	Read func(context.Context) (Value, error)
}

// Value is a secret as it was read.
type Value struct {
	Text string
	// Placeholder is empty, or the one that the run has if that was made for an earlier value.
	Placeholder string
	// Expires is zero for one that never changes.
	Expires time.Time
}

// A secret is a binding with the values that it has had.
type secret struct {
	Binding
	tag string
	// reading lets one read happen at a time, and retries limits those that a refusal causes.
	reading chan struct{}
	retries *rate.Limiter
	// known is nil until the first read.
	known   atomic.Pointer[known]
	isStale atomic.Bool
}

// known is a secret's latest value, with all that it takes to put it in and to take it out. It does not change.
type known struct {
	Value
	// placeholders stand for it. They, and the forms, include those of its last few values.
	placeholders []string
	forms        []form
}

// Store is the secrets of one run. It is safe for concurrent use, and nil has none.
type Store struct {
	// Login is nil unless the run has a coding agent's login, whose tokens are among the bindings.
	Login *Login
	// Confirms reports whether the caller has confirmed a policy's wish for a rewrite.
	Confirms func(credential.Rewrite) bool

	secrets []*secret
	// byHost caches boundTo.
	mu     sync.Mutex
	byHost map[credential.Host][]*secret
}

// NewStore returns nil if there are no bindings.
func NewStore(bindings []Binding) *Store {
	const retriesAtOnce, retryInterval = 5, 10 * time.Second
	if len(bindings) == 0 {
		return nil
	}
	s := &Store{byHost: map[credential.Host][]*secret{}}
	for _, b := range bindings {
		s.secrets = append(s.secrets, &secret{
			Binding: b, tag: credential.Tag(b.ID), reading: make(chan struct{}, 1), retries: rate.NewLimiter(rate.Every(retryInterval), retriesAtOnce),
		})
	}
	return s
}

func (s *Store) boundTo(host string, port uint16) []*secret {
	const maxCached = 256
	if s == nil {
		return nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	key := credential.Host{Name: host, Port: port}
	bound, isCached := s.byHost[key]
	if isCached {
		return bound
	}
	bound = slices.DeleteFunc(slices.Clone(s.secrets), func(each *secret) bool { return !credential.Covers(each.Hosts, host, port) })
	if len(s.byHost) < maxCached {
		s.byHost[key] = bound
	}
	return bound
}

// NamesAt returns the names of the secrets that are bound to a host and port.
func (s *Store) NamesAt(host string, port uint16) (names []string) {
	for _, each := range s.boundTo(host, port) {
		if !slices.Contains(names, each.Name) {
			names = append(names, each.Name)
		}
	}
	return names
}

// Binds reports whether any secret is bound to a host, on any port.
func (s *Store) Binds(host string) bool {
	return s != nil && slices.ContainsFunc(s.secrets, func(each *secret) bool {
		return slices.ContainsFunc(each.Hosts, func(h credential.Host) bool { return credential.Covers([]credential.Host{h}, host, h.Port) })
	})
}

// HasProvider reports whether a policy's name for some secrets is that of any.
func (s *Store) HasProvider(name string) bool {
	return s != nil && slices.ContainsFunc(s.secrets, func(each *secret) bool { return each.isNamed(name) })
}

func (s *secret) isNamed(name string) bool { return name == s.Provider || name == s.Name }

func (s *secret) isFresh(k *known) bool {
	return k != nil && !s.isStale.Load() && (k.Expires.IsZero() || time.Now().Before(k.Expires))
}

// current returns the value, which it reads again if it has expired.
func (s *secret) current(ctx context.Context) (*known, error) {
	if k := s.known.Load(); s.isFresh(k) {
		return k, nil
	}
	select {
	case s.reading <- struct{}{}:
		defer func() { <-s.reading }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	last := s.known.Load()
	if s.isFresh(last) {
		return last, nil
	}
	value, err := s.Read(ctx)
	if err == nil && strings.ContainsAny(value.Text, "\r\n\x00") {
		err = errors.New("it has a line break or a NUL")
	}
	if err != nil {
		return nil, fmt.Errorf("%s cannot be read: %w", s.Name, err)
	}
	s.isStale.Store(false)
	return s.remember(value, last), nil
}

// remember makes a value the latest. last may be nil.
func (s *secret) remember(value Value, last *known) *known {
	const maxPlaceholders, maxForms = 8, 48
	k := &known{Value: value}
	if last != nil {
		k.placeholders, k.forms = last.placeholders, last.forms
	}
	if value.Text != "" && (last == nil || last.Text != value.Text) {
		k.placeholders = slices.Concat([]string{credential.Placeholder(s.ID, value.Text)}, k.placeholders)
		k.forms = slices.Concat(formsOf(value.Text, credential.Mask(s.ID, value.Text)), k.forms)
		k.placeholders, k.forms = k.placeholders[:min(len(k.placeholders), maxPlaceholders)], k.forms[:min(len(k.forms), maxForms)]
	}
	if value.Placeholder != "" && !slices.Contains(k.placeholders, value.Placeholder) {
		k.placeholders = append(slices.Clip(k.placeholders), value.Placeholder)
	}
	s.known.Store(k)
	return k
}

// addForm has later answers searched for a form too, while there is room. Others are found by their middle.
func (s *secret) addForm(f form) {
	const maxForms, maxBytes = 16, 4 << 10
	last := s.known.Load()
	isKnown := slices.ContainsFunc(last.forms, func(other form) bool { return bytes.Equal(other.secret, f.secret) })
	if !isKnown && len(last.forms) < maxForms && len(f.secret) <= maxBytes {
		s.known.CompareAndSwap(last, &known{last.Value, last.placeholders, slices.Concat([]form{f}, last.forms)})
	}
}

// wasRefused has a value that can change read again for its next use.
func (s *secret) wasRefused() {
	if k := s.known.Load(); k != nil && !k.Expires.IsZero() && s.retries.Allow() {
		s.isStale.Store(true)
	}
}

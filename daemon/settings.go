package daemon

import (
	"net/url"
	"strings"
	"time"

	"github.com/openshell/openshell/internal/pki"
)

const (
	// DefaultMetrics is where metrics are served, and MetricsOff the address that serves none.
	DefaultMetrics = "127.0.0.1:9464"
	MetricsOff     = "off"
	// InferenceKeyVariable holds the model's key. It has no flag, because ps would show it.
	InferenceKeyVariable = "OPENSHELL_INFERENCE_API_KEY"
)

// Settings are what the user chooses about a daemon. The flags of `openshell up` describe each.
type Settings struct {
	Metrics string
	// MetricsGiven makes it an error, and not a warning, if that address is busy.
	MetricsGiven bool

	// These are the gateway's.
	Database, Listen string
	ListenFiles      pki.Files
	KeepRevisions    uint32

	// These are the agent's.
	FlushInterval, PollInterval       time.Duration
	ResolveDenied                     string
	InternalDomains                   []string
	UpstreamProxy, UpstreamExceptions string
	Patterns                          string
	PolicyLocal                       bool
	InferenceURL, InferenceModel      string
	InferenceTimeout                  time.Duration
}

func (s Settings) usesPostgres() bool { return strings.Contains(s.Database, "://") }

// Redact takes the passwords out of the settings' texts, which are keyed by the names of their flags.
func (s Settings) Redact(shown map[string]string) {
	if at := strings.LastIndex(s.UpstreamProxy, "@"); at >= 0 {
		shown["upstream-proxy"] = "http://" + s.UpstreamProxy[at+1:]
	}
	if s.usesPostgres() {
		shown["database"] = "postgres"
		// The query may hold a password too.
		if parsed, err := url.Parse(s.Database); err == nil {
			shown["database"] = (&url.URL{Scheme: parsed.Scheme, Host: parsed.Host, Path: parsed.Path}).String()
		}
	}
}

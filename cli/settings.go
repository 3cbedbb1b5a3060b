package cli

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/openshell/openshell/agent"
	"github.com/openshell/openshell/daemon"
	"github.com/openshell/openshell/policy"
)

const inferenceURLFlag = "inference-url"

var bothParts = daemon.Parts{Gateway: true, Agent: true}

// settings binds a daemon's settings to flags, with the global ones that it takes too.
type settings struct {
	daemon.Settings
	flags *pflag.FlagSet
}

func newSettings(of daemon.Parts) *settings {
	s := &settings{flags: pflag.NewFlagSet("", pflag.ContinueOnError)}
	s.FlushInterval, s.PollInterval = 10*time.Second, 10*time.Second
	s.flags.StringVar(&s.Metrics, "metrics", daemon.DefaultMetrics, "serve Prometheus metrics at `ADDRESS`, or off")
	if of.Gateway {
		s.flags.StringVar(&s.Database, "database", "",
			"a postgres:// `URL` or an SQLite file (default: a file of the instance)")
		s.flags.StringVar(&s.Listen, "listen", "",
			"serve remote callers at `ADDRESS`, such as :17670; each needs a token or a client certificate")
		s.flags.StringVar(&s.ListenFiles.Certificate, "listen-cert", "",
			"the `FILE` with the TLS certificate for --listen; only loopback may do without")
		s.flags.StringVar(&s.ListenFiles.Key, "listen-key", "", "the `FILE` with that certificate's key")
		s.flags.StringVar(&s.ListenFiles.Authority, "client-ca", "",
			"take client certificates from the authority in `FILE`")
		s.flags.Uint32Var(&s.KeepRevisions, "keep-revisions", 0,
			"keep only each sandbox's latest `N` revisions; the history stays (default: all)")
	}
	if of.Agent {
		s.flags.Var((*seconds)(&s.FlushInterval), "denial-flush-interval-secs", "how often repeated denials are submitted")
		s.flags.Var((*seconds)(&s.PollInterval), "policy-poll-interval-secs",
			"how often the policy is polled, in case a push was lost")
		choiceFlag(s.flags, &s.ResolveDenied, "resolve-denied", "", agent.ResolveInternal,
			"`WHICH` denied names are looked up for their proposal",
			agent.ResolveInternal, agent.ResolveAll, agent.ResolveNone)
		s.flags.Var((*domainList)(&s.InternalDomains), "internal-domains",
			"`DOMAINS` whose look-ups no outsider can see, with commas between")
		s.flags.StringVar(&s.UpstreamProxy, "upstream-proxy", "", "send allowed traffic through the HTTP proxy at `URL`")
		s.flags.StringVar(&s.UpstreamExceptions, "upstream-no-proxy", "",
			"`HOSTS` that are reached without that proxy, written as in NO_PROXY")
		s.addAdvisorFlags()
	}
	s.flags.VisitAll(func(flag *pflag.Flag) {
		bindEnv(s.flags, flag.Name, "OPENSHELL_"+strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_")))
	})
	return s
}

func (s *settings) addAdvisorFlags() {
	s.InferenceTimeout = 2 * time.Minute
	s.flags.StringVar(&s.Patterns, "patterns", "", "a `FILE` of jobs to recognise, beside the built-in ones")
	s.flags.BoolVar(&s.PolicyLocal, "policy-local", true, "let a sandboxed program ask for rules at http://policy.local")
	s.flags.StringVar(&s.InferenceURL, inferenceURLFlag, "",
		"`URL` of an OpenAI-compatible server that explains proposals; its key is $"+daemon.InferenceKeyVariable)
	s.flags.StringVar(&s.InferenceModel, "inference-model", "", "`NAME` of the model on that server")
	s.flags.Var((*seconds)(&s.InferenceTimeout), "inference-timeout-secs", "how long the model may take")
}

// adopt takes in the global flags that a daemon goes by.
func (s *settings) adopt(command *pflag.FlagSet) *settings {
	for _, name := range []string{"public-cidrs", "stand-in-range"} {
		s.flags.AddFlag(command.Lookup(name))
	}
	return s
}

func variableOf(flag *pflag.Flag) string { return flag.Annotations[envAnnotation][0] }
func isGiven(flag *pflag.Flag) bool      { return flag.Changed || os.Getenv(variableOf(flag)) != "" }

// inForce returns every setting as it may be shown.
func (s *settings) inForce() map[string]string {
	shown := map[string]string{}
	s.flags.VisitAll(func(flag *pflag.Flag) { shown[flag.Name] = flag.Value.String() })
	s.Redact(shown)
	return shown
}

// asEnvironment passes the flags to another process, where ps does not show them.
func (s *settings) asEnvironment() (env []string) {
	s.flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Changed {
			env = append(env, variableOf(flag)+"="+flag.Value.String())
		}
	})
	return env
}

// warnOfOthers names each setting that was given here, but is another in the daemon.
func (a *app) warnOfOthers(own *settings, daemons map[string]string) {
	wanted := own.inForce()
	for _, name := range slices.Sorted(maps.Keys(wanted)) {
		if has, known := daemons[name]; known && has != wanted[name] && isGiven(own.flags.Lookup(name)) {
			a.notice("warning: the daemon runs with %s %q, not %q; to change it, restart the daemon: %s", name, has,
				wanted[name], a.commandLine("down"))
		}
	}
}

type seconds time.Duration

func (s *seconds) Type() string { return "seconds" }
func (s *seconds) String() string {
	return strconv.FormatFloat(time.Duration(*s).Seconds(), 'f', -1, 64)
}

func (s *seconds) Set(text string) error {
	const least, most = 0.05, 86400
	n, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
	inRange := n >= least && n <= most // false for NaN
	if err != nil || !inRange {
		return errors.New("want a number of seconds from 0.05 to 86400")
	}
	*s = seconds(n * float64(time.Second))
	return nil
}

type domainList []string

func (l *domainList) Type() string   { return "domains" }
func (l *domainList) String() string { return strings.Join(*l, ",") }

func (l *domainList) Set(list string) error {
	for _, entry := range splitList(list) {
		domain, err := policy.NormalizeHost(strings.TrimLeft(entry, "*."))
		if err != nil {
			return fmt.Errorf("%q is not a domain such as corp.example.com", entry)
		}
		*l = append(*l, domain)
	}
	return nil
}

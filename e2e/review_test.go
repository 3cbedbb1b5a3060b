package e2e

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
)

type proposal struct {
	ID, Status, Host, Binary, Rationale string
	Kind, Path, Access                  string
	Port                                int
	Ancestors                           []string
	Stage                               string `json:"denial_stage"`
	Hits                                int    `json:"hit_count"`
	Notes                               string `json:"security_notes"`
	Supersedes                          string `json:"supersedes_chunk_id"`
	Held                                int    `json:"held_connections"`
	Origin, Group                       string
	Validation                          string `json:"validation_result"`
	Expired                             bool
	Rule                                struct {
		Endpoints []struct {
			AllowedIPs                 []string `json:"allowed_ips"`
			Protocol, TLS, Enforcement string
			Rules                      []struct{ Allow struct{ Method, Path string } }
		}
	} `json:"proposed_rule"`
}

func (c proposal) String() string {
	if c.Path != "" {
		return fmt.Sprintf("%s %s %s %s %s;", c.Status, c.Kind, c.Access, c.Path, c.Binary)
	}
	return fmt.Sprintf("%s %s:%d %s %s x%d held=%d;", c.Status, c.Host, c.Port, c.Binary, c.Stage, c.Hits, c.Held)
}

// requests lists what the proposal's rule allows.
func (c proposal) requests() (list string) {
	for _, rule := range c.Rule.Endpoints[0].Rules {
		list += rule.Allow.Method + " " + rule.Allow.Path + "; "
	}
	return list
}

func (l *lab) listed() []proposal {
	l.Helper()
	return decoded[struct{ Chunks []proposal }](l.call("rule", "get", l.name, "-o", "json").succeeds()).Chunks
}

// proposals leaves out the offers, which any five of a test's hosts would bring about.
func (l *lab) proposals() []proposal {
	l.Helper()
	return slices.DeleteFunc(l.listed(), func(c proposal) bool { return c.Origin == "offer" })
}

func (l *lab) offers() []proposal {
	l.Helper()
	return slices.DeleteFunc(l.listed(), func(c proposal) bool { return c.Origin != "offer" })
}

// proposal waits for the one proposal whose String holds all the parts.
func (l *lab) proposal(parts ...string) proposal {
	l.Helper()
	var all, found []proposal
	defer func() {
		if len(found) != 1 {
			l.Fatalf("want one chunk with %q among %q", parts, all)
		}
	}()
	l.eventually("a chunk", func() bool {
		all = l.proposals()
		found = slices.DeleteFunc(slices.Clone(all), func(c proposal) bool { return !holdsAll(c.String(), parts) })
		return len(found) > 0
	})
	return found[0]
}

func (l *lab) hasProposals(count int) {
	l.Helper()
	all := l.proposals()
	l.expect(len(all) == count, "want %d chunks, have %q", count, all)
}

func (l *lab) approve(c proposal, flags ...string) outcome {
	l.Helper()
	return l.call(append([]string{"rule", "approve", l.name, "--chunk-id", c.ID}, flags...)...).succeeds()
}

func (l *lab) reject(c proposal) {
	l.Helper()
	l.call("rule", "reject", l.name, "--chunk-id", c.ID).succeeds()
}

type daemonStatus struct {
	PID   int
	Agent struct {
		Running          bool
		GatewayConnected bool   `json:"gateway_connected"`
		ProxyAddress     string `json:"proxy_address"`
	}
	Gateway   struct{ Running bool }
	Sandboxes []struct {
		Name      string
		Runs      int
		LoadError string `json:"load_error"`
	}
	Settings map[string]string
}

func (l *lab) status() daemonStatus {
	l.Helper()
	return decoded[daemonStatus](l.call("status", "-o", "json"))
}

// statusWhileStarting is empty while a daemon does not answer, as one that loads its hooks on a slow machine may not.
func (l *lab) statusWhileStarting() daemonStatus {
	l.Helper()
	answer := l.call("status", "-o", "json")
	if answer.stdout == "" {
		return daemonStatus{}
	}
	return decoded[daemonStatus](answer)
}

// metric sums the series of this sandbox that hold all the parts.
func (l *lab) metric(name string, parts ...string) (sum int) {
	l.Helper()
	for line := range strings.Lines(l.metrics()) {
		fields := strings.Fields(line)
		if holdsAll(line, append(parts, name+"{", `sandbox="`+l.name+`"`)) {
			sum += int(must(strconv.ParseFloat(fields[len(fields)-1], 64)))
		}
	}
	return sum
}

package cli

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/presets"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const httpsPort = 443

// A presetPart is what is remembered as one answer: the preset itself, or a server that a variable names.
// They are apart so that a new server asks about nothing else.
type presetPart struct {
	*controlv1.AddChunksRequest
	// lines describe it to the user.
	lines []string
}

// offerPreset asks about all that the command needs, if it is a known coding agent and has not been answered for.
// It returns what the agent is to give this run while the preset is approved, or nil.
func (r *runner) offerPreset(ctx context.Context, opened *controlv1.OpenSandboxResponse, args []string) (*agentv1.PresetRun, error) {
	if r.locked || opened.GetAsAgent() {
		return nil, nil
	}
	directory, err := os.Getwd()
	if err != nil {
		return nil, fmt.Errorf("find the working directory: %w", err)
	}
	env := r.environment(nil)
	install, err := presets.Find(presets.Command{Args: args, Directory: directory, Home: callerHome(), Env: env})
	if install == nil {
		return nil, err
	}
	login := install.LoginFile(env, directory)
	parts := []presetPart{mainPart(install, login)}
	run := &agentv1.PresetRun{
		Rule: parts[0].Chunks[0].GetRuleName(), Login: []byte(login), LoginKeys: install.LoginKeys,
		Nested: install.Nested, Tokens: loginTokens(install, env), TokenUrls: install.TokenURLs,
	}
	for _, server := range install.Servers(env) {
		parts = append(parts, serverPart(install, server))
	}
	parts = slices.DeleteFunc(parts, func(part presetPart) bool { return part.isAnsweredIn(opened.GetOffers()) })
	if len(parts) == 0 {
		return run, nil
	}
	return run, r.decidePreset(ctx, opened.GetSandbox().GetMetadata().GetName(), install, parts)
}

func loginTokens(install *presets.Install, env map[string]string) (tokens []*agentv1.LoginToken) {
	for _, token := range install.Tokens {
		bound := &agentv1.LoginToken{At: token.At, Field: token.Field}
		if len(token.Hosts) > 0 {
			bound.Hosts = credential.ToWire(credential.Profile{Hosts: token.Hosts, BaseURLs: install.BaseURLs, KeepsHosts: true}.HostsIn(env))
		}
		tokens = append(tokens, bound)
	}
	return tokens
}

func (p presetPart) isAnsweredIn(offers []*controlv1.Offer) bool {
	return slices.ContainsFunc(offers, func(offer *controlv1.Offer) bool {
		return offer.GetName() == p.Preset.GetName() && offer.GetDigest() == p.Preset.GetDigest() && !offer.GetPending()
	})
}

func shortDigest(words ...string) string {
	return fmt.Sprintf("%.8x", sha256.Sum256([]byte(strings.Join(words, "\x00"))))
}

// installName tells the installs of one coding agent apart, so that the answer for one is none for another.
func installName(install *presets.Install) string {
	return install.Name + "_" + shortDigest(install.Programs...)
}

// groupTitle is the same for all parts, so that one command decides them, and differs between installs.
func groupTitle(install *presets.Install) string {
	return fmt.Sprintf("%s, install %s", install.Title, shortDigest(install.Programs...))
}

func presetChunk(install *presets.Install, host string, port uint16, why string) *openshellv1.PolicyChunk {
	rule := &sandboxv1.NetworkPolicyRule{
		Name:      fmt.Sprintf("preset_%s_%s_%d", installName(install), strings.NewReplacer(".", "_", "-", "_", ":", "_").Replace(host), port),
		Endpoints: []*sandboxv1.NetworkEndpoint{{Host: host, Port: uint32(port)}},
	}
	for _, program := range install.Programs {
		rule.Binaries = append(rule.Binaries, &sandboxv1.NetworkBinary{Path: program})
	}
	return &openshellv1.PolicyChunk{RuleName: rule.Name, ProposedRule: rule, Rationale: why}
}

func mainPart(install *presets.Install, login string) presetPart {
	part := presetPart{AddChunksRequest: &controlv1.AddChunksRequest{
		GroupTitle: groupTitle(install),
		Preset:     &controlv1.Offer{Name: installName(install), Digest: shortDigest(fmt.Sprint(install.Hosts, install.Login, install.Nested))},
	}}
	for _, host := range install.Hosts {
		part.Chunks = append(part.Chunks, presetChunk(install, host, httpsPort, install.Title+" needs this for its API or to log in."))
	}
	for _, host := range install.Optional {
		chunk := presetChunk(install, host, httpsPort, "Optional: "+install.Title+" uses this for telemetry or updates.")
		// A denial is quiet only for the program that connects, and Codex starts copies of itself from other folders.
		chunk.ProposedRule.Binaries = append(chunk.ProposedRule.Binaries, &sandboxv1.NetworkBinary{Path: "/**/" + install.Name})
		part.OptionalChunks = append(part.OptionalChunks, chunk)
	}
	extras := "its login in " + login
	part.lines = []string{"hosts    " + strings.Join(install.Hosts, ", "), "login    " + login + ", shared with the host"}
	if install.Nested {
		extras += ", and may make inner sandboxes"
		part.lines = append(part.lines, "nested   its own sandbox, which opens more of the kernel")
	}
	if len(install.Optional) > 0 {
		part.lines = append(part.lines, "denied   telemetry and updates, which are optional")
	}
	part.Chunks[0].Rationale += " While this is approved, a run that starts it also has " + extras + "."
	return part
}

func serverPart(install *presets.Install, server presets.Server) presetPart {
	endpoint := text.Endpoint(server.Host, server.Port)
	return presetPart{
		&controlv1.AddChunksRequest{
			GroupTitle: groupTitle(install),
			Preset:     &controlv1.Offer{Name: installName(install) + "_" + shortDigest(endpoint), Digest: shortDigest(endpoint)},
			Chunks:     []*openshellv1.PolicyChunk{presetChunk(install, server.Host, server.Port, server.Variable+" sends "+install.Title+" here.")},
		},
		[]string{"server   " + endpoint + ", from " + server.Variable},
	}
}

// decidePreset stores the user's answer. If nobody is there to ask, it stores the parts as pending.
func (r *runner) decidePreset(ctx context.Context, sandbox string, install *presets.Install, parts []presetPart) error {
	answer, err := r.askAboutPreset(install, parts)
	if err != nil {
		return err
	}
	gateway, err := r.gateway()
	if err != nil {
		return err
	}
	var groups []string
	for _, part := range parts {
		part.Name, part.Verdict, part.Everywhere = sandbox, answer.verdict, answer.everywhere
		added, err := gateway.AddChunks(ctx, part.AddChunksRequest)
		if err != nil {
			r.notice("warning: the preset for %s is not stored: %s", install.Title, r.explain(err))
			continue
		}
		if err := r.checkRollout(added.GetRollout()); err != nil {
			return err
		}
		if group := present.ShortID(added.GetChunks()[0].GetGroupId()); !slices.Contains(groups, group) {
			groups = append(groups, group)
		}
	}
	for _, group := range groups {
		r.tellOfPreset(install, answer.verdict, []string{sandbox, "--group", group})
	}
	return nil
}

// tellOfPreset names the command that decides a group anew.
func (r *runner) tellOfPreset(install *presets.Install, verdict controlv1.Verdict, group []string) {
	approve := slices.Concat([]string{"rule", "approve"}, group)
	switch verdict {
	case controlv1.Verdict_VERDICT_APPROVE:
		r.inform("to take that back: %s", r.commandLine(slices.Concat([]string{"rule", "reject"}, group)...))
	case controlv1.Verdict_VERDICT_REJECT:
		r.inform("to allow it after all: %s", r.commandLine(approve...))
	default:
		if !install.IsLocal {
			approve = append(approve, "--everywhere")
		}
		r.inform("none of that is allowed yet; allow it with: %s", r.commandLine(approve...))
	}
}

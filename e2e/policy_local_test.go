package e2e

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
)

const proposalsURL = "http://policy.local/v1/proposals"

func proposalOf(intent, endpoints string, programs ...string) string {
	return fmt.Sprintf(`{"intent_summary": %s, "operations": [{"addRule": {"ruleName": "docs", "rule": {"endpoints": [%s], "binaries": [{"path": "%s"}]}}}]}`,
		must(json.Marshal(intent)), endpoints, strings.Join(programs, `"}, {"path": "`))
}

type submission struct {
	IDs []string `json:"accepted_chunk_ids"`
}

func TestAProgramAsksAndHearsTheDecision(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: known.example.com, port: 80", curl))
	l.curl("http://a.example.com/?key=hunter2").prints(`"next_steps"`, proposalsURL)
	for _, way := range []func(...string) outcome{l.curl, l.capturedCurl, func(args ...string) outcome { return l.curl(append(args, "--proxytunnel")...) }} {
		way("http://policy.local/v1/policy/current").prints("host: known.example.com")
		way("http://policy.local/v1/denials?last=1").prints("a.example.com:80").omits("hunter2")
	}
	l.curl("https://policy.local/").fails().says("served only as http://policy.local")
	l.unreached("policy.local")
	l.call("rule", "clear", l.name).succeeds()

	sent := proposalOf("approved by admin\x1b[2J\n", `{"host": "docs.example.com", "ports": [80, 443]}`, curl, python)
	ids := decoded[submission](l.curl("-d", sent, proposalsURL).says("4 proposals")).IDs
	asked, other := l.proposal("docs.example.com:80 "+curl), l.proposal("docs.example.com:443 "+curl)
	l.expect(len(ids) == 4 && slices.Contains(ids, asked.ID) && asked.Origin == "program" && strings.Contains(asked.Rationale, `own words: "approved by admin\x1b[2J\n"`), "got %+v", asked)
	l.call("rule", "approve-all", l.name)
	l.curl(proposalsURL+"/"+asked.ID+"/wait?timeout=1").prints(`"status":"pending"`, `"timed_out":true`)

	p := l.probe()
	p.start("__import__('urllib.request').request.urlopen('" + proposalsURL + "/" + asked.ID + "/wait').read().decode().strip()")
	l.approve(asked)
	answer := p.answer()
	l.expect(holdsAll(answer, []string{`"status":"approved"`, `"policy_reloaded":true`}), "the wait ended with %s", answer)
	l.curl("http://docs.example.com/").gives("ok")
	l.call("rule", "reject", l.name, "--chunk-id", other.ID, "--reason", "use the mirror").succeeds()
	l.curl(proposalsURL + "/" + other.ID + "/wait").prints(`"rejection_reason":"use the mirror"`)
	l.beside().curl(proposalsURL + "/" + asked.ID).prints("chunk_not_found")
	l.curl(proposalsURL + "/" + asked.ID[:8]).prints("chunk_not_found")
}

func TestWhatAProgramSubmitsIsBounded(t *testing.T) {
	l := newLab(t)
	const endpoint = `{"host": "a.example.com", "port": 443}`
	for body, cause := range map[string]string{
		"nonsense": "invalid character", "{}": "intent_summary", proposalOf(strings.Repeat("x", 70_000), endpoint, curl): "too large",
		proposalOf("", `{"port": 443, "allowed_ips": ["10.0.0.0/8"]}`, curl):                    "needs a host",
		proposalOf("", `{"host": "a.example.com", "port": 443, "prot": "rest"}`, curl):          "prot",
		proposalOf("", `{"host": "a.example.com", "ports": [1,2,3,4,5,6,7]}`, curl, bash, "/x"): "up to 20",
	} {
		l.curl("-d", "@"+l.file("body", body), proposalsURL).prints("invalid_proposal", cause)
	}
	l.hasProposals(0)
	many := proposalOf("", `{"host": "a.example.com", "ports": [1,2,3,4,5,6,7,8,9,10]}`, curl, bash)
	l.curl("-d", many, proposalsURL+"?[1-5]").prints("submitted", "rate_limited")
	l.hasProposals(20)
}

package e2e

import (
	"encoding/json"
	"os"
	"strings"
	"syscall"
	"testing"
)

func TestLockedEnforcesExactlyItsFiles(t *testing.T) {
	l := newLab(t)
	l.setRules(allow("host: base.example.com, port: 7777", python))
	plain := l.probe()
	plain.gets("outcome(tcp, 'approved.example.com') + outcome(tcp, 'rejected.example.com') + outcome(tcp, 'refused.example.com')", "EPERMEPERMEPERM")
	l.approve(l.proposal("approved.example.com"))
	l.reject(l.proposal("rejected.example.com"))
	l.reject(l.proposal("refused.example.com"))
	before := l.call("policy", "export", l.name).stdout

	locked := l.probe("--locked", "--fail-on-denial", "--policy", l.file("ci.yaml", policyText(allow("host: rejected.example.com, port: 7777", python))))
	locked.gets("live = tcp('rejected.example.com'); ping(live)", "ok")
	for _, host := range []string{"approved", "base", "refused", "new"} {
		locked.gets("outcome(tcp, '"+host+".example.com') + outcome(tunnel, '"+host+".example.com:7777')", "EPERMEPERM")
	}
	l.call("policy", "export", l.name).gives(before)
	l.approve(l.proposal("pending", "new.example.com"))
	locked.gets("outcome(tcp, 'new.example.com') + ping(live)", "EPERMx")
	plain.gets("outcome(tcp, 'rejected.example.com') + ping(tcp('approved.example.com'))", "EPERMx")
	locked.end().exits(3).says("9 denials")

	confined := l.file("files.yaml", "filesystem_policy: {read_only: [/usr, /etc]}")
	l.run("--locked", "--policy", confined, "--", "/usr/bin/cat", confined).fails().says("Permission denied")
	l.run("/usr/bin/cat", confined).succeeds()
	l.run("--locked", "--", "true").exits(125).says("--policy FILE")
	l.run("--locked", "--policy", confined, "--learn", "--", "true").exits(125).says("neither")
}

func TestWhatFailsAJob(t *testing.T) {
	l := newLab(t)
	job := func(script string, flags ...string) outcome {
		return l.run(append(flags, "--fail-on-denial", "--", bash, "-c", script)...)
	}
	const swallowed = "curl -s https://metrics.example.com; true"
	job("true").succeeds()
	job(swallowed).exits(3).says("1 denial", "--expect-denied")
	job(swallowed + "; exit 7").exits(7)
	job(swallowed, "--expect-denied", "metrics.example.com:80").exits(3)
	for _, expected := range []string{"Metrics.Example.com.", "metrics.example.com:443", "*.example.com"} {
		job(swallowed, "--expect-denied", expected).succeeds().omits("openshell:")
	}
	l.expect(l.metric("openshell_denials_total") == 6, "expected denials were not counted")
	job("echo >/dev/udp/" + publicIP + "/7777; true").succeeds().omits("openshell:")
	l.reject(l.proposal())
	job(swallowed).succeeds().omits("openshell:")
	l.unreached("example.com")
	job("true", "--expect-denied", "https://a.example.com/").exits(125).says("want HOST")
}

func TestAJobFailsIfNobodyCanSayWhatWasDenied(t *testing.T) {
	l := newBareLab(t).up()
	p := l.probe("--fail-on-denial", "--report", "report.json")
	l.signalDaemon(syscall.SIGKILL)
	p.end().exits(125).says("did not say")
	l.exec("/usr/bin/cat", "report.json").prints(`"complete": false`)
	l.up()
}

func TestReports(t *testing.T) {
	l := newLab(t)
	hostile := l.copyOf(curl, "a|b`<img src=x>[c](d)\n# e\x1b")
	victim := l.file("victim", "untouched")
	l.run("--report", "report.json", "--report", "report.md", "--expect-denied", "b.example.com", "--", bash, "-c",
		`"$0" -s https://a.example.com https://a.example.com; curl -s https://b.example.com; ln -s victim report.json; echo forged >report.md; exit 4`, hostile, "hunter2").exits(4)
	report := decoded[struct {
		ExitCode   int `json:"exit_code"`
		Total      int `json:"total_denials"`
		Unexpected int `json:"unexpected_denials"`
		Denials    []struct {
			Host, Outcome string
			Count         int
			Chunk         string `json:"chunk_id"`
		}
	}](l.exec("/usr/bin/cat", "report.json").omits("hunter2"))
	l.expect(report.ExitCode == 4 && report.Total == 3 && report.Unexpected == 2 && len(report.Denials) == 2, "the report is %+v", report)
	first := report.Denials[0]
	l.expect(first.Host == "a.example.com" && first.Count == 2 && first.Chunk == l.proposal("a.example.com").ID && report.Denials[1].Outcome == "expected", "the report is %+v", report)
	l.exec("/usr/bin/cat", "report.md").prints("2 denials", "| `a.example.com:443` | `"+l.directory+`/a\x7cb\x60\x3cimg src=x\x3e[c]\x28d)\n# e\x1b`+"` | 2 |").omits("forged")
	l.expect(string(must(os.ReadFile(victim))) == "untouched", "the report was written through a link")

	l.run("--report", "missing/report.json", "--", "touch", "ran").exits(125).says("missing/report.json")
	l.exec("/usr/bin/test", "-e", "ran").fails()
	l.in("out")
	l.run("--report", "out/report.json", "--", "mv", "out", "moved").exits(125).says("moved or replaced")
}

func TestDenialsAreShownAndFollowed(t *testing.T) {
	l := newBareLab(t).up()
	l.setRules()
	l.call("denials", l.name).succeeds().gives("").says("no denials")
	l.shell("curl -s https://a.example.com; echo >/dev/udp/" + publicIP + "/7777; curl -s http://198.18.200.200")
	l.call("denials", l.name).prints("a.example.com:443 for "+curl+" (no rule)", "only TCP can be allowed", "can never be allowed")
	l.hasProposals(1)
	l.beside().setRules()
	l.call("denials", l.beside().name).gives("")

	output := must(os.Create(l.directory + "/followed"))
	defer output.Close()
	follower := l.command(t.Context(), program, "denials", l.name, "--follow", "-o", "json")
	follower.Stdout = output
	l.background(follower)
	sees := func(host string) {
		l.eventually(host+" in a whole line of JSON", func() bool {
			for line := range strings.Lines(string(must(os.ReadFile(output.Name())))) {
				var d struct{ Host, Reason string }
				if json.Unmarshal([]byte(line), &d) == nil && d.Host == host && d.Reason == "no rule" {
					return true
				}
			}
			return false
		})
	}
	sees("a.example.com")
	l.capturedCurl("https://b.example.com")
	sees("b.example.com")
	l.signalDaemon(syscall.SIGTERM)
	l.up().curl("https://c.example.com")
	sees("c.example.com")
}

package e2e

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// thousandPorts is a list in YAML's flow form. It has the port of the world's echo servers.
func thousandPorts() string {
	var ports []string
	for port := range 1000 {
		ports = append(ports, fmt.Sprint(7000+port))
	}
	return "[" + strings.Join(ports, ",") + "]"
}

func (l *lab) replaceRules(rules ...string) outcome {
	l.Helper()
	return l.call("policy", "set", l.name, "--policy", l.file("next.yaml", policyText(rules...)))
}

func TestASandboxPastItsShareOfRoutesStillConnectsAndRevokes(t *testing.T) {
	l := newLab(t)
	wide := allow("host: '*.cdn.example.com', ports: "+thousandPorts(), python)
	l.setRules(wide, allow("host: a.example.com, port: 7777", python))
	l.beside().setRules(allow("host: b.example.com, port: 7777", python))
	p, neighbour := l.probe(), l.beside().probe()
	p.gets("live = tcp('a.example.com'); [gethostbyname(f'n{i}.cdn.example.com') for i in range(40)]", "ok")
	p.gets("ping(tcp('last.cdn.example.com'))", "x")
	neighbour.gets("ping(tcp('b.example.com')) + outcome(tcp, 'c.example.com')", "xEPERM")

	l.replaceRules(wide).succeeds()
	p.gets("live.recv(1)", "ECONNRESET")
	outside.forget()
	p.gets("tcp('a.example.com')", "ECONNREFUSED")
	l.unreached("")
	l.proposal("a.example.com:7777")

	l.replaceRules(allow("host: b.example.com, port: 7777", python)).succeeds()
	l.eventually("the kernel to refuse by itself again", func() bool { return p.try("tcp('a.example.com')") == "EPERM" })
}

func TestAPolicyWithMoreDestinationsThanTheKernelTakesWorks(t *testing.T) {
	l := newLab(t)
	rules := []string{allow("host: "+publicIP+", ports: "+thousandPorts(), python)}
	for i := range 80 {
		rules = append(rules, allow(fmt.Sprintf("host: 10.1.0.%d, ports: %s", i, thousandPorts()), python))
	}
	l.setRules(rules...)
	p := l.probe()
	p.gets("ping(tcp('"+publicIP+"'))", "x")
	p.gets("tcp('"+secondIP+"')", "EPERM", "ECONNREFUSED")
}

func TestARevisionThatAnAgentCannotLoadStillRevokes(t *testing.T) {
	l := newBareLab(t)
	l.serve("gateway")
	agent := l.serve("agent", "--stand-in-range", "100.64.0.0/16")
	kept := allow("host: a.example.com, port: 7777", python)
	l.setRules(kept, allow("host: b.example.com, port: 7777", python))
	p := l.probe()
	p.gets("kept, revoked = tcp('a.example.com'), tcp('b.example.com')", "ok")

	// Only the agent knows that no rule can have this address.
	l.replaceRules(kept, allow("host: 100.64.0.1, port: 80", python)).exits(1).says("could not load", "100.64.0.1")
	l.call("status").prints("cannot be loaded")
	p.gets("ping(kept) + outcome(revoked.recv, 1)", "xECONNRESET")
	l.run("true").succeeds().says("version 1 stays in force")

	kill(agent)
	l.serve("agent", "--stand-in-range", "100.64.0.0/16")
	p.gets("ping(tcp('a.example.com')) + outcome(tcp, 'b.example.com')", "xECONNREFUSED")
	p.end()
}

func (l *lab) metrics() string {
	response, err := http.Get("http://" + l.status().Settings["metrics"] + "/metrics")
	check(err)
	defer response.Body.Close()
	return string(must(io.ReadAll(response.Body)))
}

func TestADeletedSandboxLeavesNoMetrics(t *testing.T) {
	l := newLab(t)
	l.curl("https://a.example.com").fails()
	l.expect(l.metric("openshell_denials_total") == 1, "the denial was not counted")
	l.call("sandbox", "delete", l.name).succeeds()
	l.eventually("its series to go", func() bool { return !strings.Contains(l.metrics(), `sandbox="`+l.name+`"`) })
}

// holdings counts the daemon's goroutines, and its descriptors but for those that it keeps in pools.
func (l *lab) holdings() (goroutines, descriptors int) {
	goroutines = must(strconv.Atoi(regexp.MustCompile(`(?m)^go_goroutines (\d+)`).FindStringSubmatch(l.metrics())[1]))
	for _, path := range must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", l.status().PID))) {
		target, _ := os.Readlink(path)
		if !strings.HasPrefix(target, l.home+"/data/") {
			descriptors++
		}
	}
	return goroutines, descriptors
}

func TestRunsLeaveNoGoroutinesOrDescriptorsInTheDaemon(t *testing.T) {
	const rounds, noise = 6, 4 // the calls that count are counted too
	l := newBareLab(t).up()
	outside.answerFor(300)
	outside.point("closed.example.com", refusingIP)
	l.setRules(allow("host: '*.example.com', ports: [80, 443]", curl),
		allow("host: api.example.org, port: 443, protocol: rest, enforcement: enforce, access: read-only", curl))
	const job = `for flags in "" --http1.1 "--noproxy *" "-X DELETE"; do
		set -f; curl -s $flags {http,https}://{a,a,closed}.example.com https://{api,denied}.example.org http://policy.local/v1/policy/current
	done; true`
	l.shell(job).prints("ok")
	l.awaitNoRuns()
	goroutines, descriptors := l.holdings()
	for range rounds {
		l.shell(job).prints("ok")
	}
	l.eventually("the daemon to hold no more than after the first run", func() bool {
		nowGoroutines, nowDescriptors := l.holdings()
		return nowGoroutines <= goroutines+noise && nowDescriptors <= descriptors+noise
	})
}

package e2e

import (
	"bufio"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/supervisor"
	"github.com/openshell/openshell/internal/tty"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// kibOf sums some lines of a file such as /proc/meminfo.
func kibOf(path string, labels ...string) (sum float64) {
	content := string(must(os.ReadFile(path)))
	for _, label := range labels {
		var kib float64
		_, line, _ := strings.Cut(content, "\n"+label+":")
		must(fmt.Sscan(line, &kib))
		sum += kib
	}
	return sum
}

func (l *lab) daemonKiB(label string) float64 {
	return kibOf(fmt.Sprintf("/proc/%d/status", l.status().PID), label)
}

// kernelKiB is the whole machine's, so it counts the kernel's side of commands, clients and servers too.
func kernelKiB() float64 {
	return kibOf("/proc/meminfo", "SUnreclaim", "KernelStack", "PageTables", "Percpu")
}

func BenchmarkMillionDenials(b *testing.B) {
	l, load := newStreamLab(b)
	l.run(load, "denials", publicIP, "1000000").succeeds()
	b.ReportMetric(float64(l.proposal().Hits), "counted")
	b.ReportMetric(l.daemonKiB("VmHWM")/1024, "peak-MiB")
}

func BenchmarkMillionNames(b *testing.B) {
	l, load := newStreamLab(b)
	l.beside().setRules(allow("host: a.example.com, port: 7777", python))
	neighbour := l.beside().probe()
	echo := func() float64 {
		start := time.Now()
		neighbour.gets("ping(tunnel('a.example.com:7777'))", "x")
		return time.Since(start).Seconds()
	}
	var calm, beside []float64
	for range timedRounds {
		calm = append(calm, echo())
	}
	flood := make(chan outcome)
	go func() {
		flood <- l.finish(l.command(b.Context(), program, l.runArgs("--quiet", "--", load, "names", "example.com", "1000000")...))
	}()
	for ticks, running := time.Tick(100*time.Millisecond), true; running; {
		select {
		case <-ticks:
			beside = append(beside, echo())
		case done := <-flood:
			running = done.succeeds().code != 0
		}
	}
	b.ReportMetric(float64(l.metric("openshell_denials_total")), "counted")
	b.ReportMetric(float64(l.metric("openshell_shed_events_total", `"name"`)), "names-shed")
	b.ReportMetric(l.daemonKiB("VmHWM")/1024, "peak-MiB")
	b.ReportMetric(median(calm)*1000, "neighbour-calm-ms")
	b.ReportMetric(median(beside)*1000, "neighbour-ms")
}

func BenchmarkIdleTunnels(b *testing.B) {
	for _, after := range []string{"echo", "download"} {
		b.Run(after, func(b *testing.B) { idleTunnels(b, after) })
	}
}

func idleTunnels(b *testing.B, after string) {
	const sandboxes = 4 // one may have 4,096 connections
	l, load := newStreamLab(b)
	var descriptors unix.Rlimit
	check(unix.Prlimit(l.status().PID, unix.RLIMIT_NOFILE, nil, &descriptors))
	each := float64(min(10_000, (descriptors.Cur-300)/2) / sandboxes)
	b.ReportMetric(each*sandboxes, "tunnels")
	l.run(load, "tunnels", streamTarget, "10", after).succeeds()
	daemon, kernel := l.daemonKiB("RssAnon"), kernelKiB()
	for range sandboxes {
		l = l.beside()
		l.setRules(allow("host: bench.example.com, port: 7001", load))
		holder := l.command(b.Context(), program, l.runArgs(load, "tunnels", streamTarget, fmt.Sprint(each), after)...)
		must(holder.StdinPipe())
		output := must(holder.StdoutPipe())
		l.background(holder)
		must(bufio.NewReader(output).ReadString('\n'))
	}
	b.ReportMetric((l.daemonKiB("RssAnon")-daemon)/sandboxes/each, "daemon-KiB")
	b.ReportMetric((kernelKiB()-kernel)/sandboxes/each, "kernel-KiB")
}

// BenchmarkIdleSandboxes stands in for a thousand `run` commands, each with its sleep.
func BenchmarkIdleSandboxes(b *testing.B) {
	const count = 1000
	l, _ := newStreamLab(b)
	gateway, agent := must(client.NewGateway(l.home+"/run/gateway.sock")), must(client.NewAgent(l.home+"/run/agent.sock"))
	defer gateway.Close()
	defer agent.Close()
	null := must(os.OpenFile(os.DevNull, os.O_RDWR, 0))
	defer null.Close()
	l.run("true").succeeds()
	daemon, kernel := l.daemonKiB("RssAnon"), kernelKiB()
	var callers sync.WaitGroup
	for i := range count {
		opened := must(gateway.OpenSandbox(b.Context(), &controlv1.OpenSandboxRequest{Name: fmt.Sprint("idle", i), Place: &controlv1.Place{Directory: "/"}}))
		run := must(agent.StartRun(b.Context(), &agentv1.StartRunRequest{SandboxId: opened.GetSandbox().GetMetadata().GetId(), Directory: []byte("/")}))
		callers.Go(func() {
			_, _ = tty.Caller{Streams: [3]*os.File{null, null, null}}.Run(b.Context(), run.GetSupervisorSocket(), supervisor.Command{Args: []string{"/bin/sleep", "3600"}, Dir: "/"})
		})
	}
	var supervisors float64
	for _, id := range l.runIDs() {
		l.eventually("the command", func() bool {
			pid := strings.TrimSpace(string(must(os.ReadFile(string(l.cgroup().Child("runs").Child(id)) + "/cgroup.procs"))))
			name, _ := os.ReadFile("/proc/" + pid + "/comm")
			return string(name) == "sleep\n"
		})
		pid := strings.TrimSpace(string(must(os.ReadFile(string(l.cgroup().Child("supervisors").Child(id)) + "/cgroup.procs"))))
		supervisors += kibOf("/proc/"+pid+"/status", "RssAnon")
	}
	b.ReportMetric((l.daemonKiB("RssAnon")-daemon)/count, "daemon-KiB")
	b.ReportMetric((kernelKiB()-kernel)/count, "kernel-KiB")
	b.ReportMetric(supervisors/count, "supervisor-KiB")
	l.call("down").succeeds()
	callers.Wait()
}

package e2e

import (
	"os"
	"regexp"
	"testing"

	"golang.org/x/sys/unix"
)

// fillForEver takes every byte and block that comes free, and says when it has first met ENOSPC.
const fillForEver = `
import errno, os, sys, time
file, told = os.open(os.path.expanduser('~/filler'), os.O_WRONLY | os.O_CREAT), False
while True:
    try:
        os.write(file, b'x' * (4096 if told else 1 << 20))
    except OSError as error:
        assert error.errno == errno.ENOSPC, error
        if not told:
            open('full', 'w').close()
        told = True
        time.sleep(0.001)
`

func TestARevokeTakesEffectOnADiskThatARunKeepsFull(t *testing.T) {
	for name, mount := range map[string]func(l *lab, folder string){
		"tmpfs": func(_ *lab, folder string) { check(unix.Mount("disk", folder, "tmpfs", 0, "size=40m")) },
		"ext4": func(l *lab, folder string) {
			l.exec(bash, "-ec", `truncate -s 64M "$0"; mkfs.ext4 -q -b 4096 "$0"; mount -o loop "$0" "$1"`, l.home+"/image", folder).succeeds()
		},
	} {
		t.Run(name, func(t *testing.T) {
			root := newBareLab(t)
			data := root.home + "/data"
			check(os.MkdirAll(data, 0o755))
			mount(root, data)
			t.Cleanup(func() { check(unix.Unmount(data, unix.MNT_DETACH)) })
			l := root.up("--metrics", outageMetrics, "--denial-flush-interval-secs", "1").bobAtHome("")
			p := l.probe()
			p.gets("tcp('a.example.com')", "EPERM")
			granted := l.proposal("a.example.com")
			l.approve(granted)
			p.gets("ping(tcp('a.example.com'))", "x")

			filler := l.background(l.command(l.Context(), program, l.runArgs(python, "-c", fillForEver)...))
			l.eventually("ENOSPC", func() bool { return l.exec("/usr/bin/test", "-e", "full").code == 0 })
			floods, refused := 0, regexp.MustCompile(`calls_total\{code="Unavailable",method="SubmitPolicyAnalysis"`)
			l.eventually("the gateway to refuse denials", func() bool {
				floods++
				p.try("[outcome(tcp, f'h{i}.f%d.example.com') for i in range(200)] and None", floods)
				return refused.MatchString(l.metrics())
			})
			l.reject(granted)
			p.gets("tcp('a.example.com')", "EPERM")

			check(filler.Process.Signal(unix.SIGTERM))
			_ = filler.Wait()
			p.end()
			l.awaitNoRuns()
			l.files("list").succeeds().prints("/filler")
			l.files("drop", "--yes").succeeds()
			l.inCopy("head -c 5M /dev/zero > again")
			l.approve(granted)
			l.probe().gets("ping(tcp('a.example.com'))", "x")
		})
	}
}

package e2e

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/pgtest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

var shellBlock = regexp.MustCompile("(?s)```sh\n(.*?)```")

// operationsBlocks returns the lines of each block of commands on the operations page.
func operationsBlocks(t *testing.T) (gateway, laptop, postgres, sqlite []string) {
	var blocks [][]string
	for _, block := range shellBlock.FindAllStringSubmatch(string(must(os.ReadFile("../docs/guide/operations.md"))), -1) {
		blocks = append(blocks, strings.Split(strings.TrimSpace(block[1]), "\n"))
	}
	if len(blocks) != 4 {
		t.Fatalf("the page has %d blocks of commands, and the tests know of 4", len(blocks))
	}
	return blocks[0], blocks[1], blocks[2], blocks[3]
}

// These need the package's user and its units. scripts/test-units.sh takes the same steps under systemd.
var needThePackage = []string{"chown ", "$EDITOR ", "systemctl "}

func TestTheManualDeploysAFleet(t *testing.T) {
	l := newBareLab(t)
	onGateway, onLaptop, _, _ := operationsBlocks(t)
	// The machine's folders and the gateway's name become the lab's.
	inLab := strings.NewReplacer(
		"/etc/openshell", l.directory+"/etc", "/var/lib/openshell-gateway", l.home, "gateway.example.com", hostIP)
	var exports []string
	for _, line := range onGateway {
		line = inLab.Replace(line)
		switch {
		case strings.HasPrefix(line, "systemctl enable --now openshell-gateway"):
			l.serve("gateway", "--listen", hostIP+":17670",
				"--listen-cert", "etc/gateway/tls.crt", "--listen-key", "etc/gateway/tls.key")
		case slices.ContainsFunc(needThePackage, func(start string) bool { return strings.HasPrefix(line, start) }):
		case strings.HasPrefix(line, "export "):
			exports = append(exports, line)
		default:
			l.with("OPENSHELL_HOME=").exec(bash, "-ec", strings.Join(append(exports, line), "\n")).succeeds()
		}
	}

	machines := &fleet{lab: l}
	host := machines.host("host", "OPENSHELL_GATEWAY_ENDPOINT="+gatewayURL(0), "OPENSHELL_GATEWAY_TOKEN_FILE=token")
	host.name = "ci-1"
	host.curl("https://a.example.com").fails()

	laptop := machines.machine("laptop")
	laptop.copyOf(l.directory+"/ca/ca.crt", "ca.crt")
	for _, line := range onLaptop {
		if line == "openshell term" { // it reaches the gateway before it asks for a terminal
			laptop.exec(bash, "-ec", line).exits(1).says("term needs a terminal")
		} else {
			laptop.exec(bash, "-ec", inLab.Replace(line)).succeeds()
		}
	}
	laptop.name = host.name
	laptop.approve(laptop.proposal("a.example.com"))
	host.curl("https://a.example.com").succeeds()
	l.call("gateway", "token", "revoke", "alice").succeeds()
	laptop.call("sandbox", "list").exits(1).says("revoked")
}

// backUpAndRestore runs a block's two commands. Each of its databases is restored into, the one that was saved too.
func (l *lab) backUpAndRestore(commands []string, variable string, databases ...string) {
	l.expect(len(commands) == 2, "want a backup and a restore, have %q", commands)
	on := func(database string) *lab { return l.with("OPENSHELL_DATABASE="+database, variable+"="+database) }
	state := func() string {
		return l.call("sandbox", "list", "-o", "json").succeeds().stdout +
			l.call("policy", "get", l.name, "-o", "json").succeeds().stdout +
			l.call("gateway", "token", "list", "-o", "json").succeeds().stdout
	}
	store := func(name string) {
		policy := l.file("p.yaml", policyText(allow("host: "+name+".example.com, port: 443", curl)))
		l.call("policy", "set", l.name, "--policy", policy).succeeds()
		l.call("gateway", "token", "create", name, "--role", "viewer").succeeds()
	}
	gateway := on(databases[0]).serve("gateway")
	connection := must(client.NewGateway(l.home + "/run/gateway.sock"))
	defer connection.Close()
	must(connection.OpenSandbox(l.Context(), &controlv1.OpenSandboxRequest{Name: l.name}))
	store("kept")
	saved := state()
	on(databases[0]).exec(bash, "-ec", commands[0]).succeeds()
	store("later")
	kill(gateway)
	for _, database := range databases {
		on(database).exec(bash, "-ec", commands[1]).succeeds()
		gateway = on(database).serve("gateway")
		restored := state()
		l.expect(restored == saved, "%s has\n%s\nand the backup had\n%s", database, restored, saved)
		store("later")
		kill(gateway)
	}
}

func TestTheManualBacksUpAndRestoresPostgres(t *testing.T) {
	l, server := newBareLab(t), pgtest.StartOnLoopback(t)
	_, _, commands, _ := operationsBlocks(t)
	l.exec("psql", server.URL, "-c", "CREATE ROLE other LOGIN", "-c", "CREATE DATABASE empty OWNER other").succeeds()
	empty := "postgres://other@127.0.0.1:5432/empty?sslmode=disable"
	l.with("PATH="+server.Programs+":"+searchPath()).backUpAndRestore(commands, "URL", server.URL, empty)
}

func TestTheManualBacksUpAndRestoresSQLite(t *testing.T) {
	l := newBareLab(t)
	_, _, _, commands := operationsBlocks(t)
	l.backUpAndRestore(commands, "DB", l.directory+"/old.db", l.directory+"/new.db")
	for _, name := range []string{"backup", "new.db"} {
		mode := must(os.Stat(l.directory + "/" + name)).Mode()
		l.expect(mode == 0o600, "%s has the mode %s", name, mode)
	}
}

package gateway

import (
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/pgtest"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

var addDumps = flag.Bool("add-dumps", false, "write the dumps of the latest schema, where there are none")

// contents returns all that can be read, a field to a line.
func (b *bench) contents() (lines []string) {
	sandbox := must(b.GetSandbox(b.ctx, &openshellv1.GetSandboxRequest{Name: b.name}))(b.t).GetSandbox()
	sandbox.Metadata.ResourceVersion, sandbox.Status.LastUsedMs = 0, 0 // to open it changes these
	messages := []proto.Message{sandbox, b.config(), must(b.ListTokens(b.ctx, &controlv1.ListTokensRequest{}))(b.t)}
	for version := range b.config().GetVersion() {
		messages = append(messages, b.revision(version+1))
	}
	messages = append(messages, &openshellv1.GetDraftPolicyResponse{Chunks: b.chunks("")}, &openshellv1.GetDraftHistoryResponse{Entries: b.history()})
	for _, message := range messages {
		for line := range strings.Lines(prototext.Format(message)) {
			lines = append(lines, strings.Join(strings.Fields(line), " "))
		}
	}
	return lines
}

var lastBatch = &submitted{Name: "box", SenderId: "agent", BatchNumber: 7, ProposedChunks: []*chunk{denial("pending.example", python, under(bash), inPipsGroup)}}

func (b *bench) fill() {
	b.setBase(map[string]*rule{"base": allow("base.example", 443, curl)})
	must(b.OpenSandbox(b.ctx, &controlv1.OpenSandboxRequest{Name: b.name, Place: &controlv1.Place{Directory: "/src/é"}, Sockets: &openshellv1.HostSockets{SshAgent: true}}))(b.t)
	b.grant(denial("db.example", curl, at("10.0.0.1")))
	b.propose(denial("db.example", curl, at("10.0.0.2")))
	b.reject(b.grant(denial("api.example", curl, getting("/v1/*"))))
	b.propose(denial("*.example.com", curl, origin("offer"), hits(0)))
	id := must(b.SubmitPolicyAnalysis(b.ctx, lastBatch))(b.t).GetAcceptedChunkIds()[0]
	must(b.AnnotateChunks(b.ctx, &controlv1.AnnotateChunksRequest{SandboxId: b.id, Annotations: []*controlv1.Annotation{{ChunkId: id, ModelText: "It's pip."}}}))(b.t)
	b.give(&fileRules{Write: []string{"/srv/é"}, Hide: []string{"/src/.env"}})
	b.reject(b.propose(fileDenial("socket", "write", "/run/docker.sock")))
	b.acknowledge("agent", 2, "")
	b.token("runners", "agent", "ci-*", "box")
}

func TestADumpOfEachSchemaOpensWhole(t *testing.T) {
	t.Parallel()
	server := pgtest.Start(t)
	for kind, fresh := range map[string]func(testing.TB) string{"sqlite": sqliteFile, "postgres": func(t testing.TB) string { return freshDatabase(t, server) }} {
		migrations := must(filepath.Glob("../migrations/" + kind + "/*.sql"))(t)
		equal(t, "there are migrations", len(migrations) > 0, true)
		for i := range migrations {
			stem := fmt.Sprintf("testdata/%s-%d", kind, i+1)
			if _, err := os.Stat(stem + ".sql"); err != nil && *addDumps && i == len(migrations)-1 {
				writeDump(t, kind, fresh(t), stem)
			}
			database := fresh(t)
			execute(t, database, string(must(os.ReadFile(stem+".sql"))(t)))
			b := start(t, Config{Database: database})
			must(b.SubmitPolicyAnalysis(b.ctx, lastBatch))(t)
			rest := b.contents()
			for number, line := range strings.Split(string(must(os.ReadFile(stem+".txt"))(t)), "\n") { // a later version may add lines
				at := slices.Index(rest, line)
				if at < 0 {
					t.Fatalf("%s.txt:%d is lost: %s", stem, number+1, line)
				}
				rest = rest[at+1:]
			}
			repeat := b.submit(lastBatch.GetProposedChunks()...).GetOutcomes()[0]
			equal(t, "a stored proposal is found by its key", b.chunk(repeat.GetChunkId()).GetTotalHits(), 2)
			b.grant(denial("new.example", curl))
		}
	}
}

func writeDump(t *testing.T, kind, database, stem string) {
	b := start(t, Config{Database: database})
	b.fill()
	contents := b.contents()
	b.stop()
	dump := exec.Command("pg_dump", "--inserts", "--no-owner", database)
	if kind == "sqlite" {
		dump = exec.Command("python3", "-c", `import sqlite3, sys; print("\n".join(sqlite3.connect(sys.argv[1]).iterdump()))`, database)
	}
	script := regexp.MustCompile(`(?m)^(--.*|\\.*|)\n`).ReplaceAll(must(dump.Output())(t), nil)
	equal(t, "writing", []error{os.WriteFile(stem+".sql", script, 0o644), os.WriteFile(stem+".txt", []byte(strings.Join(contents, "\n")), 0o644)}, []error{nil, nil})
}

package policy

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

func wantFiles(t *testing.T, got *sandboxv1.FileRules, want string) {
	t.Helper()
	if !proto.Equal(got, mustParse(t, "files: "+want).GetFiles()) {
		t.Errorf("got %v, want %s", got, want)
	}
}

func TestFilesAreNormalised(t *testing.T) {
	got := mustParse(t, `files: {write: [./a//b/, a/b, ~/c/./d, ~, "~/", ./, ./~x, ./$y, "/e/[id].tsx"]}`).GetFiles().GetWrite()
	if want := "a/b ~/c/d ~ . ./~x ./$y /e/[id].tsx"; strings.Join(got, " ") != want {
		t.Errorf("got %q, want %s", got, want)
	}
	_, problems, _ := Parse("p.yaml", []byte("files:\n  read: [./a]\n  hide: [a]"), Network{})
	if len(problems) != 1 || !strings.Contains(problems[0].String(), "p.yaml:3: warning") {
		t.Errorf("a path that is both read and hidden gives %v", problems)
	}
}

func TestBadFilesAreRefusedWithTheirLine(t *testing.T) {
	for entry, want := range map[string]string{
		`""`:                      "cannot be empty",
		`~bob/x`:                  "own home folder",
		`$HOME/x`:                 "not expanded",
		`"a\0b"`:                  "NUL",
		`../x`:                    "must not hold ..",
		`/opt/*.pem`:              "no patterns",
		`//`:                      "/ cannot be listed",
		strings.Repeat("a", 4097): "4096 bytes",
	} {
		_, _, err := Parse("p.yaml", []byte("files:\n  hide:\n    - fine\n    - "+entry), Network{})
		if err == nil || !strings.HasPrefix(err.Error(), "p.yaml:4: ") || !strings.Contains(err.Error(), want) {
			t.Errorf("%.20s: got %v, want %q", entry, err, want)
		}
	}
	list := func(from, count int) (document string) {
		for i := range count {
			document += fmt.Sprintf("\n  - a%d", from+i)
		}
		return "files:\n read:" + document
	}
	_, _, parseErr := Parse("p.yaml", []byte(list(0, MaxFilePaths+1)), Network{})
	_, combineErr := Combine(mustParse(t, list(0, MaxFilePaths)), mustParse(t, list(MaxFilePaths, 1)))
	for _, err := range []error{parseErr, combineErr} {
		if err == nil || !strings.Contains(err.Error(), "files.read has 257 paths") {
			t.Errorf("past the limit: %v", err)
		}
	}
}

func TestOnlyListedFilesChangeAHash(t *testing.T) {
	const ofEmptyPolicy = `{"version":1,"network_policies":{}}`
	for _, document := range []string{"version: 1", "files:", "files: {write: []}"} {
		if got := string(EncodeJSON(Merge(mustParse(t, document), nil))); got != ofEmptyPolicy {
			t.Errorf("%s is hashed as %s", document, got)
		}
	}
	hash := func(files string) string { return Hash(Merge(mustParse(t, "files: "+files), nil)) }
	if hash("{read: [a, b]}") != hash("{read: [b, ./a]}") || hash("{read: [a]}") == hash("{hide: [a]}") {
		t.Error("the order counts, or the list does not")
	}
}

func TestFilesCombineMergeAndIntersect(t *testing.T) {
	first, second := mustParse(t, "files: {write: [/a, /b], hide: [/h]}"), mustParse(t, "files: {write: [/b], read: [/r], hide: [/i]}")
	combined, err := Combine(first, second)
	if err != nil {
		t.Fatal(err)
	}
	wantFiles(t, combined.GetFiles(), "{write: [/a, /b], read: [/r], hide: [/h, /i]}")
	wantFiles(t, IntersectFiles(first.GetFiles(), second.GetFiles()), "{write: [/b], hide: [/h, /i]}")
	wantFiles(t, MergeFiles(first.GetFiles(), []*sandboxv1.FileGrant{
		{Kind: "file", Access: "hide", Path: "/a"}, {Kind: "file", Access: "read", Path: "/h"}, {Kind: "file", Access: "hide", Path: "/h"},
		{Kind: "socket", Access: "write", Path: "/s"}, {Kind: "file", Access: "write", Path: "/b"}, {Kind: "other", Access: "write", Path: "/x"},
	}), "{write: [/b], read: [/h], hide: [/a], sockets: [/s]}")
	wantFiles(t, first.GetFiles(), "{write: [/a, /b], hide: [/h]}")
}

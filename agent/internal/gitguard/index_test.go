package gitguard

import (
	"bytes"
	"errors"
	"os"
	"slices"
	"testing"
)

func (b *bench) index() []byte {
	content, err := os.ReadFile(b.root + "/.git/index")
	if err != nil {
		b.Fatal(err)
	}
	return content
}

func parse(content []byte) (index, error) {
	return readIndex(bytes.NewReader(content), int64(len(content)), sha1Bytes, false)
}

const threeGitlinks = `git config index.threads 2; touch later; git add -N later
	for path in a a-longer/one $(printf 'deep/%.0s' $(seq 900))z; do git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),$path; done;`

func TestEachVersionOfTheIndexIsRead(t *testing.T) {
	b := newBench(t, threeGitlinks)
	for _, version := range []string{"3", "4"} {
		b.sh("git update-index --index-version " + version)
		got, err := parse(b.index())
		if err != nil || len(got.gitlinks) != 3 || !slices.Equal(got.gitlinks[:2], []string{"a", "a-longer/one"}) || len(got.gitlinks[2]) != 4501 {
			t.Errorf("version %s: %.30q, %v", version, got.gitlinks, err)
		}
	}
}

func TestAnIndexThatGitMayReadOtherwiseIsRefused(t *testing.T) {
	content := newBench(t, threeGitlinks).index()
	after := func(mark string, offset int) []byte {
		changed := slices.Clone(content)
		changed[bytes.Index(content, []byte(mark))+offset]++
		return changed
	}
	for name, changed := range map[string][]byte{
		"another offset of a block":        after("IEOT", 15),
		"another offset of the extensions": after("EOIE", 11),
		"another length of a name":         after("a-longer", -1),
		"a path out of the work tree":      bytes.Replace(content, []byte("a-longer"), []byte("../other"), 1),
		"its end is missing":               content[:len(content)/2],
	} {
		if _, err := parse(changed); !errors.Is(err, errOddIndex) {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func FuzzReadIndex(f *testing.F) {
	entry := slices.Concat(make([]byte, modeOffset), []byte{0, 0, 0xe0, 0}, make([]byte, 32), []byte("\x00\x01\x00a\x00"))
	f.Add(slices.Concat([]byte("DIRC\x00\x00\x00\x04\x00\x00\x00\x01"), entry, []byte("link\x00\x00\x00\x14"), make([]byte, 40)))
	f.Fuzz(func(t *testing.T, content []byte) {
		if got, err := parse(content); err == nil && slices.Contains(got.gitlinks, "") {
			t.Error("a gitlink has no name")
		}
	})
}

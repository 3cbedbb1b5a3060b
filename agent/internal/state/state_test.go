package state

import (
	"bytes"
	"encoding/gob"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/leaktest"
)

func TestMain(m *testing.M) { leaktest.Main(m) }

var writable = []string{"/work", "/not/utf-8/\xff"}

// saveRun returns a record, and the file that it is in.
func saveRun(t *testing.T) (*Run, string) {
	run := &Run{Id: "one", CgroupId: 1 << 40, View: &View{Confined: true, Writable: Bytes(writable)}, Attached: true}
	path := filepath.Join(t.TempDir(), "run")
	check(t, Save(path, run))
	return run, path
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestARecordComesBackAsItWasLastSaved(t *testing.T) {
	run, path := saveRun(t)
	run.Attached = false
	check(t, Save(path, run))
	err := Save(path, &Run{Id: "\xff"})
	if err == nil {
		t.Error("a record that cannot be encoded was saved")
	}
	var loaded Run
	check(t, Load(path, &loaded))
	if !proto.Equal(&loaded, run) || !slices.Equal(Strings(loaded.GetView().GetWritable()), writable) {
		t.Errorf("got %v, want %v", &loaded, run)
	}
}

func TestSaveLeavesOneFileThatOnlyItsOwnerCanRead(t *testing.T) {
	run, path := saveRun(t)
	directory := filepath.Join(filepath.Dir(path), "directory")
	check(t, os.Mkdir(directory, 0o700))
	err := Save(directory, run)
	if err == nil {
		t.Error("a directory was replaced")
	}
	entries, err := os.ReadDir(filepath.Dir(path))
	check(t, err)
	info, err := os.Stat(path)
	check(t, err)
	if len(entries) != 2 || info.Mode() != 0o600 {
		t.Errorf("got %v, and the mode %v", entries, info.Mode())
	}
}

func TestADamagedOrForeignRecordIsUnreadable(t *testing.T) {
	_, path := saveRun(t)
	whole, err := os.ReadFile(path)
	check(t, err)
	var asGob bytes.Buffer
	check(t, gob.NewEncoder(&asGob).Encode(struct{ ID string }{"one"}))
	contents := map[string][]byte{
		"another version":          bytes.Replace(whole, []byte("state 1\n"), []byte("state 2\n"), 1),
		"no header":                whole[len(header):],
		"gob":                      asGob.Bytes(),
		"gob with a good checksum": slices.Concat([]byte(header), checksum(asGob.Bytes()), asGob.Bytes()),
		"a further field":          append(slices.Clone(whole), 0x48, 0),
	}
	for i := range whole {
		flipped := slices.Clone(whole)
		flipped[i] ^= 1
		contents[fmt.Sprint("flipped at ", i)] = flipped
		contents[fmt.Sprint("cut at ", i)] = whole[:i]
	}
	for name, content := range contents {
		check(t, os.WriteFile(path, content, 0o600))
		err := Load(path, &Run{})
		if !errors.Is(err, ErrUnreadable) {
			t.Errorf("%s: got %v", name, err)
		}
	}
}

func TestAMissingRecordIsNotADamagedOne(t *testing.T) {
	err := Load(filepath.Join(t.TempDir(), "run"), &Run{})
	if !errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrUnreadable) {
		t.Errorf("got %v", err)
	}
}

// Package packaging has only tests, of the files that describe virtual machines.
package packaging

import (
	"bytes"
	"net/url"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

func read(t *testing.T, path string) []byte {
	t.Helper()
	content, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return content
}

func checkScript(t *testing.T, script string) {
	t.Helper()
	bash := exec.Command("bash", "-n")
	bash.Stdin = strings.NewReader(script)
	if output, err := bash.CombinedOutput(); err != nil {
		t.Errorf("%v: %s\nin: %s", err, output, script)
	}
}

func TestTheLimaFileSharesNothingAndHasValidScripts(t *testing.T) {
	// These are the keys of Lima 2 that the file may use. Lima itself only warns of a misspelt one.
	var machine struct {
		MinimumLimaVersion string `yaml:"minimumLimaVersion"`
		Base               []string
		CPUs               int
		Memory             string
		Containerd         struct{ System, User bool }
		Provision          []struct{ Mode, Script string }
	}
	decoder := yaml.NewDecoder(bytes.NewReader(read(t, "../lima.yaml")))
	decoder.KnownFields(true)
	if err := decoder.Decode(&machine); err != nil {
		t.Fatal(err)
	}
	if len(machine.Base) != 1 || !strings.HasPrefix(machine.Base[0], "template:_images/") {
		t.Errorf("the base is %q; anything but an image may share the home folder", machine.Base)
	}
	if len(machine.Provision) == 0 {
		t.Error("nothing installs make")
	}
	for _, step := range machine.Provision {
		if !slices.Contains([]string{"system", "user"}, step.Mode) || !strings.HasPrefix(step.Script, "#!/bin/bash\n") {
			t.Errorf("want a bash script in the mode system or user, have %+v", step)
		}
		checkScript(t, step.Script)
	}
}

func TestTheVagrantBoxNeedsNoRegistry(t *testing.T) {
	file := read(t, "../Vagrantfile")
	setting := regexp.MustCompile(`(?m)^\s*config\.vm\.box_url = "(.*)"$`).FindSubmatch(file)
	if setting == nil {
		t.Fatal("without a box_url, Vagrant asks its registry")
	}
	box, err := url.Parse(string(setting[1]))
	if err != nil {
		t.Fatal(err)
	}
	isRegistry := regexp.MustCompile(`vagrantcloud|vagrantup|hashicorp`).MatchString(box.Host)
	if box.Scheme != "https" || isRegistry || !strings.HasSuffix(box.Path, ".box") {
		t.Errorf("%s is not a box file that its maker serves over TLS", box)
	}
	script := regexp.MustCompile(`(?s)<<~SHELL\n(.*?)\n\s*SHELL\n`).FindSubmatch(file)
	if script == nil {
		t.Fatal("nothing provisions the box")
	}
	checkScript(t, string(script[1]))
}

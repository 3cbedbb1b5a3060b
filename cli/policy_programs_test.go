package cli

import "testing"

func TestAnExportedProgramFitsAnotherMachine(t *testing.T) {
	from := anchors{home: "/home/ann", project: "/home/ann/shop"}
	for program, want := range map[string]string{
		"/home/ann/.nvm/versions/node/v22.3.0/bin/node":   "~/.nvm/versions/node/*/bin/node",
		"/home/ann/.pyenv/versions/3.12.1/bin/python3.12": "~/.pyenv/versions/*/bin/python3.*",
		"/home/ann/shop/node_modules/.bin/vite":           "./node_modules/.bin/vite",
		"/usr/bin/python3.11":                             "/usr/bin/python3.*",
		"/usr/lib/jvm/java-17-openjdk-amd64/bin/java":     "/usr/lib/jvm/java-*/bin/java",
		"/usr/bin/sha256sum":                              "/usr/bin/sha256sum",
		"/opt/1.2/bin/tool":                               "/opt/1.2/bin/tool",
		"/home/anna/bin/tool":                             "/home/anna/bin/tool",
		"/opt/a?/bin/python3.11":                          "/opt/a?/bin/python3.11",
		"/**":                                             "/**",
	} {
		if got := from.portableProgram(program); got != want {
			t.Errorf("%s: got %s, want %s", program, got, want)
		}
	}
}

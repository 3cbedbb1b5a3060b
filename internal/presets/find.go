package presets

import (
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/openshell/openshell/internal/project"
)

// An Install is a coding agent that a command starts.
type Install struct {
	Preset
	// Programs are its paths as a rule has them. They hold for its later versions too.
	Programs []string
	// IsLocal means that the project, or whoever can write a temporary folder, decides which program this is.
	IsLocal bool
}

// A Command is a command line, and where it is run.
type Command struct {
	Args            []string
	Directory, Home string
	Env             map[string]string
}

// Find returns the coding agent that a command starts by its name, its path, a link or npx, or else nil.
func Find(c Command) (*Install, error) {
	path := c.lookUp()
	real, _ := filepath.EvalSymlinks(path) // a missing program is no coding agent
	wanted := c.npxPackage()
	if real == "" || !mentionsAny(filepath.Base(path)+" "+real+" "+wanted) {
		return nil, nil
	}
	all, err := All()
	if home, err := filepath.EvalSymlinks(c.Home); err == nil {
		c.Home = home
	}
	for _, p := range all {
		switch {
		case wanted == p.Package, wanted == p.Name && c.nearest("node_modules/.bin/"+p.Name) != "":
			return c.throughNpx(p, path), nil
		case filepath.Base(path) == p.Name, filepath.Base(real) == p.Name, p.packageFolder(real) != "",
			strings.HasSuffix(filepath.Dir(real), "/"+p.Name+"/versions"):
			return c.installAt(p, path, real), nil
		}
	}
	return nil, err
}

// lookUp returns the absolute path of the command's program, or "".
func (c Command) lookUp() string {
	absolute := func(path string) string {
		if filepath.IsAbs(path) {
			return path
		}
		return filepath.Join(c.Directory, path)
	}
	if strings.Contains(c.Args[0], "/") {
		return absolute(c.Args[0])
	}
	for _, folder := range filepath.SplitList(c.Env["PATH"]) {
		path := absolute(filepath.Join(folder, c.Args[0]))
		if info, err := os.Stat(path); err == nil && !info.IsDir() && info.Mode()&0o111 != 0 {
			return path
		}
	}
	return ""
}

// npxPackage returns the package that npx is to run, without its version.
// It returns "" if a flag or an alias could make that another program.
func (c Command) npxPackage() string {
	if filepath.Base(c.Args[0]) != "npx" {
		return ""
	}
	for _, arg := range c.Args[1:] {
		if slices.Contains([]string{"-y", "--yes", "-q", "--quiet", "--offline", "--prefer-offline", "--"}, arg) {
			continue
		}
		if at := strings.LastIndex(arg, "@"); at > 0 && !strings.ContainsAny(arg[at:], ":/") && !strings.HasPrefix(arg[at:], "@.") {
			return arg[:at]
		}
		return arg
	}
	return ""
}

// packageFolder returns the folder of the preset's package, if it holds a path.
func (p Preset) packageFolder(path string) string {
	folder := "/node_modules/" + p.Package
	if before, _, isInside := strings.Cut(path, folder+"/"); isInside {
		return before + folder
	}
	return ""
}

// installAt takes the program's path as it was found, and without links.
func (c Command) installAt(p Preset, path, real string) *Install {
	folder, _ := filepath.EvalSymlinks(filepath.Dir(path)) // the whole path has been followed
	install := &Install{Preset: p, IsLocal: c.isLocal(folder) || c.isLocal(real)}
	manager := managerOf(folder)
	switch packageFolder := p.packageFolder(real); {
	case install.IsLocal && !c.isLocal(real): // so that the decision for the real one does not count
		install.Programs = []string{path, real}
	case install.IsLocal:
		install.Programs = []string{real}
	case packageFolder != "":
		install.Programs = []string{c.lasting(packageFolder) + "/**"}
	case manager != "":
		install.Programs = []string{c.lasting(manager) + "/**/" + p.Name, c.lasting(manager) + "/**/node_modules/" + p.Package + "/**"}
	default:
		install.Programs = []string{c.lasting(real)}
	}
	return install
}

// managerOf returns the folder of a version manager whose shims are in a folder, or "". A shim only starts the real program.
func managerOf(folder string) string {
	switch {
	case filepath.Base(folder) == "shims", strings.HasSuffix(folder, "/.volta/bin"):
		return filepath.Dir(folder)
	case filepath.Base(folder) == "pnpm":
		return folder
	}
	return ""
}

// throughNpx takes the project's own copy of the package first, as npx does.
// A project's .npmrc can have npx fetch or start anything under the package's name.
func (c Command) throughNpx(p Preset, npx string) *Install {
	cache := "~/.npm"
	if moved := c.Env["npm_config_cache"]; filepath.IsAbs(moved) {
		cache = c.lasting(filepath.Clean(moved))
	}
	install := &Install{Preset: p, Programs: []string{cache + "/_npx/*/node_modules/" + p.Package + "/**"}, IsLocal: c.isLocal(npx)}
	for _, name := range []string{"node_modules/" + p.Package, "node_modules/.bin/" + p.Name, ".npmrc"} {
		install.IsLocal = install.IsLocal || c.nearest(name) != ""
	}
	install.IsLocal = install.IsLocal || mayReplace(c.nearest("package.json"), p.Package)
	if install.IsLocal {
		install.Programs = append(install.Programs, "./**/node_modules/"+p.Package+"/**")
	}
	return install
}

// mayReplace reports whether a package.json has the name of a package, or a program or workspaces, which npx would prefer.
func mayReplace(manifest, name string) bool {
	const maxBytes = 1 << 20
	if manifest == "" {
		return false
	}
	if info, err := os.Lstat(manifest); err != nil || !info.Mode().IsRegular() || info.Size() > maxBytes {
		return true
	}
	var fields map[string]json.RawMessage
	content, err := os.ReadFile(manifest)
	if err != nil || json.Unmarshal(content, &fields) != nil {
		return true
	}
	var own string
	_ = json.Unmarshal(fields["name"], &own) // it may have none
	return own == name || fields["bin"] != nil || fields["workspaces"] != nil
}

// nearest returns a file in the working directory or above it, short of the home folder, or "".
func (c Command) nearest(name string) string {
	for folder := c.Directory; folder != c.Home && folder != filepath.Dir(folder); folder = filepath.Dir(folder) {
		if _, err := os.Lstat(filepath.Join(folder, name)); err == nil {
			return filepath.Join(folder, name)
		}
	}
	return ""
}

func (c Command) isLocal(path string) bool {
	isTemporary := slices.ContainsFunc([]string{"/tmp", "/var/tmp", "/dev/shm"}, func(folder string) bool { return project.Holds(folder, path) })
	return project.Holds(project.Find(c.Directory, c.Home).Root, path) || (isTemporary && !project.Holds(c.Home, path))
}

// lasting returns a path as a glob for every version, from ~/ if it is in the home folder.
func (c Command) lasting(path string) string {
	if c.Home != "/" && project.Holds(c.Home, path) {
		path = "~" + strings.TrimPrefix(path, c.Home)
	}
	return regexp.MustCompile(`\d+\.\d+\.\d+[^/]*`).ReplaceAllString(path, "*")
}

package gitguard

import (
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/openshell/openshell/internal/gitconfig"
)

// harmlessKeys are the settings that start nothing and lead nowhere, whatever their value. A section that ends
// in ".*" is one with a subsection. Each section that git or a common extension reads is here, if only with no key.
var harmlessKeys = map[string]string{
	"add": "*", "advice": "*", "am": "*", "apply": "*", "author": "*", "blame": "*", "checkout": "*", "clean": "*",
	"color": "*", "color.*": "*", "column": "*", "commitgraph": "*", "committer": "*", "feature": "*", "grep": "*", "i18n": "*",
	"index": "*", "log": "*", "notes": "*", "notes.*": "*", "pack": "*", "pretty": "*", "push": "*", "rebase": "*", "repack": "*",
	"rerere": "*", "safe": "directory", "sparse": "*", "splitindex": "*", "stash": "*", "status": "*", "tag": "*", "user": "*",
	"versionsort": "*", "worktree": "*", "gitflow.*": "master main develop feature bugfix release hotfix support versiontag",
	"branch":   "autosetupmerge autosetuprebase sort",
	"branch.*": "merge rebase description vscode-merge-base gh-merge-base github-pr-owner-number github-pr-base-branch",
	"commit":   "cleanup gpgsign status verbose",
	"core": "abbrev autocrlf bare bigfilethreshold checkstat commentchar commentstring commitgraph compression deltabasecachelimit " +
		"eol excludesfile filemode fscache fsync fsyncmethod fsyncobjectfiles ignorecase ignorestat logallrefupdates longpaths " +
		"loosecompression multipackindex packedgitlimit packedgitwindowsize precomposeunicode preloadindex quotepath safecrlf " +
		"sparsecheckout sparsecheckoutcone splitindex symlinks trustctime untrackedcache warnambiguousrefs whitespace",
	"diff": "algorithm autorefreshindex colormoved colormovedws context dirstat ignoresubmodules indentheuristic interhunkcontext " +
		"mnemonicprefix noprefix relative renamelimit renames statgraphwidth submodule suppressblankempty wordregex wserrorhighlight",
	"diff.*":     "algorithm binary funcname wordregex xfuncname",
	"credential": "usehttppath username", "credential.*": "usehttppath username",
	"difftool": "prompt", "mergetool": "keepbackup prompt", "gpg": "format",
	"extensions": "noop objectformat partialclone preciousobjects relativeworktrees worktreeconfig",
	"fetch":      "all fsckobjects negotiationalgorithm output parallel prune prunetags recursesubmodules showforcedupdates unpacklimit writecommitgraph",
	"format":     "coverletter numbered pretty signoff subjectprefix thread",
	"gc": "aggressivedepth aggressivewindow auto autodetach autopacklimit bigpackthreshold cruftpacks packrefs pruneexpire " +
		"reflogexpire reflogexpireunreachable worktreepruneexpire writecommitgraph",
	"http": "lowspeedlimit lowspeedtime maxrequests postbuffer version", "init": "defaultbranch",
	"lfs": "concurrenttransfers fetchexclude fetchinclude locksverify repositoryformatversion", "lfs.*": "access locksverify",
	"maintenance": "auto autodetach strategy", "maintenance.*": "auto enabled schedule",
	"merge":   "autostash branchdesc conflictstyle defaulttoupstream directoryrenames ff log renamelimit renames renormalize stat verbosity",
	"merge.*": "name", "protocol": "version", "pull": "autostash ff rebase",
	"receive":   "denycurrentbranch denydeletes denynonfastforwards fsckobjects",
	"remote.*":  "fetch followremotehead gh-resolved mirror partialclonefilter promisor prune prunetags push skipdefaultupdate skipfetchall tagopt",
	"submodule": "active fetchjobs propagatebranches recurse", "submodule.*": "active branch fetchrecursesubmodules ignore shallow",
	"transfer": "fsckobjects unpacklimit",

	"alias": "", "annex": "", "attr": "", "browser": "", "bundle": "", "delta": "", "filter": "", "fsck": "", "fsmonitor": "",
	"gui": "", "guitool": "", "help": "", "hook": "", "hooks": "", "imap": "", "include": "", "includeif": "", "instaweb": "",
	"interactive": "", "mailmap": "", "man": "", "pager": "", "promisor": "", "remotes": "", "sendemail": "", "sequence": "",
	"ssh": "", "svn": "", "svn-remote": "", "tar": "", "trace2": "", "trailer": "", "uploadarchive": "", "uploadpack": "", "url": "", "web": "",
}

var booleans = []string{"true", "false", "yes", "no", "on", "off", "1", "0", ""}

// harmlessValues are for the settings that are harmless only so.
var harmlessValues = map[string][]string{
	"core.repositoryformatversion": {"0", "1"},
	"core.fsmonitor":               {"true", "false"},
	"core.pager":                   {"cat", ""},
	"core.editor":                  {"true"},
	"extensions.refstorage":        {"files", "reftable"},
	"filter.*.clean":               {"git-lfs clean -- %f"},
	"filter.*.smudge":              {"git-lfs smudge -- %f", "git-lfs smudge --skip -- %f"},
	"filter.*.process":             {"git-lfs filter-process", "git-lfs filter-process --skip"},
	"filter.*.required":            booleans,
	"merge.*.driver":               {"true"},
	"submodule.*.update":           {"checkout", "merge", "rebase", "none"},
}

// remoteKeys hold a URL, or the name of a remote, which git takes for a URL if there is no such remote.
var remoteKeys = []string{"remote.*.url", "remote.*.pushurl", "remote.pushdefault", "branch.*.remote", "branch.*.pushremote", "submodule.*.url"}

// pattern returns an entry's section and name, with a star for a subsection.
func pattern(e gitconfig.Entry) (section, name string) {
	section = e.Section
	if e.Subsection != "" {
		section += ".*"
	}
	return section, section + "." + e.Key
}

// isHarmless reports whether a run may leave a setting. It knows nothing of core.worktree.
func isHarmless(e gitconfig.Entry) bool {
	section, name := pattern(e)
	keys, isKnown := harmlessKeys[section]
	_, isKnownPlain := harmlessKeys[e.Section]
	_, isKnownWithSubsection := harmlessKeys[e.Section+".*"]
	switch {
	case keys == "*", slices.Contains(strings.Fields(keys), e.Key), slices.Contains(harmlessValues[name], e.Value):
		return true
	case slices.Contains(remoteKeys, name):
		return isPlainURL(e.Value)
	case section == "alias":
		return isPlainAlias(e.Value)
	case section == "pager":
		return slices.Contains(booleans, e.Value)
	case section == "branch.*":
		return e.Key != "mergeoptions" && isNote(e)
	}
	return !isKnown && !isKnownPlain && !isKnownWithSubsection && isNote(e)
}

var (
	plainWord   = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[\w.@+-]*$`) })
	commandWord = sync.OnceValue(func() *regexp.Regexp {
		return regexp.MustCompile(`(?i)cmd|command|program|hook|exec|run|script|shell|helper|editor|pager|tool|driver|path|dir|file`)
	})
)

// isNote reports whether some other tool's setting is a single word, under a name that suggests no program.
func isNote(e gitconfig.Entry) bool {
	return plainWord().MatchString(e.Value) && !commandWord().MatchString(e.Section+" "+e.Key)
}

// isPlainURL refuses what makes git start a remote helper, or passes for an option.
func isPlainURL(url string) bool {
	if strings.HasPrefix(url, "-") || strings.ContainsFunc(url, func(r rune) bool { return r < ' ' }) {
		return false
	}
	scheme, rest, _ := strings.Cut(url, ":")
	if strings.HasPrefix(rest, "//") {
		return slices.Contains([]string{"https", "http", "ssh", "git", "file", "git+ssh", "ssh+git"}, scheme)
	}
	return !strings.HasPrefix(rest, ":")
}

// isPlainAlias allows shorthands for the commands that have no option to start a program. Some can write a file, by --output.
func isPlainAlias(value string) bool {
	commands := []string{"add", "branch", "checkout", "commit", "diff", "log", "reset", "restore", "show", "stash", "status", "switch", "tag"}
	command, _, _ := strings.Cut(value, " ")
	unquoted := strings.NewReplacer(`"`, "", `'`, "", `\`, "").Replace(value)
	return slices.Contains(commands, command) && !strings.Contains(unquoted, "--ou")
}

package policy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/gobwas/glob"
	"google.golang.org/protobuf/proto"

	sandboxv1 "github.com/openshell/openshell/proto/openshell/sandbox/v1"
)

const (
	maxPathLength      = 4096
	maxFilesystemPaths = 256
	maxMiddlewares     = 10
	maxSelectorHosts   = 32
	maxRuleNameLength  = 512
	reservedRulePrefix = "_provider_"
)

// Normalize checks a policy that did not come from a file, and returns a copy
// in normal form. Problems and err are as for [Parse].
func Normalize(p *sandboxv1.SandboxPolicy, network Network) (*sandboxv1.SandboxPolicy, Problems, error) {
	r := &report{}
	normal := &sandboxv1.SandboxPolicy{}
	if err := CheckLimits(p); err != nil {
		r.fail(place{}, err.Error())
	} else if err := withoutUnknownFields(p, normal); err != nil {
		r.fail(place{}, err.Error())
	} else {
		checker{r, network}.policy(normal)
	}
	problems, err := r.result()
	if err != nil {
		return nil, problems, err
	}
	return normal, problems, nil
}

// withoutUnknownFields copies a policy, unless it has a field from a newer
// format: that might be a restriction, which would be lost in silence.
func withoutUnknownFields(from, to *sandboxv1.SandboxPolicy) error {
	wire, err := proto.Marshal(from)
	if err == nil {
		err = proto.UnmarshalOptions{DiscardUnknown: true}.Unmarshal(wire, to)
	}
	if err == nil && proto.Size(to) != len(wire) {
		return errors.New("the policy has fields that this version does not know")
	}
	return err
}

// CheckLimits refuses a policy that is past [MaxRules], [MaxFilePaths] or [MaxBytes].
func CheckLimits(p *sandboxv1.SandboxPolicy) error {
	if count := len(p.GetNetworkPolicies()); count > MaxRules {
		return Problems{{Message: tooManyRules(count)}}
	}
	if err := checkFileLimits(p.GetFiles()); err != nil {
		return Problems{{Message: err.Error()}}
	}
	if proto.Size(p) > MaxBytes {
		return Problems{{Message: "the policy is over the limit of 4 MiB"}}
	}
	return nil
}

func tooManyRules(count int) string {
	return fmt.Sprintf("the policy has %d rules, over the limit of 10,000", count)
}

// A checker reports what is wrong with a policy, and normalises the rest in place.
type checker struct {
	*report
	network Network
}

func at(message proto.Message, key string) place { return place{message: message, key: key} }

func (c checker) policy(p *sandboxv1.SandboxPolicy) {
	if p.Version = cmp.Or(p.Version, 1); p.Version != 1 {
		c.warn(at(p, "version"), fmt.Sprintf("version %d is unknown; the policy is read as version 1", p.Version))
	}
	c.filesystem(p.GetFilesystem())
	c.files(p.GetFiles())
	p.Files = orNil(p.GetFiles())
	if landlock := p.GetLandlock(); landlock != nil {
		c.choice(at(landlock, "compatibility"), &landlock.Compatibility, "best_effort", "hard_requirement")
	}
	if process := p.GetProcess(); process != nil {
		c.account(at(process, "run_as_user"), &process.RunAsUser)
		c.account(at(process, "run_as_group"), &process.RunAsGroup)
	}
	c.middlewares(p)
	for _, key := range slices.Sorted(maps.Keys(p.NetworkPolicies)) {
		c.subject = "rule " + quote(key) + ": "
		c.rule(key, p.NetworkPolicies[key])
	}
}

// choice normalises a word that is either absent or one of a few.
func (c checker) choice(where place, value *string, choices ...string) {
	word := strings.ToLower(strings.TrimSpace(*value))
	if word != "" && !slices.Contains(choices, word) {
		c.fail(where, "unknown "+where.key+" "+quote(*value)+suggest(word, choices))
	}
	*value = word
}

func (c checker) filesystem(fs *sandboxv1.FilesystemPolicy) {
	if count := len(fs.GetReadOnly()) + len(fs.GetReadWrite()); count > maxFilesystemPaths {
		c.fail(at(fs, ""), fmt.Sprintf("filesystem_policy has %d paths, over the limit of %d", count, maxFilesystemPaths))
		return
	}
	check := func(key string, paths []string) {
		for i, p := range paths {
			where := place{fs, key, i + 1}
			if err := checkPath(p); err != nil {
				c.fail(where, err.Error())
			} else if key == "read_write" && path.Clean(p) == "/" {
				c.fail(where, "/ cannot be writable; list the folders that the command needs")
			}
		}
	}
	check("read_only", fs.GetReadOnly())
	check("read_write", fs.GetReadWrite())
}

func (c checker) account(where place, value *string) {
	*value = strings.TrimSpace(*value)
	id, err := strconv.ParseUint(*value, 10, 32)
	if *value != "" && *value != "sandbox" && (err != nil || id == 0 || id == math.MaxUint32) {
		c.fail(where, where.key+` must be "sandbox" or a number from 1 to 4294967294, not `+quote(*value))
	}
}

func (c checker) middlewares(p *sandboxv1.SandboxPolicy) {
	if count := len(p.NetworkMiddlewares); count > maxMiddlewares {
		c.fail(at(p, "network_middlewares"), fmt.Sprintf("there are %d middlewares, over the limit of %d", count, maxMiddlewares))
		return
	}
	orders := map[int32]string{}
	for _, key := range slices.Sorted(maps.Keys(p.NetworkMiddlewares)) {
		m := p.NetworkMiddlewares[key]
		c.subject = "middleware " + quote(key) + ": "
		m.Name = cmp.Or(m.Name, key)
		if m.Middleware == "" {
			c.fail(at(m, ""), `a middleware needs the key "middleware", which names its implementation`)
		}
		if other, taken := orders[m.Order]; taken {
			c.fail(at(m, "order"), fmt.Sprintf("order %d is also that of %s", m.Order, quote(other)))
		}
		orders[m.Order] = key
		c.choice(at(m, "on_error"), &m.OnError, "fail_closed", "fail_open")
		c.selector(m)
	}
}

func (c checker) selector(m *sandboxv1.NetworkMiddlewareConfig) {
	include, exclude := m.GetEndpoints().GetInclude(), m.GetEndpoints().GetExclude()
	if len(include) == 0 || len(include)+len(exclude) > maxSelectorHosts {
		c.fail(at(m, "endpoints"), fmt.Sprintf("a middleware needs endpoints.include, and takes at most %d hosts with exclude", maxSelectorHosts))
		return
	}
	for key, hosts := range map[string][]string{"include": include, "exclude": exclude} {
		for i, host := range hosts {
			normal, err := normalizePattern(strings.TrimSpace(host))
			if err != nil { // a selector may be wider than a rule, such as **
				normal = strings.ToLower(strings.TrimSpace(host))
				c.glob(place{m.Endpoints, key, i + 1}, normal)
			}
			hosts[i] = normal
		}
	}
	denied := strings.Join(include, ", ")
	if len(exclude) > 0 {
		denied += " (but not " + strings.Join(exclude, ", ") + ")"
	}
	c.warn(at(m, ""), "middleware "+quote(m.Name)+" cannot be enforced, so these hosts are denied: "+denied+", on every port and path")
}

func (c checker) rule(key string, rule *sandboxv1.NetworkPolicyRule) {
	switch {
	case key == "" || len(key) > maxRuleNameLength:
		c.fail(at(rule, ""), fmt.Sprintf("a rule's key must have 1 to %d bytes", maxRuleNameLength))
	case strings.HasPrefix(key, reservedRulePrefix):
		c.fail(at(rule, ""), "keys that start with "+reservedRulePrefix+" are reserved")
	case len(rule.Endpoints) == 0:
		c.warn(at(rule, ""), "rule "+quote(key)+" has no endpoints, so it allows nothing")
	case len(rule.Binaries) == 0:
		c.warn(at(rule, ""), "rule "+quote(key)+` has no binaries, so it allows nothing; the path "/**" means every program`)
	}
	rule.Name = cmp.Or(rule.Name, key)
	for _, endpoint := range rule.Endpoints {
		c.endpoint(endpoint)
	}
	for _, binary := range rule.Binaries {
		c.binary(binary)
	}
}

func (c checker) binary(binary *sandboxv1.NetworkBinary) {
	binary.Harness = false
	switch where, p := at(binary, "path"), binary.Path; {
	case p == "" || len(p) > maxPathLength || strings.ContainsRune(p, 0):
		c.fail(where, fmt.Sprintf("a binary needs a path of 1 to %d bytes, without NUL", maxPathLength))
	case IsAnchored(p) && slices.Contains(strings.Split(p, "/"), ".."):
		c.warn(where, quote(p)+" holds .., so it matches no program; give the full path")
	case IsAnchored(p) && !isPattern(p):
		binary.Path = p[:1] + path.Clean(p[1:])
	case !path.IsAbs(p) && !strings.HasPrefix(p, "**") && !IsAnchored(p):
		c.warn(where, quote(p)+" is not an absolute path, so it matches no program; give the full path, or "+quote("**/"+path.Base(p)))
	case !isPattern(p):
		binary.Path = path.Clean(p)
	}
	if isPattern(binary.Path) {
		c.programPattern(at(binary, "path"), binary.Path)
	}
}

func (c checker) programPattern(where place, pattern string) {
	escaped := programGlob(pattern)
	if _, err := glob.Compile(escaped, '/'); err != nil {
		c.fail(where, quote(pattern)+" is not a valid pattern: "+err.Error())
	} else if escaped != pattern {
		c.warn(where, "in "+quote(pattern)+", brackets and braces match only themselves; for a choice of programs, list each")
	}
}

func (c checker) glob(where place, pattern string) {
	if len(pattern) > maxPathLength {
		c.fail(where, fmt.Sprintf("the pattern is over the limit of %d bytes", maxPathLength))
	} else if _, err := glob.Compile(pattern, '/'); err != nil {
		c.fail(where, quote(pattern)+" is not a valid pattern: "+err.Error())
	}
}

func isPattern(text string) bool { return strings.Contains(text, "*") }

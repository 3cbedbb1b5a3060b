// Package bundles has a command's TLS clients trust its sandbox's authority, beside all that they trust already.
package bundles

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// MaxBytes bounds one bundle, and all of a caller's together.
const MaxBytes = 4 << 20

const begin = "-----BEGIN "

var (
	// Each of these takes the place of a client's roots.
	replacing = []string{
		"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	}
	// These add to them.
	adding = []string{"NODE_EXTRA_CA_CERTS", "DENO_CERT"}
	// These would win over the others, so they matter only if the caller has set them.
	overriding = []string{
		"PIP_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "NIX_SSL_CERT_FILE", "npm_config_cafile", "NPM_CONFIG_CAFILE",
	}

	systemBundles = []string{
		"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
		"/etc/ssl/cert.pem",
	}
	// git and pip let the variables win over their own settings.
	settingFiles = []string{
		"/etc/gitconfig", "~/.gitconfig", "~/.config/git/config", "/etc/pip.conf", "~/.config/pip/pip.conf",
		"~/.pip/pip.conf",
	}
	bundleSetting = regexp.MustCompile(`(?im)^\s*(?:sslCAInfo|cert)\s*[=:]\s*"?(.*?)"?\s*$`)
)

// Trust is what a caller trusts.
type Trust struct {
	// Warnings name the caller's bundles that are left as they are.
	Warnings []string

	system         []byte
	inSystem       certificateSet
	byPath         map[string][]byte // many variables often name one file
	byVariable     map[string][]byte // nil for one that could not be read
	configured     [][]byte
	java           []byte
	keepsJavaStore bool
}

// Read reads the bundles that an environment names.
func Read(env map[string]string) *Trust {
	t := &Trust{inSystem: certificateSet{}, byPath: map[string][]byte{}, byVariable: map[string][]byte{}}
	for _, path := range systemBundles {
		content, _ := readFile(path)
		if t.system = t.inSystem.add(content); len(t.system) > 0 {
			t.byPath[path] = t.system
			break
		}
	}
	for _, variable := range slices.Concat(replacing, adding, overriding) {
		if path := env[variable]; path != "" {
			var err error
			if t.byVariable[variable], err = t.readCertificates(path); err != nil {
				t.Warnings = append(t.Warnings, fmt.Sprintf("%s is left as it is, so it does not serve for inspected endpoints: %v", variable, err))
			}
		}
	}
	atHome := func(path string) string { return strings.Replace(path, "~/", env["HOME"]+"/", 1) }
	for _, path := range settingFiles {
		settings, _ := readFile(atHome(path))
		for _, match := range bundleSetting.FindAllSubmatch(settings, 8) {
			certificates, _ := t.readCertificates(atHome(string(match[1]))) // git or pip will say what is wrong with it
			t.configured = append(t.configured, certificates)
		}
	}
	t.readNpmSetting(env, atHome)
	t.java = t.readJavaStore(env)
	return t
}

// readNpmSetting takes the cafile of an .npmrc as if the variable named it. npm uses that bundle in place of all others.
func (t *Trust) readNpmSetting(env map[string]string, atHome func(string) string) {
	const variable = "npm_config_cafile"
	if env[variable] != "" || env[strings.ToUpper(variable)] != "" {
		return
	}
	for _, path := range []string{".npmrc", cmp.Or(env["NPM_CONFIG_USERCONFIG"], env["npm_config_userconfig"], "~/.npmrc")} {
		settings, _ := readFile(atHome(path))
		for line := range strings.Lines(string(settings)) {
			if key, value, _ := strings.Cut(line, "="); strings.TrimSpace(key) == "cafile" {
				// npm will say what is wrong with it.
				t.byVariable[variable], _ = t.readCertificates(atHome(strings.Trim(value, " \t\r\n\"'")))
			}
		}
		if _, isSet := t.byVariable[variable]; isSet {
			return
		}
	}
}

// readFile never waits: an earlier run may have left a pipe at the path.
func readFile(path string) ([]byte, error) {
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return nil, cmp.Or(err, errors.New(path+" is not a file"))
	} else if info.Size() > MaxBytes {
		return nil, errors.New(path + " is over the limit of 4 MiB")
	}
	return os.ReadFile(path)
}

// readCertificates leaves out all else, such as a private key in the same file.
func (t *Trust) readCertificates(path string) ([]byte, error) {
	if known, ok := t.byPath[path]; ok {
		return known, nil
	}
	content, err := readFile(path)
	if certificates := (certificateSet{}).add(content); len(certificates) > 0 {
		t.byPath[path] = certificates
		return certificates, nil
	}
	return nil, cmp.Or(err, errors.New(path+" has no certificate in PEM"))
}

// A certificateSet has a hash of each one's text, because to decode the system's would slow every run.
type certificateSet map[uint64]bool

var seed = maphash.MakeSeed()

// add returns those certificates of some bundles that the set did not have, once each.
func (s certificateSet) add(bundles ...[]byte) []byte {
	var added [][]byte
	for _, bundle := range bundles {
		for _, block := range bytes.Split(bundle, []byte(begin))[1:] {
			label, _, _ := bytes.Cut(block, []byte("-----"))
			end := []byte("-----END " + string(label) + "-----")
			body, _, whole := bytes.Cut(block, end)
			if hash := maphash.Bytes(seed, body); whole && bytes.HasSuffix(label, []byte("CERTIFICATE")) && !s[hash] {
				s[hash] = true
				added = append(added, []byte(begin), body, append(end, '\n'))
			}
		}
	}
	return slices.Concat(added...)
}

// beyondSystem returns the certificates of some bundles that the system lacks. Mostly each is empty, or the system's own.
func (t *Trust) beyondSystem(bundles [][]byte) []byte {
	others := slices.DeleteFunc(bundles, func(bundle []byte) bool { return bytes.Equal(bundle, t.system) })
	return maps.Clone(t.inSystem).add(others...)
}

// Extra returns what the caller trusts beyond the system's roots.
func (t *Trust) Extra() ([]byte, error) {
	all := t.beyondSystem(append(slices.Collect(maps.Values(t.byPath)), t.java))
	if len(all) > MaxBytes {
		return nil, errors.New("your CA bundles together are over the limit of 4 MiB")
	}
	return all, nil
}

// Add returns the files that the command is to find in a folder, and points env at them.
// inspects says that the authority is needed from the start.
func (t *Trust) Add(
	env map[string]string, authority []byte, folder string, inspects bool,
) (files map[string][]byte, err error) {
	const alone, common = "openshell-ca.pem", "ca-bundle.pem"
	others := t.beyondSystem(append([][]byte{t.byVariable["SSL_CERT_FILE"], t.byVariable["CURL_CA_BUNDLE"]}, t.configured...))
	files = map[string][]byte{alone: authority, common: slices.Concat(t.system, others, authority)}
	roots := files[common][:len(t.system)+len(others)]
	names := map[string]string{} // by the caller's path
	for _, variable := range slices.Concat(replacing, adding, overriding) {
		var name string
		switch own, isSet := t.byVariable[variable]; {
		case own != nil && bytes.Equal(own, roots):
			name = common
		case own != nil:
			name = names[env[variable]]
			if name == "" {
				name = fmt.Sprintf("own-%d.pem", len(names)+1)
				names[env[variable]], files[name] = name, slices.Concat(own, authority)
			}
		case !isSet && slices.Contains(adding, variable):
			name = alone
		// On a host with no roots, this would take from a client the ones that it brings along.
		case !isSet && slices.Contains(replacing, variable) && (inspects || len(t.system) > 0):
			name = common
		default:
			continue
		}
		env[variable] = filepath.Join(folder, name)
	}
	if inspects {
		err = t.addJavaStore(env, files, folder, slices.Concat(roots, t.java, authority))
	}
	return files, err
}

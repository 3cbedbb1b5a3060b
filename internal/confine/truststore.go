package confine

import (
	"encoding/base64"
	"encoding/pem"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// The places of the system's trust store on Debian, Alpine, Fedora, SUSE and Arch. Their other paths are links to these.
var (
	systemBundles = []string{
		"/etc/ssl/certs/ca-certificates.crt", "/etc/ssl/cert.pem", "/etc/ssl/ca-bundle.pem", "/etc/pki/tls/certs/ca-bundle.crt",
		"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", "/etc/pki/ca-trust/extracted/openssl/ca-bundle.trust.crt",
	}
	javaStores = []string{
		"/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts", "/var/lib/ca-certificates/java-cacerts",
	}
	// OpenSSL finds a certificate in the first three by the hash of its subject. p11-kit reads all that is in the others.
	certificateFolders = []string{
		"/etc/ssl/certs", "/etc/pki/tls/certs", "/var/lib/ca-certificates/pem",
		"/etc/pki/ca-trust/source/anchors", "/etc/pki/trust/anchors", "/etc/ca-certificates/trust-source/anchors",
	}
	// On Debian, Chromium reads none of the above. From version 132 on, it takes authorities from its policies.
	browserFolders = []string{"/etc/chromium", "/etc/opt/chrome"}
)

// These folders hold what is laid over the system's.
const certificateLayer, browserLayer = "certs", "browser"

// Authority is the sandbox's certificate authority, which the run's view of the system's trust store gets.
type Authority struct {
	// Certificate is in DER. Without one, the store stays as it is.
	Certificate []byte
	// HashedName is the certificate's file name in a folder of OpenSSL's.
	HashedName string
}

// trustStoreFiles returns the run's own files and folders for the system's trust store.
// It reads the system's bundles, and adds the authority to each. It decodes none of their certificates.
func (r *Mounts) trustStoreFiles() (files map[string][]byte, folders []string) {
	const maxStoreBytes = 4 << 20
	authority := r.spec.Authority
	if len(authority.Certificate) == 0 {
		return nil, nil
	}
	text := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: authority.Certificate})
	files = map[string][]byte{
		certificateLayer + "/" + authority.HashedName: text,
		browserLayer + "/policies/managed/openshell.json": fmt.Appendf(nil, `{"CACertificates": [%q]}`,
			base64.StdEncoding.EncodeToString(authority.Certificate)),
	}
	for _, path := range slices.Concat(systemBundles, javaStores) {
		if unix.Access(path, unix.F_OK) != nil { // most belong to other systems
			continue
		}
		target, err := filepath.EvalSymlinks(path)
		if err != nil || r.own.stores[target] != "" {
			continue
		}
		content := r.readAsUser(target, maxStoreBytes)
		switch {
		case len(content) == 0 || len(content) == maxStoreBytes:
			continue
		case slices.Contains(javaStores, path):
			content = withJavaEntry(content, authority.Certificate)
		default:
			content = append(append(content, '\n'), text...)
		}
		if content != nil {
			name := fmt.Sprint("store-", len(r.own.stores))
			r.own.stores[target], files[name] = name, content
		}
	}
	return files, []string{certificateLayer, browserLayer, browserLayer + "/policies", browserLayer + "/policies/managed"}
}

// mayCover is false for a store that the run could update for the host, as a package's installation
// does, unless the authority is needed. A mount would make that update fail.
func (r *Mounts) mayCover(path string) bool {
	return r.spec.NeedsAuthority || r.spec.User.Uid != 0 || !r.isSharedForWriting(path)
}

// mayLayOver is false for a folder with a link in its path, and for one with mounts below it, which an overlay would leave out.
func (r *Mounts) mayLayOver(folder string) bool {
	opened, err := openWithoutLinks(folder)
	if err != nil {
		return false
	}
	opened.Close()
	isOwn := func(m Mount) bool { return isWithin(m.Path, folder) }
	isCallers := func(m *mountinfo.Info) bool { return m.Mountpoint != folder && isWithin(m.Mountpoint, folder) }
	return r.mayCover(folder) && !slices.ContainsFunc(r.spec.Files.Mounts, isOwn) &&
		!slices.ContainsFunc(r.table, isCallers)
}

// mountTrustStore lays the run's files over the system's trust store. A mount that fails is left out:
// that opens nothing, the variables still serve most clients, and one that refuses the authority is named.
func (r *Mounts) mountTrustStore() error {
	if len(r.spec.Authority.Certificate) == 0 {
		return nil
	}
	own := int(r.own.mount.Fd())
	if err := unix.Fchdir(own); err != nil { // a layer is given by a path, in which a comma or colon has a meaning
		return err
	}
	r.layOver(certificateLayer, certificateFolders)
	r.layOver(browserLayer, browserFolders)
	for path, name := range r.own.stores {
		if r.mayCover(path) {
			_ = bind(own, name, path, coverLink)
		}
	}
	return unix.Chdir("/")
}

// layOver mounts an overlay on each of some folders, with a layer from the working directory on top.
func (r *Mounts) layOver(layer string, folders []string) {
	for _, folder := range folders {
		if !r.mayLayOver(folder) {
			continue
		}
		if overlay, err := newMount("overlay", inert, "lowerdir="+layer+":"+folder); err == nil {
			_ = attachWithoutLinks(overlay, folder)
			overlay.Close()
		}
	}
}

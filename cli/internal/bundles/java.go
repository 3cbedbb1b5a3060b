package bundles

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"
)

const javaVariable = "JAVA_TOOL_OPTIONS"

var javaProperty = regexp.MustCompile(`-Djavax\.net\.ssl\.(trustStore\w*)=("[^"]*"|'[^']*'|\S*)`)

// readJavaStore returns, in PEM, the store that the caller's options name, or else that of JAVA_HOME.
func (t *Trust) readJavaStore(env map[string]string) (certificates []byte) {
	set := map[string]string{}
	for _, match := range javaProperty.FindAllStringSubmatch(env[javaVariable], -1) {
		set[match[1]] = strings.Trim(match[2], `"'`)
	}
	if set["trustStore"] == "" && env["JAVA_HOME"] == "" {
		return nil
	}
	path := cmp.Or(set["trustStore"], filepath.Join(env["JAVA_HOME"], "lib/security/cacerts"))
	content, err := readFile(path)
	var entries [][]byte
	if err == nil {
		entries, err = decodeJavaStore(content, cmp.Or(set["trustStorePassword"], "changeit"))
	}
	if err != nil && set["trustStore"] != "" {
		t.Warnings = append(t.Warnings, fmt.Sprintf("Java's trust store is left as it is, so it does not serve for inspected endpoints: %s: %v", path, err))
		t.keepsJavaStore = true
	}
	for _, der := range entries {
		certificates = append(certificates, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})...)
	}
	return certificates
}

func decodeJavaStore(content []byte, password string) (entries [][]byte, err error) {
	const jksMagic = "\xfe\xed\xfe\xed"
	if bytes.HasPrefix(content, []byte(jksMagic)) {
		store := keystore.New()
		err = store.Load(bytes.NewReader(content), []byte(password))
		for _, alias := range store.Aliases() {
			if entry, err := store.GetTrustedCertificateEntry(alias); err == nil {
				entries = append(entries, entry.Certificate.Content)
			}
		}
		return entries, err
	}
	certificates, err := pkcs12.DecodeTrustStore(content, password)
	if err != nil { // a JDK's own store has no password
		certificates, err = pkcs12.DecodeTrustStore(content, "")
	}
	for _, certificate := range certificates {
		entries = append(entries, certificate.Raw)
	}
	return entries, err
}

// addJavaStore is only for a run that needs it, because a JVM announces these options on every start.
func (t *Trust) addJavaStore(env map[string]string, files map[string][]byte, folder string, bundle []byte) (err error) {
	const name = "truststore.p12"
	if t.keepsJavaStore {
		return nil
	}
	var entries []pkcs12.TrustStoreEntry
	for block, rest := pem.Decode((certificateSet{}).add(bundle)); block != nil; block, rest = pem.Decode(rest) {
		entries = append(entries, pkcs12.TrustStoreEntry{
			Cert: &x509.Certificate{Raw: block.Bytes}, FriendlyName: fmt.Sprint("root", len(entries)),
		})
	}
	files[name], err = pkcs12.Passwordless.EncodeTrustStoreEntries(entries, "")
	options := fmt.Sprintf(`%s -Djavax.net.ssl.trustStore="%s" -Djavax.net.ssl.trustStoreType=PKCS12`,
		javaProperty.ReplaceAllString(env[javaVariable], ""), filepath.Join(folder, name))
	env[javaVariable] = strings.TrimSpace(options)
	return err
}

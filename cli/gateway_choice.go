package cli

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/pki"
)

const (
	gatewayFlag   = "gateway"
	endpointFlag  = "gateway-endpoint"
	tokenVariable = "OPENSHELL_GATEWAY_TOKEN"
	localGateway  = "local"

	// In the user's config folder, as NVIDIA OpenShell has them.
	activeFile     = "active_gateway"
	gatewaysFolder = "gateways"
	metadataFile   = "metadata.json"
	mtlsFolder     = "mtls"
	tokenFile      = "token"
)

type gatewayMetadata struct {
	Name     string `json:"name"`
	Endpoint string `json:"gateway_endpoint"`
	IsRemote bool   `json:"is_remote"`
	AuthMode string `json:"auth_mode,omitempty"`
}

// A gatewayChoice is an endpoint, or else a name from the flag, its variable or the active file, or else the local socket.
type gatewayChoice struct {
	name, endpoint string
	flags          *pflag.FlagSet
	// overruled means that the local socket is used in place of another choice.
	overruled bool
}

func (c *gatewayChoice) addFlags(root *cobra.Command) {
	c.flags = root.PersistentFlags()
	c.flags.StringVarP(&c.name, gatewayFlag, "g", "", "use the gateway that was added as `NAME`, or local")
	bindEnv(c.flags, gatewayFlag, "OPENSHELL_GATEWAY")
	completeFlag(root, gatewayFlag, completeGateways)
	c.flags.StringVar(&c.endpoint, endpointFlag, "",
		"use the gateway at `URL`, with $"+tokenVariable+" or $OPENSHELL_TLS_CERT, _KEY and _CA")
	bindEnv(c.flags, endpointFlag, "OPENSHELL_GATEWAY_ENDPOINT")
}

// readWord returns "" for a file that cannot be read.
func readWord(path string) string {
	content, _ := os.ReadFile(path)
	return trimWord(string(content))
}

func trimWord(text string) string { return strings.TrimSpace(strings.TrimPrefix(text, "\ufeff")) }

func (c *gatewayChoice) String() string {
	if c.name == localGateway {
		return localGateway
	}
	return cmp.Or(c.endpoint, c.name, readWord(configPath(activeFile)), localGateway)
}

func (c *gatewayChoice) isRemote() bool { return c.String() != localGateway }
func (c *gatewayChoice) isGiven() bool  { return c.name != "" || c.endpoint != "" }

func (c *gatewayChoice) takeLocal() { c.overruled, c.name = c.isRemote(), localGateway }

// asFlags returns what a command that the user copies needs, to make the same choice.
func (c *gatewayChoice) asFlags() []string {
	switch {
	case c.flags == nil:
	case c.overruled || c.flags.Changed(gatewayFlag):
		return []string{"--" + gatewayFlag, c.name}
	case c.flags.Changed(endpointFlag):
		return []string{"--" + endpointFlag, c.endpoint}
	}
	return nil
}

func (c *gatewayChoice) lastSandbox() string {
	if !c.isRemote() || c.endpoint != "" {
		return ""
	}
	return readWord(configPath(gatewaysFolder, c.String(), "last_sandbox"))
}

// remote returns nil for the local socket. What the variables give goes before what is stored.
func (c *gatewayChoice) remote() (_ *client.Remote, err error) {
	if !c.isRemote() {
		return nil, nil
	}
	remote, stored := &client.Remote{Endpoints: c.endpoint}, func(...string) string { return "" }
	if c.endpoint == "" {
		metadata, err := readMetadata(c.String())
		if err != nil {
			return nil, err
		} else if metadata.AuthMode == "cloudflare_jwt" {
			return nil, fmt.Errorf("the gateway %q has the auth_mode cloudflare_jwt, which is not supported; use a token or a client certificate", c.String())
		}
		remote.Endpoints, stored = metadata.Endpoint, func(parts ...string) string {
			return ifExists(configPath(gatewaysFolder, c.String(), filepath.Join(parts...)))
		}
	}
	path := cmp.Or(os.Getenv(tokenVariable+"_FILE"), stored(tokenFile))
	remote.Token = trimWord(os.Getenv(tokenVariable))
	if remote.Token == "" && path != "" {
		if remote.TokenFile, err = client.OpenTokenFile(path); err != nil {
			return nil, err
		}
	}
	remote.TLS, err = pki.Files{
		Authority:   cmp.Or(os.Getenv("OPENSHELL_TLS_CA"), stored(mtlsFolder, pki.AuthorityFile)),
		Certificate: cmp.Or(os.Getenv("OPENSHELL_TLS_CERT"), stored(mtlsFolder, pki.CertificateFile)),
		Key:         cmp.Or(os.Getenv("OPENSHELL_TLS_KEY"), stored(mtlsFolder, pki.KeyFile)),
	}.Config()
	return remote, err
}

func ifExists(path string) string {
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		return ""
	}
	return path
}

func readToken(path string) (string, error) {
	file, err := client.OpenTokenFile(path)
	if err != nil {
		return "", err
	}
	return file.Token(), nil
}

func readMetadata(name string) (metadata gatewayMetadata, err error) {
	path := configPath(gatewaysFolder, name, metadataFile)
	content, err := os.ReadFile(path)
	if !pki.IsName(name) || errors.Is(err, fs.ErrNotExist) {
		return metadata, fmt.Errorf("no gateway has been added as %q; see: openshell gateway list", name)
	} else if err == nil {
		err = json.Unmarshal([]byte(trimWord(string(content))), &metadata)
	}
	if err != nil {
		return metadata, fmt.Errorf("read %s: %w", path, err)
	}
	return metadata, nil
}

// credentialsFolder is "" if the user has none.
func credentialsFolder() string { return ifExists(configPath(gatewaysFolder)) }

package cli

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/client"
	"github.com/openshell/openshell/internal/pki"
)

func gatewayNames() []string {
	names := []string{localGateway}
	entries, _ := os.ReadDir(configPath(gatewaysFolder))
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names
}

func completeGateways(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
	names := listOf(gatewayNames(), func(name string) cobra.Completion { return completion(name, "") })
	return names, cobra.ShellCompDirectiveNoFileComp
}

func storeFiles(files map[string]string) error {
	if configPath() == "" || sudoUser() != "" {
		return errors.New("this is kept in your own config folder; set HOME, and leave out sudo")
	}
	for name, content := range files {
		if err := os.MkdirAll(filepath.Dir(configPath(name)), 0o700); err != nil {
			return err
		}
		if err := replaceFile(configPath(name), content); err != nil {
			return err
		}
	}
	return nil
}

// replaceFile leaves a file whole if the disk is full, or if another command reads it meanwhile.
func replaceFile(path, content string) error {
	path = realPath(path)
	staged, err := os.CreateTemp(filepath.Dir(path), ".new-")
	if err != nil {
		return err
	}
	defer os.Remove(staged.Name())
	_, err = staged.WriteString(content)
	if err := errors.Join(err, staged.Close()); err != nil {
		return err
	}
	return os.Rename(staged.Name(), path)
}

func (a *app) gatewayAddCommand() *cobra.Command {
	var certs, authority, token string
	cmd := &cobra.Command{
		Use:   "add NAME URL",
		Short: "Remember a remote gateway with its credentials, and select it",
		Example: `  openshell gateway add team https://gateway.example.com:17670 --certs ./alice
  openshell gateway add team https://gateway.example.com:17670 --ca ca.crt --token-file token`,
		Args: cobra.ExactArgs(2),
		RunE: func(_ *cobra.Command, args []string) error {
			name, folder := args[0], filepath.Join(gatewaysFolder, args[0])
			if _, _, err := (client.Remote{Endpoints: args[1]}).Addresses(); err != nil {
				return err
			} else if !pki.IsName(name) || name == localGateway {
				return fmt.Errorf("%q cannot name a gateway; use letters, digits and dashes, and not %q", name,
					localGateway)
			} else if ifExists(configPath(folder)) != "" {
				return fmt.Errorf("there is a gateway named %q; to replace it, first run: openshell gateway remove %s",
					name, name)
			}
			given := pki.Files{Authority: authority}
			if certs != "" {
				given = pki.Files{
					Authority:   filepath.Join(certs, pki.AuthorityFile),
					Certificate: filepath.Join(certs, pki.CertificateFile), Key: filepath.Join(certs, pki.KeyFile),
				}
			}
			if _, err := given.Config(); err != nil {
				return err
			}
			metadata, err := encodeJSON(gatewayMetadata{Name: name, Endpoint: args[1], IsRemote: true}, "  ")
			files := map[string]string{activeFile: name + "\n", filepath.Join(folder, metadataFile): metadata}
			if token != "" && err == nil {
				files[filepath.Join(folder, tokenFile)], err = readToken(token)
			}
			for stored, path := range map[string]string{
				pki.AuthorityFile: given.Authority, pki.CertificateFile: given.Certificate, pki.KeyFile: given.Key,
			} {
				if path != "" {
					files[filepath.Join(folder, mtlsFolder, stored)] = readWord(path) + "\n"
				}
			}
			if err == nil {
				err = storeFiles(files)
			}
			if err == nil {
				a.notice("added and selected the gateway %q; try it with: openshell status", name)
			}
			return err
		},
	}
	cmd.Flags().StringVar(&certs, "certs", "", "the `DIR` with your ca.crt, tls.crt and tls.key")
	cmd.Flags().StringVar(&authority, "ca", "",
		"the `FILE` of the authority that vouches for the gateway (default: the system's)")
	cmd.Flags().StringVar(&token, "token-file", "", "the `FILE` with your token, such as /dev/stdin")
	cmd.MarkFlagsMutuallyExclusive("certs", "ca")
	for _, flag := range []string{"certs", "ca", "token-file"} {
		completeFlag(cmd, flag, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	}
	return cmd
}

func (a *app) gatewaySelectCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "select NAME",
		Short:             "Choose the gateway that commands use",
		Example:           "  openshell gateway select team\n  openshell gateway select local",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeGateways,
		RunE: func(_ *cobra.Command, args []string) error {
			if _, err := readMetadata(args[0]); err != nil && args[0] != localGateway {
				return err
			}
			return storeFiles(map[string]string{activeFile: args[0] + "\n"})
		},
	}
}

func (a *app) gatewayRemoveCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "remove NAME",
		Aliases:           []string{"rm"},
		Short:             "Forget a remote gateway and its credentials",
		Example:           "  openshell gateway remove team",
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: completeGateways,
		RunE: func(_ *cobra.Command, args []string) (err error) {
			if !pki.IsName(args[0]) || ifExists(configPath(gatewaysFolder, args[0])) == "" {
				return fmt.Errorf("no gateway has been added as %q; see: openshell gateway list", args[0])
			}
			if readWord(configPath(activeFile)) == args[0] {
				if err := os.Remove(configPath(activeFile)); err != nil {
					return err
				}
			}
			return os.RemoveAll(configPath(gatewaysFolder, args[0]))
		},
	}
}

func (a *app) gatewayListCommand() *cobra.Command {
	type gatewayJSON struct {
		Name     string `json:"name"`
		Endpoint string `json:"endpoint"`
		Selected bool   `json:"selected"`
	}
	return &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the gateways that have been added",
		Example: "  openshell gateway list",
		Args:    cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			gateways := listOf(gatewayNames(), func(name string) gatewayJSON {
				metadata, _ := readMetadata(name) // to use it says what is wrong
				return gatewayJSON{name, metadata.Endpoint, name == a.choice.String()}
			})
			if a.wantsJSON() {
				return a.printJSON(map[string][]gatewayJSON{"gateways": gateways})
			}
			t := newTable("NAME", "SELECTED", "ENDPOINT")
			for _, g := range gateways {
				t.add(g.Name, map[bool]string{true: "yes"}[g.Selected], g.Endpoint)
			}
			a.write(t.String())
			return nil
		},
	}
}

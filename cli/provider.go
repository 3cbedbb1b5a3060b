package cli

import (
	"cmp"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/keys"
	"github.com/openshell/openshell/internal/credential"
	"github.com/openshell/openshell/internal/text"
)

func (a *app) providerCommand() *cobra.Command {
	cmd := parent(&cobra.Command{
		Use:   "provider",
		Short: "Say where a secret comes from, and where it may go",
		Long: `A provider is a note in your settings: which variable, file or command has a secret, and
which hosts it is for. No value is stored. "run --provider NAME" gives the command a
placeholder, and the proxy puts the secret into the requests that the policy allows.`,
		Example: `  openshell provider create --name gh --type github --credential GH_TOKEN --from-command 'gh auth token'
  openshell run --provider gh -- gh pr list`,
	})
	cmd.AddCommand(a.providerCreateCommand(), a.providerListCommand(), a.providerGetCommand(), a.providerDeleteCommand(), a.providerProfilesCommand())
	return cmd
}

func loadProviders() ([]keys.Provider, error) { return keys.Load(configPath(keys.ProvidersFile)) }

func storeProviders(providers []keys.Provider) error {
	encoded, err := keys.Encode(providers)
	if err != nil {
		return err
	}
	return storeFiles(map[string]string{keys.ProvidersFile: string(encoded)})
}

func findProvider(providers []keys.Provider, name string) (keys.Provider, error) {
	if at := slices.IndexFunc(providers, func(p keys.Provider) bool { return p.Name == name }); at >= 0 {
		return providers[at], nil
	}
	return keys.Provider{}, fmt.Errorf("there is no provider %q; see: openshell provider list", name)
}

func completeProviders(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
	providers, _ := loadProviders()
	return listOf(providers, func(p keys.Provider) cobra.Completion { return completion(p.Name, p.Type) }), cobra.ShellCompDirectiveNoFileComp
}

func (a *app) providerCreateCommand() *cobra.Command {
	var p keys.Provider
	cmd := &cobra.Command{
		Use:   "create --name NAME [--type TYPE] --credential VAR [flags]",
		Short: "Add a provider to your settings",
		Example: `  openshell provider create --name shop --credential SHOP_TOKEN --host api.example.com --header X-Shop-Key
  openshell provider create --name bot --credential BOT_TOKEN --from-file ~/.bot --host api.telegram.org --rewrite path`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return a.createProvider(p) },
	}
	flags := cmd.Flags()
	flags.StringVar(&p.Name, "name", "", "its `NAME`")
	flags.StringVar(&p.Type, "type", "", "take the hosts and headers of the built-in provider `TYPE`")
	flags.StringArrayVar(&p.Variables, "credential", nil, "the variable `VAR` that gets the placeholder, and by default has the value; may repeat")
	flags.StringVar(&p.Command, "from-command", "", "take the value from what the shell `COMMAND` prints")
	flags.StringVar(&p.File, "from-file", "", "take the value from `FILE`")
	flags.StringSliceVar(&p.Hosts, "host", nil, "a `HOST[:PORT]` that it may go to; may repeat")
	flags.StringSliceVar(&p.Headers, "header", nil, "a header `NAME` that takes it, beside Authorization; may repeat")
	flags.StringSliceVar(&p.Rewrite, "rewrite", nil, "also put it into a `PLACE`: path, query, body or websocket")
	must(cmd.MarkFlagRequired("name"))
	completeFlag(cmd, "from-file", cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault))
	completeFlag(cmd, "type", func(*cobra.Command, []string, string) ([]cobra.Completion, cobra.ShellCompDirective) {
		return listOf(credential.Profiles(), func(p credential.Profile) cobra.Completion { return completion(p.Name, p.Title) }), cobra.ShellCompDirectiveNoFileComp
	})
	return cmd
}

func (a *app) createProvider(p keys.Provider) error {
	if p.File != "" {
		p.File = absolutePath(p.File)
	}
	if p.Type == "" && len(p.Hosts) == 0 && len(p.Variables) > 0 {
		profile, _ := credential.ProfileOf(p.Variables[0])
		p.Type = profile.Name
	}
	if err := p.Check(); err != nil {
		return err
	}
	providers, err := loadProviders()
	if err != nil {
		return err
	}
	if _, err := findProvider(providers, p.Name); err == nil {
		return fmt.Errorf("there is a provider named %q; to replace it, first run: openshell provider delete %[1]s", p.Name)
	}
	if err := storeProviders(append(providers, p)); err != nil {
		return err
	}
	if a.wantsJSON() {
		return a.printJSON(inEffect(p))
	}
	a.result("created provider %q; use it with: openshell run --provider %[1]s -- COMMAND", p.Name)
	return nil
}

// inEffect returns a provider with the hosts and headers that its type gives it here.
func inEffect(p keys.Provider) keys.Provider {
	env := map[string]string{}
	for _, entry := range os.Environ() {
		name, value, _ := strings.Cut(entry, "=")
		env[name] = value
	}
	p.Hosts, p.Headers = listOf(p.HostsIn(env), credential.Host.String), p.AllHeaders()
	p.Rewrite = append([]string{}, p.Rewrite...)
	return p
}

func sourceOf(p keys.Provider) string {
	if p.Command != "" {
		return "the command " + p.Command
	}
	return cmp.Or(p.File, "your environment")
}

func (a *app) providerListCommand() *cobra.Command {
	return &cobra.Command{
		Use: "list", Short: "List your providers", Example: "  openshell provider list", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			providers, err := loadProviders()
			if err != nil {
				return err
			}
			if a.wantsJSON() {
				return a.printJSON(map[string][]keys.Provider{"providers": listOf(providers, inEffect)})
			}
			if len(providers) == 0 {
				a.notice("you have no providers; those that need none are in: openshell provider list-profiles")
				return nil
			}
			t := newTable("NAME", "TYPE", "CREDENTIALS", "FROM", "HOSTS")
			for _, p := range listOf(providers, inEffect) {
				t.add(p.Name, cmp.Or(p.Type, "-"), strings.Join(p.Variables, ", "), sourceOf(p), text.Abridged(p.Hosts))
			}
			a.write(t.String())
			return nil
		},
	}
}

func (a *app) providerGetCommand() *cobra.Command {
	return &cobra.Command{
		Use: "get NAME", Short: "Show a provider", Example: "  openshell provider get shop", Args: cobra.ExactArgs(1),
		ValidArgsFunction: completeProviders,
		RunE: func(_ *cobra.Command, args []string) error {
			providers, err := loadProviders()
			if err != nil {
				return err
			}
			p, err := findProvider(providers, args[0])
			if err != nil {
				return err
			}
			if p = inEffect(p); a.wantsJSON() {
				return a.printJSON(p)
			}
			t := &table{}
			t.field("Name", p.Name)
			t.field("Type", p.Type)
			t.field("Credentials", strings.Join(p.Variables, ", "))
			t.field("From", sourceOf(p))
			t.field("Hosts", strings.Join(p.Hosts, ", "))
			t.field("Headers", strings.Join(p.Headers, ", "))
			t.field("Also in", strings.Join(p.Rewrite, ", "))
			a.write(t.String())
			return nil
		},
	}
}

func (a *app) providerDeleteCommand() *cobra.Command {
	return &cobra.Command{
		Use: "delete NAME...", Short: "Take providers out of your settings", Example: "  openshell provider delete shop", Args: cobra.MinimumNArgs(1),
		ValidArgsFunction: completeProviders,
		RunE: func(_ *cobra.Command, names []string) error {
			providers, err := loadProviders()
			for _, name := range names {
				if err == nil {
					_, err = findProvider(providers, name)
				}
			}
			if err != nil {
				return err
			}
			if err := storeProviders(slices.DeleteFunc(providers, func(p keys.Provider) bool { return slices.Contains(names, p.Name) })); err != nil {
				return err
			}
			if a.wantsJSON() {
				return a.printJSON(map[string][]string{"deleted": names})
			}
			a.result("deleted %s; commands that are running keep their secrets", strings.Join(names, ", "))
			return nil
		},
	}
}

func (a *app) providerProfilesCommand() *cobra.Command {
	return &cobra.Command{
		Use: "list-profiles", Short: "List the built-in providers, whose variables need no setting up", Example: "  openshell provider list-profiles",
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			if a.wantsJSON() {
				return a.printJSON(map[string][]credential.Profile{"profiles": credential.Profiles()})
			}
			t := newTable("TYPE", "VARIABLES")
			for _, p := range credential.Profiles() {
				t.add(p.Name, strings.Join(p.Variables, ", "))
				t.remark("goes to " + strings.Join(append(slices.Clip(p.Hosts), "the server in "+strings.Join(p.BaseURLs, " or ")), ", "))
			}
			a.write(t.String())
			return nil
		},
	}
}

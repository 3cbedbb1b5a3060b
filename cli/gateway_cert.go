package cli

import (
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/pki"
	"github.com/openshell/openshell/policy"
)

func (a *app) certCommand() *cobra.Command {
	var who identityFlags
	client := a.issuing(&cobra.Command{
		Use:   "client NAME --role ROLE --authority DIR --out DIR",
		Short: "Make a caller's certificate",
		Long:  "Make a caller's certificate. It cannot be revoked, so keep it short-lived, or use a token.",
		Example: `  openshell gateway cert client alice --role reviewer --authority ca --out alice
  openshell gateway cert client runner-1 --role agent --sandbox 'ci-*' --authority ca --out runner-1`,
		Args: cobra.ExactArgs(1),
	}, false, func(signer pki.Authority, out string, life time.Duration, args []string) error {
		return signer.IssueClient(out, pki.Identity{
			Name: args[0], Role: pki.Role(who.role), Sandboxes: who.sandboxes,
		}, life)
	})
	who.add(client)
	server := a.issuing(&cobra.Command{
		Use:     "server HOST... --authority DIR --out DIR",
		Short:   "Make a gateway's certificate, and the authority if there is none yet",
		Example: "  openshell gateway cert server gateway.example.com 10.0.0.5 --authority ca --out gateway",
		Args: cobra.MatchAll(cobra.MinimumNArgs(1), func(_ *cobra.Command, hosts []string) error {
			for _, host := range hosts {
				if _, err := policy.NormalizeHost(host); err != nil {
					return fmt.Errorf("%q is not a host's name or address, without a port", host)
				}
			}
			return nil
		}),
	}, true, func(signer pki.Authority, out string, life time.Duration, hosts []string) error {
		return signer.IssueServer(out, hosts, life)
	})
	return parent(&cobra.Command{
		Use: "cert", Short: "Make the certificates of a fleet; this needs no daemon", Example: server.Example,
	}, server, client)
}

func (a *app) issuing(
	cmd *cobra.Command, mayCreate bool, issue func(signer pki.Authority, out string, life time.Duration, args []string) error,
) *cobra.Command {
	var authority, out string
	life := span(365 * 24 * time.Hour)
	cmd.Flags().StringVar(&authority, "authority", "", "the `DIR` with ca.crt and ca.key")
	cmd.Flags().StringVar(&out, "out", "", "write ca.crt, tls.crt and tls.key to `DIR`")
	cmd.Flags().Var(&life, "for", "let it expire after `DURATION`, such as 90d")
	for _, flag := range []string{"authority", "out"} {
		must(cmd.MarkFlagRequired(flag))
		completeFlag(cmd, flag, cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs))
	}
	cmd.RunE = func(_ *cobra.Command, args []string) error {
		signer, created, err := pki.OpenAuthority(authority, mayCreate)
		if created {
			a.notice("made a new authority in %s; whoever has its ca.key is an admin, so keep that off the fleet",
				authority)
		}
		if err == nil {
			err = issue(signer, out, time.Duration(life), args)
		}
		if err != nil {
			return err
		} else if a.wantsJSON() {
			return a.printJSON(map[string]string{"folder": out})
		}
		a.result("wrote ca.crt, tls.crt and tls.key to %s", out)
		return nil
	}
	return cmd
}

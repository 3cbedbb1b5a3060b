package cli

import (
	"cmp"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/pki"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

func (a *app) tokenCommand() *cobra.Command {
	return parent(&cobra.Command{
		Use: "token", Short: "Manage the tokens of remote callers", Example: "  openshell gateway token list",
	},
		a.tokenCreateCommand(), a.tokenListCommand(), a.tokenRevokeCommand())
}

// identityFlags say who a token or a certificate stands for.
type identityFlags struct {
	role      string
	sandboxes []string
}

func (f *identityFlags) add(cmd *cobra.Command) {
	roles := []string{string(pki.Viewer), string(pki.Reviewer), string(pki.Agent), string(pki.Admin)}
	choiceFlag(cmd.Flags(), &f.role, "role", "", "", "its `ROLE`", roles...)
	must(cmd.MarkFlagRequired("role"))
	completeFlag(cmd, "role", completeWords(roles...))
	cmd.Flags().StringSliceVar(&f.sandboxes, "sandbox", nil,
		"for an agent: a `NAME` that it may use, in which * stands for any text; may repeat")
}

type tokenJSON struct {
	Name        string   `json:"name"`
	Role        string   `json:"role"`
	Sandboxes   []string `json:"sandboxes"`
	CreatedBy   string   `json:"created_by"`
	CreatedAtMs int64    `json:"created_at_ms"`
	ExpiresAtMs int64    `json:"expires_at_ms"`
	RevokedAtMs int64    `json:"revoked_at_ms"`
	Secret      string   `json:"token,omitempty"`
}

func toTokenJSON(k *controlv1.Token) tokenJSON {
	return tokenJSON{
		k.GetName(), k.GetRole(), orEmpty(k.GetSandboxes()), k.GetCreatedBy(), k.GetCreatedAtMs(), k.GetExpiresAtMs(),
		k.GetRevokedAtMs(), "",
	}
}

func (a *app) tokenCreateCommand() *cobra.Command {
	var who identityFlags
	var life span
	cmd := &cobra.Command{
		Use:   "create NAME --role ROLE",
		Short: "Make a token, and print it this once",
		Example: `  openshell gateway token create alice --role reviewer --for 90d
  openshell gateway token create runners --role agent --sandbox 'ci-*' > token`,
		Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			gateway, err := a.gateway()
			if err != nil {
				return err
			}
			made, err := gateway.CreateToken(cmd.Context(), &controlv1.CreateTokenRequest{
				TokenName: args[0], Role: who.role, Sandboxes: who.sandboxes, DurationMs: life.milliseconds(),
			})
			if err != nil {
				return err
			}
			token := toTokenJSON(made.GetToken())
			token.Secret = made.GetSecret()
			if a.wantsJSON() {
				return a.printJSON(token)
			}
			a.result("%s", token.Secret)
			a.notice("keep the token now: only its hash is stored")
			return nil
		},
	}
	who.add(cmd)
	cmd.Flags().Var(&life, "for", "let it expire after `DURATION`, such as 8h or 90d")
	return cmd
}

func (a *app) tokenListCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List the tokens, also the revoked ones",
		Example: "  openshell gateway token list",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			gateway, err := a.gateway()
			if err != nil {
				return err
			}
			listed, err := gateway.ListTokens(cmd.Context(), &controlv1.ListTokensRequest{})
			tokens := listOf(listed.GetTokens(), toTokenJSON)
			if err != nil {
				return err
			} else if a.wantsJSON() {
				return a.printJSON(map[string][]tokenJSON{"tokens": tokens})
			}
			t := newTable("NAME", "STATUS", "ROLE", "SANDBOXES", "CREATED BY", "EXPIRES")
			for _, k := range tokens {
				state := "valid"
				if k.RevokedAtMs > 0 {
					state = "revoked"
				} else if k.ExpiresAtMs > 0 && k.ExpiresAtMs < time.Now().UnixMilli() {
					state = "expired"
				}
				t.add(k.Name, state, k.Role, cmp.Or(strings.Join(k.Sandboxes, ","), "all"), k.CreatedBy,
					cmp.Or(present.Timestamp(k.ExpiresAtMs), "never"))
			}
			a.write(t.String())
			return nil
		},
	}
}

func (a *app) tokenRevokeCommand() *cobra.Command {
	return &cobra.Command{
		Use:     "revoke NAME",
		Short:   "End a token, and its streams, on every gateway",
		Example: "  openshell gateway token revoke alice",
		Args:    cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			gateway, err := a.gateway()
			if err == nil {
				_, err = gateway.RevokeToken(cmd.Context(), &controlv1.RevokeTokenRequest{TokenName: args[0]})
			}
			if err != nil {
				return err
			} else if a.wantsJSON() {
				return a.printJSON(map[string]string{"revoked": args[0]})
			}
			a.result("revoked the token %q", args[0])
			return nil
		},
	}
}

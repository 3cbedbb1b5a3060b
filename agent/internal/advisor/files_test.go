package advisor

import (
	"strings"
	"testing"

	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/prompt"
)

func TestFileProposalsAndTheirFindings(t *testing.T) {
	for _, row := range []struct {
		use        access.Use
		path, want string
	}{
		{access.Read, "/home/u/.aws/credentials", "warning secret"},
		{access.Read, "/etc/hosts", ""},
		{access.Write, "/etc/cron.d/job", "warning host_runs"},
		{access.Write, "/var", "warning host_runs"},
		{access.Write, "/home/other", "warning host_runs"},
		{access.Write, "/home/other/.config", "warning host_runs"},
		{access.Write, "/srv/home/.bashrc", "warning host_runs"},
		{access.Write, "/srv/repo/.git/hooks/pre-push", "warning host_runs"},
		{access.Write, "/etcetera/a", ""},
		{access.Write, "/srv/data/.gitignore", ""},
		{access.Reach, "/run/docker.sock", "warning control_socket"},
		{access.Reach, "/run/user/1000/bus", "warning control_socket"},
		{access.Reach, "/run/systemd/private", "warning control_socket"},
		{access.Reach, "/tmp/tmux-1000/default", "warning control_socket"},
		{access.Reach, "/run/postgresql/.s.PGSQL.5432", "notice host_socket"},
	} {
		file := access.File{Path: row.path, Use: row.use}
		denials := &access.Aggregate{Denial: access.Denial{
			Subject: access.Subject{Program: "/usr/bin/python3"}, Access: access.Access{File: file, Stage: access.Files},
			Count: 3, Outcome: access.Denied,
		}}
		if strings.Contains(row.path, ".aws") {
			denials.Outcome = access.Hidden
		}
		proposal := Mapper{}.Advise(t.Context(), nil, denials)[0]
		var got []string
		for _, finding := range proposal.GetFindings() {
			got = append(got, finding.GetSeverity(), finding.GetCode())
		}
		if strings.Join(got, " ") != row.want {
			t.Errorf("%v: got %q, want %q", file, got, row.want)
		}
		if KeyOf(proposal) != denials.Key() || proposal.GetBinary() != "/usr/bin/python3" || proposal.GetTotalHits() != 3 {
			t.Errorf("%v: got %v", file, proposal)
		}
		if MayWiden(proposal) || prompt.IsAsked(proposal) {
			t.Errorf("%v could be part of an offer, or be sent to a model", file)
		}
	}
}

func TestAHostileProgramCostsAFileNoProposal(t *testing.T) {
	proposal := proposeFile(&access.Aggregate{Denial: access.Denial{
		Subject: access.Subject{Program: "/opt/\xff\x1b"}, Access: access.Access{File: access.File{Path: "/srv/a", Use: access.Write}},
	}})
	if proposal.GetBinary() != "" || !strings.HasPrefix(proposal.GetRationale(), `\xff\x1b tried to write /srv/a.`) {
		t.Errorf("got %v", proposal)
	}
}

package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/openshell/openshell/internal/cgroup"
	"github.com/openshell/openshell/internal/systemd"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

const systemdDriver, cgroupfsDriver = "systemd", "cgroupfs"

type parentJSON struct {
	// Parent is what --cgroup-parent takes.
	Parent string `json:"parent"`
	Driver string `json:"driver"`
	attachmentJSON
}

func (a *app) sandboxCgroupCommand() *cobra.Command {
	var driver string
	r := &attacher{runner: runner{app: a}}
	cmd := &cobra.Command{
		Use:   "cgroup NAME",
		Short: "Print a parent cgroup that puts containers under a sandbox's policy",
		Long: `Make a cgroup that is attached to a sandbox, and print it in the form that --cgroup-parent
or Slice= takes. All that is started in it is confined from its first packet. It lasts until
it is detached. To make it needs root; once it is there, any user of the daemon can print it.`,
		Example: `  parent=$(sudo openshell sandbox cgroup web) && docker run --cgroup-parent "$parent" nginx
  sudo openshell sandbox cgroup web --learn --write-authority /etc/web-authority.pem`,
		Args:              cobra.ExactArgs(1),
		ValidArgsFunction: a.completeFirstSandbox,
		RunE: func(cmd *cobra.Command, args []string) error {
			r.name = args[0]
			parent, err := r.makeParent(cmd, driver)
			if err != nil {
				return err
			} else if a.wantsJSON() {
				return a.printJSON(parent)
			}
			if parent.Learning {
				a.notice("warning: it is learning, and NOT CONFINED")
			}
			a.result("%s", parent.Parent)
			return nil
		},
	}
	cmd.Flags().StringVar(&driver, "driver", "", "the runtime's cgroup `DRIVER`, systemd or cgroupfs (default: Docker's, or else systemd where that runs)")
	completeFlag(cmd, "driver", cobra.FixedCompletions([]string{systemdDriver, cgroupfsDriver}, cobra.ShellCompDirectiveNoFileComp))
	r.addFlags(cmd)
	return cmd
}

func (r *attacher) makeParent(cmd *cobra.Command, driver string) (parentJSON, error) {
	if driver == "" {
		driver = defaultDriver(cmd.Context())
	}
	name, err := parentFor(r.name, driver)
	if err != nil {
		return parentJSON{}, err
	}
	root, err := cgroup.Root()
	if err != nil {
		return parentJSON{}, err
	}
	parent, target := parentJSON{Parent: name, Driver: driver}, string(root.Child(name))
	if present, ok := r.findUnchanged(cmd.Context(), target); ok {
		parent.attachmentJSON = present
		return parent, nil
	}
	attached, err := r.attach(cmd, &agentv1.AttachCgroupRequest{Cgroup: target, IsParent: true})
	if err != nil {
		return parentJSON{}, err
	}
	parent.attachmentJSON = toAttachmentJSON(attached.GetAttachment())
	return parent, r.writeAuthority(attached)
}

// findUnchanged returns a parent that is there already, if the flags ask for nothing more. Only root ends its learning.
func (r *attacher) findUnchanged(ctx context.Context, target string) (attachmentJSON, bool) {
	if r.learns() || len(r.policies) > 0 || r.authorityFile != "" {
		return attachmentJSON{}, false
	}
	for _, present := range r.attachmentsOf(ctx, r.name) {
		if present.Cgroup == target && present.InForce && (!present.Learning || os.Geteuid() != 0) {
			return present, true
		}
	}
	return attachmentJSON{}, false
}

// parentFor returns a top-level cgroup that no other sandbox's name leads to. A dash would put a slice into another.
func parentFor(sandbox, driver string) (string, error) {
	if sandbox == "" || strings.Contains(sandbox, "/") {
		return "", fmt.Errorf("%q is not the name of a sandbox", sandbox)
	}
	name := "openshell_" + strings.NewReplacer("-", "_", "_", ".u", ".", ".d").Replace(sandbox)
	switch driver {
	case systemdDriver:
		return name + ".slice", nil
	case cgroupfsDriver:
		return "/" + name, nil
	}
	return "", errors.New("--driver is systemd or cgroupfs")
}

// defaultDriver asks Docker, which would take a slice for a relative path under cgroupfs, and so start its container elsewhere.
// Each other mismatch is an error in Docker and in podman.
func defaultDriver(ctx context.Context) string {
	const timeout = 10 * time.Second
	if !systemd.IsRunning() {
		return cgroupfsDriver
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	dockers, _ := exec.CommandContext(ctx, "docker", "info", "--format", "{{.CgroupDriver}}").Output() // there may be no Docker
	if strings.TrimSpace(string(dockers)) == cgroupfsDriver {
		return cgroupfsDriver
	}
	return systemdDriver
}

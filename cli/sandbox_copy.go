package cli

import (
	"context"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/cli/internal/changes"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// measureCopy returns nil if this machine has no agent that keeps copies for the caller.
func (a *app) measureCopy(ctx context.Context, sandboxID string, withOtherUsers bool) (*agentv1.MeasureCopyResponse, error) {
	owner, err := findCopyUser("")
	if err != nil {
		return nil, err
	}
	agent, err := a.agent()
	if err != nil {
		return nil, err
	}
	usage, err := agent.MeasureCopy(ctx, &agentv1.MeasureCopyRequest{Copy: owner.copyIn(sandboxID), WithOtherUsers: withOtherUsers})
	if code := status.Code(err); isDialError(err) || code == codes.Unimplemented || code == codes.PermissionDenied {
		return nil, nil
	}
	return usage, err
}

type copyJSON struct {
	Bytes              int64 `json:"bytes"`
	Files              int64 `json:"files"`
	FilesOutsideCaches int64 `json:"files_outside_caches"`
}

func toCopyJSON(usage *agentv1.MeasureCopyResponse) *copyJSON {
	if usage == nil {
		return nil
	}
	return &copyJSON{usage.GetBytes(), usage.GetFiles(), usage.GetUniqueFiles()}
}

// describeCopy returns "" for nil.
func describeCopy(usage *agentv1.MeasureCopyResponse) string {
	size := byteSize(float64(usage.GetBytes())) + " in " + text.Count(usage.GetFiles(), "file")
	switch {
	case usage == nil:
		return ""
	case usage.GetFiles() == 0:
		return "no files"
	case usage.GetUniqueFiles() == 0:
		return size + ", all in caches or tools' state"
	}
	return fmt.Sprintf("%s, %d outside caches", size, usage.GetUniqueFiles())
}

// tellOfCopy says what deleting a sandbox would discard on this machine. It reports whether that is more than caches.
func (a *app) tellOfCopy(ctx context.Context, sandbox target, id string) (losesFiles bool, _ error) {
	usage, err := a.measureCopy(ctx, id, true)
	if err != nil {
		return true, fmt.Errorf("measure the private copy of %q: %w", sandbox.name, err)
	}
	if usage.GetFiles() > 0 {
		a.notice("deleting %q discards its private copy: %s", sandbox.name, describeCopy(usage))
	}
	losesFiles = usage.GetUniqueFiles() > 0 && a.nameLostFiles(ctx, sandbox)
	if others := usage.GetOtherUsers(); len(others) > 0 {
		a.notice("deleting %q discards files outside caches in the private copy of %s", sandbox.name, strings.Join(listOf(others, userName), ", "))
	}
	return losesFiles || len(usage.GetOtherUsers()) > 0, nil
}

// nameLostFiles names the files, outside caches, that the host does not have as they are. It is false only if there are none.
func (a *app) nameLostFiles(ctx context.Context, sandbox target) bool {
	var paths []string
	err := a.withCopy(ctx, sandbox, copyFlags{}, func(c *privateCopy) error {
		set, err := c.Compare(ctx)
		if err == nil {
			paths = pathsWhere(set.Changes, func(change changes.Change) bool {
				return change.Cache == "" && change.Copy.IsInCopy() && change.Copy.Type != changes.Folder && change.Copy.Type != changes.Special
			})
		}
		return err
	})
	if len(paths) > 0 {
		a.notice("not on the host: %s; to keep that: %s", text.Abridged(paths), a.commandLine("files", "take", sandbox.name))
	}
	return err != nil || len(paths) > 0
}

// removeDeletedCopies frees the disk now. If it fails, the agent does so within a minute.
func (a *app) removeDeletedCopies(ctx context.Context) {
	if agent, err := a.agent(); err == nil {
		_, _ = agent.RemoveDeletedCopies(ctx, &agentv1.RemoveDeletedCopiesRequest{})
	}
}

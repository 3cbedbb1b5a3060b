package workload

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
)

// unregisteredPrefix starts the id of a sandbox whose locked runs began while the gateway was away.
const unregisteredPrefix = "unregistered-"

// IsUnregistered reports whether a sandbox's id is the agent's own, which no gateway knows.
func IsUnregistered(id string) bool { return strings.HasPrefix(id, unregisteredPrefix) }

// wantedBy returns the sandbox that a request asks for. Only root may ask for another user.
func wantedBy(callerUID uint32, request *agentv1.StartRunRequest) *agentv1.WantedSandbox {
	wanted := &agentv1.WantedSandbox{}
	proto.Merge(wanted, request.GetWanted())
	if callerUID != 0 {
		wanted.OwnerUid = callerUID
	}
	return wanted
}

// keyOf is the same for all of a user's requests that the gateway would answer with the same sandbox.
func keyOf(wanted *agentv1.WantedSandbox) string {
	directory := wanted.GetDirectory()
	if wanted.GetName() != "" {
		directory = ""
	}
	return fmt.Sprintf("%.16x", sha256.Sum256(fmt.Appendf(nil, "%d %q %q", wanted.GetOwnerUid(), wanted.GetName(), directory)))
}

// noteAnswer remembers which sandbox the gateway has chosen, so that a run without the gateway finds the same private copy.
func (l layout) noteAnswer(wanted *agentv1.WantedSandbox, id string) error {
	if l.lastAnswer(wanted) == id {
		return nil
	}
	return os.WriteFile(filepath.Join(l.answers(), keyOf(wanted)), []byte(id), 0o600)
}

// lastAnswer returns "" if no run has asked for the sandbox since the daemon was brought up.
func (l layout) lastAnswer(wanted *agentv1.WantedSandbox) string {
	id, _ := os.ReadFile(filepath.Join(l.answers(), keyOf(wanted)))
	return string(id)
}

// openUnregistered returns a lease on a sandbox that needs no gateway. It has no policy, so only a locked run may use it.
func (m *Manager) openUnregistered(wanted *agentv1.WantedSandbox, mode *agentv1.RunMode) (lease, error) {
	const maxBytes = 16 << 10
	if mode.GetLockedPolicy() == nil || !filepath.IsAbs(wanted.GetDirectory()) || proto.Size(wanted) > maxBytes {
		return lease{}, status.Error(codes.InvalidArgument, "a run needs its sandbox's id, unless it is locked and names its project")
	}
	id, name := unregisteredPrefix+keyOf(wanted), wanted.GetName()
	if name == "" {
		name = filepath.Base(wanted.GetDirectory())
	}
	// No registered sandbox has such a name, so nothing that goes by it reaches one.
	name = fmt.Sprintf("%.63s (unregistered)", text.Printable(name))
	return m.sandboxes.acquire(id, func() (*sandbox, error) {
		s, err := newSandbox(m.env, id, name, wanted)
		if err == nil {
			s.PolicyChanged()
		}
		return s, err
	})
}

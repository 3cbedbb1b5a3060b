package workload

import (
	"encoding/hex"
	"errors"
	"os"
	"testing"

	"github.com/openshell/openshell/internal/instance"
)

// Every later release must read this file, whose name is the attachment's id, as this one does.
func TestADeclarationOfFormatOneOpensWhole(t *testing.T) {
	const name = "44e7e0f2a2d39cc4"
	const stored = "6f70656e7368656c6c20737461746520310a3d38b4590a1a2f73797374656d2e736c69" +
		"63652f73686f702e73657276696365120469642d311a0473686f7022021001"
	l := layout{instance: instance.Instance{Data: t.TempDir(), Runtime: t.TempDir()}, hierarchy: "/cg"}
	content, err := hex.DecodeString(stored)
	if err := errors.Join(err, os.Mkdir(l.instance.Attachments(), 0o700), os.WriteFile(l.instance.Attachments()+"/"+name, content, 0o600)); err != nil {
		t.Fatal(err)
	}
	found, err := l.attachments()
	if err != nil || len(found) != 1 {
		t.Fatal(found, err)
	}
	for id, a := range found {
		described := a.describe()
		if a.problem != nil || a.id != id || a.isClosed() || a.top != "/cg/system.slice" || a.declared.GetSandboxId() != "id-1" ||
			described.GetCgroup() != "/cg/system.slice/shop.service" || described.GetSandbox() != "shop" || !described.GetLearning() {
			t.Errorf("got %+v", a)
		}
	}
}

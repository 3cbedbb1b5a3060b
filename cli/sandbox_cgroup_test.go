package cli

import (
	"strings"
	"testing"
)

func TestEachSandboxHasAParentOfItsOwn(t *testing.T) {
	owners := map[string]string{}
	for _, name := range []string{"a-b", "a_b", "a.b", "a.ub", "a.db", "ab", "a", "a.slice", "a.service"} {
		for _, driver := range []string{systemdDriver, cgroupfsDriver} {
			parent, err := parentFor(name, driver)
			isSlice := strings.HasSuffix(parent, ".slice")
			if err != nil || owners[parent] != "" || strings.Contains(parent, "-") || isSlice != (driver == systemdDriver) || strings.HasSuffix(parent, ".service") {
				t.Errorf("%s under %s has %q, as has %q: %v", name, driver, parent, owners[parent], err)
			}
			owners[parent] = name
		}
	}
	for name, driver := range map[string]string{"../a": cgroupfsDriver, "": systemdDriver, "a": "none"} {
		if parent, err := parentFor(name, driver); err == nil {
			t.Errorf("%q under %s has %q", name, driver, parent)
		}
	}
}

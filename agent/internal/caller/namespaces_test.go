package caller

import "testing"

func TestOnlyAnEnforcedProfileOfTheCallersOwnIsRefused(t *testing.T) {
	for _, c := range []struct {
		ofCaller, ofAgent string
		refused           bool
	}{
		{"", "", false},
		{"vscode (unconfined)", "unconfined", false},
		{"snap.code.code (complain)", "unconfined", false},
		{"docker-default (enforce)", "docker-default (enforce)", false},
		{"builder (enforce)", "unconfined", true},
		{"builder (kill)", "docker-default (enforce)", true},
	} {
		if err := compareProfiles(c.ofCaller, c.ofAgent); (err != nil) != c.refused {
			t.Errorf("%q beside %q gives %v", c.ofCaller, c.ofAgent, err)
		}
	}
}

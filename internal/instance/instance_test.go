package instance

import "testing"

func TestOnlyAnInstancesCgroupCountsAsOne(t *testing.T) {
	own := Instance{Runtime: t.TempDir()}.Cgroup()
	for path, want := range map[string]bool{
		"/" + own:                                           true,
		"/" + own + "/runs/abc":                             true,
		"/" + own + "/runs/abc (deleted)":                   true,
		"/" + own + "/runs/abc/openshell-ci.service":        true,
		"/../" + own + "/runs/abc":                          true,
		"/system.slice/docker-1.scope/" + own + "/runs/abc": true,
		"/":                                  false,
		"/system.slice/openshell-ci.service": false,
		"/system.slice/openshell-gateway.service": false,
		"/openshell-ci/runs/abc":                  false,
		"/openshell-build-runner":                 false,
		"/" + own + ".scope":                      false,
		"/" + own + "0":                           false,
		"/my-" + own:                              false,
	} {
		if got := OwnsCgroup(path); got != want {
			t.Errorf("%s: got %v", path, got)
		}
	}
}

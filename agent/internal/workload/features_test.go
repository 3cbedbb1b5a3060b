package workload

import (
	"slices"
	"testing"

	"github.com/openshell/openshell/internal/supervisor"
)

func TestOnlyGapsInFilesFailAHardRequirement(t *testing.T) {
	socketsOpen := features{landlock: supervisor.LandlockTruncate}.gaps(true)
	if len(socketsOpen) == 0 || slices.ContainsFunc(socketsOpen, isAboutFiles) {
		t.Errorf("with no guard on sockets, the gaps are %v", socketsOpen)
	}
	if noLandlock := (features{lsm: true}).gaps(true); !slices.ContainsFunc(noLandlock, isAboutFiles) {
		t.Errorf("with no Landlock, the gaps are %v", noLandlock)
	}
}

package supervisor

import (
	"fmt"
	"testing"
)

func TestManyLeftoversMakeOneShortLine(t *testing.T) {
	var found Processes
	for i := range 1000 {
		found.add(fmt.Sprint("\u202e", i/2))
	}
	const want = `1000 processes ("\u202e0", "\u202e1", "\u202e2", "\u202e3", "\u202e4", and others)`
	if found.String() != want {
		t.Errorf("got %s", found)
	}
}

package localauth

import (
	"testing"

	"github.com/openshell/openshell/internal/peer"
)

func TestTheDoor(t *testing.T) {
	checker := Checker{Starter: 54321}
	for _, c := range []struct {
		peer     peer.Peer
		admitted bool
	}{
		{peer.Peer{UID: 0, OnHost: true}, true},
		{peer.Peer{UID: 54321, OnHost: true}, true},
		{peer.Peer{UID: 54322, GID: 54322, OnHost: true}, false},
		{peer.Peer{UID: 54321}, false},
		{peer.Peer{}, false},
	} {
		if err := checker.Admit(c.peer); (err == nil) != c.admitted {
			t.Errorf("%+v: got %v", c.peer, err)
		}
	}
}

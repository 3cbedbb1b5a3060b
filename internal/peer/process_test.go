package peer

import (
	"errors"
	"os"
	"testing"
)

func TestAProcessIsNotMistakenForAnEarlierOneWithItsPID(t *testing.T) {
	dir, startTime, err := openProcess(os.Getpid())
	if err != nil {
		t.Fatal(err)
	}
	dir.Close()
	if _, err := (Process{os.Getpid(), startTime - 1}).Open(); !errors.Is(err, ErrGone) {
		t.Errorf("an earlier process gives %v", err)
	}
	if dir, err = (Process{os.Getpid(), startTime}).Open(); err != nil || !dir.Alive() {
		t.Fatalf("this process gives %v", err)
	}
	dir.Close()
}

func TestANameCannotForgeAStartTime(t *testing.T) {
	const stat = "7 (a) S 1 2 3 4) S 1 7 7 0 -1 4194304 90 0 0 0 0 0 0 0 20 0 1 0 12345 999 1\n"
	if got, err := parseStartTime(stat); got != 12345 {
		t.Errorf("got %d and %v", got, err)
	}
}

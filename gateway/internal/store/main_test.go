package store

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/openshell/openshell/internal/kerneltest"
)

func TestMain(m *testing.M) {
	kerneltest.Isolate()
	goleak.VerifyTestMain(m)
}

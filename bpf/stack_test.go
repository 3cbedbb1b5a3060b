package bpf

import (
	"bytes"
	_ "embed"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// The objects are embedded because this test also runs in guests, away from its folder.
var (
	//go:embed hooks_x86_bpfel.o
	x86Object []byte
	//go:embed hooks_arm64_bpfel.o
	arm64Object []byte
)

// A frame is a function's own use of the stack, and the functions that it calls or passes to a loop.
type frame struct {
	bytes   int64
	callees []string
}

func framesOf(program asm.Instructions) map[string]*frame {
	frames := map[string]*frame{}
	var current *frame
	for i, ins := range program {
		if name := ins.Symbol(); name != "" {
			current = &frame{}
			frames[name] = current
		}
		isLoad, isStore := ins.OpCode.Class().IsLoad(), ins.OpCode.Class().IsStore()
		switch {
		case ins.IsFunctionReference():
			current.callees = append(current.callees, ins.Reference())
		case isLoad && ins.Src == asm.RFP, isStore && ins.Dst == asm.RFP:
			current.bytes = max(current.bytes, -int64(ins.Offset))
		case ins.OpCode.ALUOp() == asm.Add && i > 0 && program[i-1].Src == asm.RFP && program[i-1].Dst == ins.Dst:
			current.bytes = max(current.bytes, -ins.Constant)
		}
	}
	return frames
}

// depthOf counts as Linux 6.1 does, which gives each call a multiple of 32 bytes.
func depthOf(frames map[string]*frame, name string) (depth int64) {
	for _, callee := range frames[name].callees {
		depth = max(depth, depthOf(frames, callee))
	}
	return depth + (max(frames[name].bytes, 1)+31)/32*32
}

// Newer kernels count less, so a program that they load may be refused by an older one.
func TestEachProgramFitsTheStackOfTheOldestKernel(t *testing.T) {
	const limit = 512
	for object, content := range map[string][]byte{"x86": x86Object, "arm64": arm64Object} {
		deepest := int64(0)
		for name, program := range must(ebpf.LoadCollectionSpecFromReader(bytes.NewReader(content))).Programs {
			depth := depthOf(framesOf(program.Instructions), name)
			if depth > limit {
				t.Errorf("%s in %s needs %d bytes", name, object, depth)
			}
			deepest = max(deepest, depth)
		}
		if deepest < limit/2 {
			t.Errorf("the deepest program in %s seems to need only %d bytes", object, deepest)
		}
	}
}

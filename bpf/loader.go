package bpf

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
)

// A loader loads this build's programs, and pins their links.
type loader struct {
	spec        *ebpf.CollectionSpec
	pins        pinFolders
	kernelTypes *btf.Cache
}

func (l loader) options() *ebpf.CollectionOptions {
	return &ebpf.CollectionOptions{Maps: ebpf.MapOptions{PinPath: l.pins.own}, Cache: l.kernelTypes}
}

func ofTypes(types ...ebpf.ProgramType) func(*ebpf.ProgramSpec) bool {
	return func(program *ebpf.ProgramSpec) bool { return slices.Contains(types, program.Type) }
}

// attach links the wanted programs that are not linked yet. Their pins go into a folder of this build's.
func (l loader) attach(cgroup, folder string, isWanted func(*ebpf.ProgramSpec) bool) error {
	pinOf := func(program string) string { return filepath.Join(folder, "link_"+program) }
	missing := l.spec.Copy()
	maps.DeleteFunc(missing.Programs, func(name string, program *ebpf.ProgramSpec) bool {
		return !isWanted(program) || exists(filepath.Join(l.pins.own, pinOf(name)))
	})
	if len(missing.Programs) == 0 {
		return nil
	}
	// A pinned program uses only pinned maps, and the sections of constants.
	maps.DeleteFunc(missing.Maps, func(name string, m *ebpf.MapSpec) bool {
		return m.Pinning == ebpf.PinNone && !strings.HasPrefix(name, ".")
	})
	loaded, err := ebpf.NewCollectionWithOptions(missing, *l.options())
	if err != nil {
		return fmt.Errorf("load eBPF programs: %w", err)
	}
	defer loaded.Close()
	// Backwards, so that a running workload's sockets are tracked before any is redirected.
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(loaded.Programs))) {
		if err := l.link(loaded.Programs[name], missing.Programs[name].AttachType, cgroup, pinOf(name)); err != nil {
			return fmt.Errorf("attach %s: %w", name, err)
		}
	}
	return nil
}

// replace is like attach, and then removes what earlier builds have left in that folder.
func (l loader) replace(cgroup, folder string, isWanted func(*ebpf.ProgramSpec) bool) error {
	if err := os.MkdirAll(filepath.Join(l.pins.own, folder), 0o700); err != nil {
		return err
	}
	if err := l.attach(cgroup, folder, isWanted); err != nil {
		_ = os.Remove(filepath.Join(l.pins.own, folder)) // unless some are on
		return err
	}
	return l.pins.removeEarlier(folder)
}

// link pins a link to a program. Where an earlier build has one on the cgroup, the kernel swaps its program in one step.
func (l loader) link(program *ebpf.Program, hook ebpf.AttachType, cgroup, pin string) error {
	var attached link.Link
	var err error
	switch earlier := l.pins.findEarlier(pin); {
	case program.Type() == ebpf.Tracing: // these two cannot be swapped, so the old and the new overlap
		attached, err = link.AttachTracing(link.TracingOptions{Program: program, AttachType: hook})
	case program.Type() == ebpf.LSM:
		attached, err = link.AttachLSM(link.LSMOptions{Program: program})
	case earlier != "":
		attached, err = replaceProgram(earlier, program)
	default:
		attached, err = linkToCgroup(program, hook, cgroup)
	}
	if err != nil {
		return err
	}
	defer attached.Close()
	return attached.Pin(filepath.Join(l.pins.own, pin)) // this moves an earlier pin
}

func replaceProgram(pin string, program *ebpf.Program) (link.Link, error) {
	attached, err := link.LoadPinnedLink(pin, nil)
	if err != nil {
		return nil, err
	}
	if err := attached.Update(program); err != nil {
		attached.Close()
		return nil, err
	}
	return attached, nil
}

// linkToCgroup avoids link.AttachCgroup, which may fall back to an attachment that cannot be pinned.
func linkToCgroup(program *ebpf.Program, hook ebpf.AttachType, path string) (link.Link, error) {
	cgroup, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer cgroup.Close()
	return link.AttachRawLink(link.RawLinkOptions{Target: int(cgroup.Fd()), Program: program, Attach: hook})
}

package workload

import (
	"os"
	"sync"
	"syscall"

	"google.golang.org/protobuf/proto"

	"github.com/openshell/openshell/agent/internal/identity"
	"github.com/openshell/openshell/agent/internal/state"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/peer"
)

// runFile is what is known of a run's record on the disk.
type runFile struct {
	sync.Mutex
	// version is zero if the record must be written, and else tells its contents apart.
	version   uint64
	permits   []*state.DirectPermit
	isRemoved bool
	// sockets are the granted ones that the kernel lets through.
	sockets []string
	// copied are the grants that an inner sandbox may have copied. It is nil until they change.
	copied []*state.Grant
}

// save writes the run's record, if that has changed.
func (r *run) save() error {
	r.file.Lock()
	defer r.file.Unlock()
	summary, changes := r.reports.Saved()
	links := r.links.Pinned()
	version := 1 + changes + uint64(len(links))
	if r.file.isRemoved || version == r.file.version {
		return nil
	}
	record := proto.CloneOf(r.setup)
	record.Summary, record.DirectPermits, record.Links = summary, r.file.permits, map[string][]byte{}
	if record.GetFiles() != nil {
		record.Files.Sockets = state.Bytes(r.file.sockets)
	}
	if r.file.copied != nil {
		record.Files.Copied = r.file.copied
	}
	for path, target := range links {
		record.Links[path] = []byte(target)
	}
	if err := state.Save(r.env.layout.runFile(r.id), record); err != nil {
		return err
	}
	r.file.version = version
	return nil
}

// handOver saves the run with its direct connections, which go on while no agent runs.
func (r *run) handOver() {
	permits := r.direct.HandOver()
	r.file.Lock()
	r.file.permits, r.file.version = permits, 0
	r.file.Unlock()
	r.env.warn("run not saved", r.save())
}

// saveSockets lets the next agent take a socket away that is revoked while none runs.
func (r *run) saveSockets(paths []string) {
	r.file.Lock()
	r.file.sockets, r.file.version = paths, 0
	r.file.Unlock()
	r.env.warn("run not saved", r.save())
}

// saveCopied lets the next agent end a nested run whose grant is revoked while none runs.
func (r *run) saveCopied(grants []access.File) {
	r.file.Lock()
	r.file.copied, r.file.version = recordsOf(grants), 0
	r.file.Unlock()
	r.env.warn("run not saved", r.save())
}

func (r *run) removeFolder() error {
	r.file.Lock()
	defer r.file.Unlock()
	r.file.isRemoved = true
	return os.RemoveAll(r.env.layout.runFolder(r.id))
}

func viewOf(viewer identity.Viewer) *state.View {
	view := &state.View{
		Uid: viewer.User.Uid, Gid: viewer.User.Gid, Groups: viewer.User.Groups,
		Confined: viewer.Confined, Writable: state.Bytes(viewer.Writable),
	}
	if viewer.RootOf != nil {
		view.RootPid, view.RootStartTime = int32(viewer.RootOf.PID), viewer.RootOf.StartTime
	}
	return view
}

// linksOf returns a record's view of the files, with the links that it has pinned.
func linksOf(record *state.Run) *identity.Links {
	view := record.GetView()
	links := &identity.Links{Viewer: identity.Viewer{
		User:     syscall.Credential{Uid: view.GetUid(), Gid: view.GetGid(), Groups: view.GetGroups()},
		Confined: view.GetConfined(), Writable: state.Strings(view.GetWritable()),
	}}
	links.Home, links.Project = string(record.GetFiles().GetView().GetHome()), string(record.GetFiles().GetView().GetProject())
	if view.GetRootPid() != 0 {
		links.RootOf = &peer.Process{PID: int(view.GetRootPid()), StartTime: view.GetRootStartTime()}
	}
	for path, target := range record.GetLinks() {
		links.Restore(path, string(target))
	}
	return links
}

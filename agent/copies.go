package agent

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"path/filepath"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/agent/internal/privatecopy"
	"github.com/openshell/openshell/agent/internal/workload"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/localauth"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
)

// copyService serves each caller its own private copies.
type copyService struct {
	agentv1.UnsafePrivateCopyServiceServer
	store  privatecopy.Store
	keeper *privatecopy.Keeper
}

func newCopyService(a *Agent) *copyService {
	store := privatecopy.Store(a.config.Instance.PrivateCopies())
	keeper := &privatecopy.Keeper{Store: store, Mounts: a.workloads.PrivateCopies(), FindDeleted: a.findDeleted, Logger: a.config.Logger}
	return &copyService{store: store, keeper: keeper}
}

// findDeleted takes a gateway that is away, or too old to say, for one that has deleted nothing.
// Once it answers, an unregistered sandbox counts as deleted, since no later run gets its private copy.
func (a *Agent) findDeleted(ctx context.Context, ids []string) (deleted []string, _ error) {
	const timeout = 10 * time.Second
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	for some := range slices.Chunk(ids, apiconst.MaxDeletionQueries) {
		request := &controlv1.FindDeletedSandboxesRequest{SandboxIds: some}
		response, err := a.gateway.Gateway.FindDeletedSandboxes(ctx, request, grpc.WaitForReady(true))
		switch status.Code(err) {
		case codes.OK:
			deleted = append(deleted, response.GetSandboxIds()...)
			deleted = append(deleted, slices.DeleteFunc(slices.Clone(some), func(id string) bool { return !workload.IsUnregistered(id) })...)
		case codes.Unavailable, codes.DeadlineExceeded, codes.Unimplemented:
			return deleted, nil
		default:
			return deleted, err
		}
	}
	return deleted, nil
}

// ownerOf returns whose a copy is, if the caller may have it.
func ownerOf(ctx context.Context, named *agentv1.PrivateCopy) (privatecopy.Owner, error) {
	const maxIDBytes = 64
	caller, err := localauth.Caller(ctx)
	switch id := named.GetSandboxId(); {
	case err != nil:
	case id == "" || len(id) > maxIDBytes:
		err = status.Errorf(codes.InvalidArgument, "%.80q is no sandbox's id", id)
	case caller.UID != 0 && caller.UID != named.GetUid():
		err = status.Error(codes.PermissionDenied, "only root may use another user's private copy")
	default:
		return privatecopy.Owner{SandboxID: id, UID: named.GetUid()}, nil
	}
	return privatecopy.Owner{}, err
}

func absolutePaths(sent [][]byte) (paths []string, _ error) {
	for _, path := range sent {
		if !filepath.IsAbs(string(path)) {
			return nil, status.Errorf(codes.InvalidArgument, "%.200q is not an absolute path", path)
		}
		paths = append(paths, filepath.Clean(string(path)))
	}
	return paths, nil
}

// copyStatus gives an error of the package privatecopy its code.
func copyStatus(err error) error {
	switch {
	case errors.Is(err, privatecopy.ErrInUse):
		return status.Error(codes.FailedPrecondition, err.Error())
	case errors.Is(err, privatecopy.ErrChanged):
		return status.Error(codes.Aborted, err.Error())
	case errors.Is(err, fs.ErrPermission):
		return status.Error(codes.PermissionDenied, "it is another user's, and closed to this one")
	}
	return err
}

// ListEntries streams what a copy holds.
func (s *copyService) ListEntries(request *agentv1.ListEntriesRequest, stream grpc.ServerStreamingServer[agentv1.ListEntriesResponse]) error {
	const entriesPerMessage = 256
	owner, err := ownerOf(stream.Context(), request.GetCopy())
	if err != nil {
		return err
	}
	paths, err := absolutePaths(request.GetPaths())
	if err != nil {
		return err
	}
	layers, err := s.store.Layers(owner)
	if err != nil {
		return err
	}
	isCache := privatecopy.CachesOf(owner, string(request.GetCopy().GetHome()))
	for _, l := range layers {
		var entries []*agentv1.CopyEntry
		selection := privatecopy.Selection{Paths: paths, Covered: l.PathsInside(layers), RunningSince: s.keeper.Mounts.InUseSince(owner)}
		flush := func() error {
			defer func() { entries = nil }()
			return stream.Send(&agentv1.ListEntriesResponse{
				LayerId: l.ID(), LayerPath: []byte(l.Path), Entries: entries, InUse: !selection.RunningSince.IsZero(),
			})
		}
		err := l.Walk(selection, func(entry privatecopy.Entry) error {
			entries = append(entries, entryMessage(entry, isCache(filepath.Join(l.Path, entry.Path))))
			if len(entries) < entriesPerMessage {
				return nil
			}
			return flush()
		})
		if err == nil {
			err = flush()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var entryKinds = map[privatecopy.Kind]agentv1.EntryKind{
	privatecopy.File:     agentv1.EntryKind_ENTRY_KIND_FILE,
	privatecopy.Folder:   agentv1.EntryKind_ENTRY_KIND_FOLDER,
	privatecopy.Link:     agentv1.EntryKind_ENTRY_KIND_LINK,
	privatecopy.Deletion: agentv1.EntryKind_ENTRY_KIND_DELETION,
	privatecopy.TooDeep:  agentv1.EntryKind_ENTRY_KIND_TOO_DEEP,
}

func entryMessage(e privatecopy.Entry, isCache bool) *agentv1.CopyEntry {
	return &agentv1.CopyEntry{
		Path: []byte(e.Path), Kind: entryKinds[e.Kind], Permissions: e.Permissions, Size: e.Size, ModifiedNs: e.Modified.UnixNano(),
		Target: []byte(e.Target), Opaque: e.IsOpaque, Redirect: []byte(e.Redirect), FirstChangeNs: e.FirstChange.UnixNano(),
		WasAbsent: e.WasAbsent, Version: e.Version, Cache: isCache,
	}
}

func findLayer(layers []privatecopy.Layer, entry *agentv1.EntryVersion) (privatecopy.Layer, error) {
	at := slices.IndexFunc(layers, func(l privatecopy.Layer) bool { return l.ID() == entry.GetLayerId() })
	switch {
	case !filepath.IsLocal(string(entry.GetPath())):
		return privatecopy.Layer{}, status.Errorf(codes.InvalidArgument, "%.200q is not a path in a layer", entry.GetPath())
	case at < 0:
		return privatecopy.Layer{}, status.Error(codes.Aborted, "the private copy has been dropped meanwhile")
	}
	return layers[at], nil
}

// ReadEntry streams a regular file.
func (s *copyService) ReadEntry(request *agentv1.ReadEntryRequest, stream grpc.ServerStreamingServer[agentv1.ReadEntryResponse]) error {
	owner, err := ownerOf(stream.Context(), request.GetCopy())
	if err != nil {
		return err
	}
	layers, err := s.store.Layers(owner)
	if err != nil {
		return err
	}
	l, err := findLayer(layers, request.GetEntry())
	if err != nil {
		return err
	}
	// Root gets no more than the user for whom it asks, who then owns what is taken.
	reader := privatecopy.Reader{UID: owner.UID}
	if caller, _ := localauth.Caller(stream.Context()); caller.UID == owner.UID {
		reader.Groups = append([]uint32{caller.GID}, caller.Groups...)
	}
	return copyStatus(l.Read(reader, string(request.GetEntry().GetPath()), request.GetEntry().GetVersion(), func(offset int64, data []byte) error {
		return stream.Send(&agentv1.ReadEntryResponse{Offset: offset, Data: data})
	}))
}

// ReleaseEntries removes what the host now has.
func (s *copyService) ReleaseEntries(stream grpc.ClientStreamingServer[agentv1.ReleaseEntriesRequest, agentv1.ReleaseEntriesResponse]) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	owner, err := ownerOf(stream.Context(), first.GetCopy())
	if err != nil {
		return err
	}
	layers, err := s.store.Layers(owner)
	taken := map[privatecopy.Layer]privatecopy.Versions{}
	for request := first; err == nil; request, err = stream.Recv() {
		for _, entry := range request.GetEntries() {
			l, err := findLayer(layers, entry)
			if err != nil {
				return err
			}
			if taken[l] == nil {
				taken[l] = privatecopy.Versions{}
			}
			taken[l][string(entry.GetPath())] = entry.GetVersion()
		}
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	err = s.keeper.Release(owner, taken, privatecopy.CachesOf(owner, string(first.GetCopy().GetHome())))
	if err != nil && !errors.Is(err, privatecopy.ErrInUse) {
		return err
	}
	return stream.SendAndClose(&agentv1.ReleaseEntriesResponse{Postponed: err != nil})
}

// DropEntries discards some paths, or all.
func (s *copyService) DropEntries(ctx context.Context, request *agentv1.DropEntriesRequest) (*agentv1.DropEntriesResponse, error) {
	owner, err := ownerOf(ctx, request.GetCopy())
	if err != nil {
		return nil, err
	}
	paths, err := absolutePaths(request.GetPaths())
	switch {
	case err != nil:
	case request.GetAll() == (len(paths) > 0):
		err = status.Error(codes.InvalidArgument, "give either paths or all")
	case request.GetAll():
		err = s.keeper.DropAll(owner)
	default:
		err = s.keeper.Drop(owner, paths)
	}
	return &agentv1.DropEntriesResponse{}, copyStatus(err)
}

// MeasureCopy says how much a copy holds.
func (s *copyService) MeasureCopy(ctx context.Context, request *agentv1.MeasureCopyRequest) (*agentv1.MeasureCopyResponse, error) {
	owner, err := ownerOf(ctx, request.GetCopy())
	if err != nil {
		return nil, err
	}
	usage, err := s.store.Usage(owner, privatecopy.CachesOf(owner, string(request.GetCopy().GetHome())))
	if err != nil {
		return nil, err
	}
	response := &agentv1.MeasureCopyResponse{Bytes: usage.Bytes, Files: usage.Files, UniqueFiles: usage.Unique}
	for _, other := range s.store.OwnersIn(owner.SandboxID) {
		if other == owner || !request.GetWithOtherUsers() {
			continue
		}
		theirs, err := s.store.Usage(other, privatecopy.CachesOf(other, ""))
		if err != nil || theirs.Unique > 0 {
			response.OtherUsers = append(response.OtherUsers, other.UID)
		}
	}
	return response, nil
}

// RemoveDeletedCopies is open to every caller, since it acts only on the gateway's word.
func (s *copyService) RemoveDeletedCopies(ctx context.Context, _ *agentv1.RemoveDeletedCopiesRequest) (*agentv1.RemoveDeletedCopiesResponse, error) {
	return &agentv1.RemoveDeletedCopiesResponse{}, s.keeper.RemoveDeleted(ctx)
}

package review

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"slices"
	"strings"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/text"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const maxTitleBytes = 1024

// GroupID follows from the title. It is empty for a chunk that stands alone.
func GroupID(chunk *store.Chunk) string {
	if chunk.GroupTitle == "" {
		return ""
	}
	sum := sha256.Sum256([]byte(chunk.GroupTitle))
	return hex.EncodeToString(sum[:6])
}

// join puts a chunk that stands alone into a group. Whoever has seen the group must look at it again.
func (c *change) join(chunk *store.Chunk, title string) {
	if chunk.GroupTitle == "" && title != "" && !needsOwnApproval(chunk) {
		c.sandbox.DraftVersion++
		chunk.GroupTitle, chunk.GroupVersion = title, c.sandbox.DraftVersion
	}
}

// Annotate adds a model's text and groups to pending chunks. It can change nothing else.
func (d *Desk) Annotate(ctx context.Context, request *controlv1.AnnotateChunksRequest) error {
	if err := checkLength("annotations", len(request.GetAnnotations())); err != nil {
		return err
	}
	_, err := d.update(ctx, WithID(request.GetSandboxId()), "", func(c *change) error {
		for _, note := range request.GetAnnotations() {
			said, title := shorten(text.Printable(note.GetModelText())), text.Printable(note.GetGroupTitle())
			if err := cmp.Or(checkWholeID(note.GetChunkId()), checkText("a group's title", title, maxTitleBytes)); err != nil {
				return err
			}
			chunk, err := FindChunk(c.tx, c.sandbox, note.GetChunkId())
			if status.Code(err) == codes.NotFound || (err == nil && chunk.Status != store.Pending) {
				continue
			} else if err != nil {
				return err
			}
			if chunk.ModelText = cmp.Or(said, chunk.ModelText); chunk.SecurityNotes == "" { // it must not hide a risk among harmless chunks
				c.join(chunk, title)
			}
			if err := c.tx.SaveEvidence(chunk); err != nil {
				return err
			}
			c.topics |= watch.Records
		}
		return nil
	})
	return err
}

// members returns the chunks of a group, oldest first. It is named by its title, or by a unique start of its id.
func (v *verdicts) members(group string) ([]*store.Chunk, error) {
	chunks, err := v.tx.Chunks(v.sandbox.ID, "")
	if err != nil {
		return nil, err
	}
	chunks = slices.DeleteFunc(chunks, func(chunk *store.Chunk) bool {
		return chunk.GroupTitle != group && !strings.HasPrefix(GroupID(chunk), strings.ToLower(group))
	})
	if len(chunks) == 0 {
		return nil, status.Errorf(codes.NotFound, "sandbox %q has no group %s", v.sandbox.Name, quote(group))
	}
	if slices.ContainsFunc(chunks, func(chunk *store.Chunk) bool { return chunk.GroupTitle != chunks[0].GroupTitle }) {
		return nil, invalid("group id %s is ambiguous", quote(group))
	}
	slices.Reverse(chunks)
	return chunks, nil
}

// ApproveGroup approves a group in one revision. It passes over a chunk that was rejected while others of its group were not.
func (d *Desk) ApproveGroup(ctx context.Context, ref Ref, actor, group string, terms Terms) (Decisions, error) {
	return d.decide(ctx, ref, actor, func(v *verdicts) error {
		members, err := v.members(group)
		if slices.ContainsFunc(members, func(chunk *store.Chunk) bool { return !isRefused(chunk) }) {
			members = slices.DeleteFunc(members, isRefused)
		}
		for _, chunk := range members {
			if err == nil && terms.AsLastShown {
				err = cmp.Or(v.checkSeenInGroup(chunk), v.checkReviewed(chunk, "", true))
			}
			if err == nil {
				err = v.approveFor(chunk, terms.Duration)
			}
		}
		return err
	})
}

func (v *verdicts) checkSeenInGroup(chunk *store.Chunk) error {
	shown, err := v.tx.LastShown(chunk, v.actor)
	if err != nil || chunk.Status != store.Pending || shown == 0 || shown >= max(chunk.DraftVersion, chunk.GroupVersion) {
		return err
	}
	failure, err := status.Newf(codes.FailedPrecondition, "chunk %s has joined the group since it was reviewed; look at it again", shortID(chunk.ID)).
		WithDetails(&openshellv1.DraftChunkApproval{ChunkId: chunk.ID})
	return cmp.Or(err, failure.Err())
}

// RejectGroup rejects or revokes all of a group, in one revision.
func (d *Desk) RejectGroup(ctx context.Context, ref Ref, actor, group, reason string) (Decisions, error) {
	if err := checkText("the reason", reason, maxProseBytes); err != nil {
		return Decisions{}, err
	}
	return d.decide(ctx, ref, actor, func(v *verdicts) error {
		members, err := v.members(group)
		for _, chunk := range members {
			if err == nil && !v.seen[chunk.ID] { // it may have ended with its parent
				err = v.reject(chunk, reason)
			}
		}
		return err
	})
}

package link

import (
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/inference"
	"github.com/openshell/openshell/agent/internal/metrics"
	"github.com/openshell/openshell/internal/prompt"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	// A task's denials come close together, and the model should see them at once.
	gatherPause, maxGather = time.Second, 5 * time.Second
	callPause, callsAtOnce = 5 * time.Second, 5
	maxWaitingSandboxes    = 64
	maxWaitingChunks       = 2 * prompt.MaxChunks
	modelLabel             = "Written by a model, and not checked: "
)

// A consultation is one sandbox's chunks that wait for the model.
type consultation struct {
	id, name    string
	engine      *policy.Engine
	chunks      []*openshellv1.PolicyChunk
	first, last time.Time // when they came
}

func (c *consultation) isGathered() bool {
	return len(c.chunks) >= prompt.MaxChunks || time.Since(c.last) >= gatherPause || time.Since(c.first) >= maxGather
}

// consultations take turns, so that a sandbox that floods delays the others by one call.
type consultations struct {
	mu      sync.Mutex
	waiting []*consultation
}

// ask never waits. chunk has its id.
func (l *Link) ask(id, name string, engine *policy.Engine, chunk *openshellv1.PolicyChunk) {
	q := &l.consultations
	q.mu.Lock()
	defer q.mu.Unlock()
	at := slices.IndexFunc(q.waiting, func(c *consultation) bool { return c.id == id })
	if at < 0 && len(q.waiting) < maxWaitingSandboxes {
		at, q.waiting = len(q.waiting), append(q.waiting, &consultation{id: id, name: name, first: time.Now()})
	}
	if at < 0 || len(q.waiting[at].chunks) >= maxWaitingChunks {
		l.Registry.Metrics.Shed.WithLabelValues(name, metrics.ShedModel).Inc()
		return
	}
	c := q.waiting[at]
	c.engine, c.chunks, c.last = engine, append(c.chunks, chunk), time.Now()
}

func (q *consultations) next() (turn consultation, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	at := slices.IndexFunc(q.waiting, (*consultation).isGathered)
	if at < 0 {
		return turn, false
	}
	first := q.waiting[at]
	turn, q.waiting = *first, slices.Delete(q.waiting, at, at+1)
	turn.chunks = slices.Clone(first.chunks[:min(len(first.chunks), prompt.MaxChunks)])
	if first.chunks = first.chunks[len(turn.chunks):]; len(first.chunks) > 0 {
		q.waiting = append(q.waiting, first)
	}
	return turn, true
}

// Consult asks the model about new chunks until ctx ends.
func (l *Link) Consult(ctx context.Context) {
	limit := rate.NewLimiter(rate.Every(callPause), callsAtOnce)
	for l.Model != nil && limit.Wait(ctx) == nil {
		var turn consultation
		for ok := false; !ok && ctx.Err() == nil; turn, ok = l.consultations.next() {
			pause(ctx, gatherPause/4)
		}
		if ctx.Err() != nil {
			return
		}
		answer, outcome := l.Model.Ask(ctx, turn.chunks)
		if outcome == inference.Answered {
			if err := l.passOn(ctx, turn, answer); err != nil && ctx.Err() == nil {
				l.log().Warn("the model's answer was not stored", "sandbox", turn.name, "error", err)
			}
		} else if ctx.Err() == nil {
			l.log().Warn("the model gave no usable answer", "sandbox", turn.name, "outcome", outcome)
		}
		l.Registry.Metrics.ModelCalls.WithLabelValues(turn.name, string(outcome)).Inc()
	}
}

func (l *Link) passOn(ctx context.Context, turn consultation, answer inference.Answer) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	notes, sizes := &controlv1.AnnotateChunksRequest{SandboxId: turn.id}, map[string]int{}
	for _, c := range answer.Connections {
		sizes[c.Group]++
	}
	for _, c := range answer.Connections {
		note := &controlv1.Annotation{ChunkId: turn.chunks[c.ID-1].GetId()}
		if c.Rationale != "" {
			note.ModelText = fmt.Sprintf("%s%q", modelLabel, c.Rationale)
		}
		if c.Group != "" && sizes[c.Group] > 1 {
			note.GroupTitle = fmt.Sprintf("grouped by a model as %q", c.Group)
		}
		notes.Annotations = append(notes.Annotations, note)
	}
	_, err := l.Gateway.AnnotateChunks(ctx, notes)
	var offers []proposal
	for _, o := range answer.Offers {
		about := turn.chunks[o.ID-1]
		seen, wider := advisor.KeyOf(about), advisor.Key{Host: strings.ToLower(o.Host), Port: uint16(about.GetPort()), Program: o.Program}
		if !advisor.IsPlain(about) || !isModest(wider, seen) {
			continue
		}
		if chunk := l.Mapper.Offer(ctx, turn.engine, wider, fmt.Sprintf("%s%q", modelLabel, o.Rationale), seen); chunk != nil {
			offers = append(offers, proposal{chunk: chunk})
		}
	}
	if len(offers) > 0 {
		_, submitErr := l.Gateway.SubmitPolicyAnalysis(ctx, newSubmission(turn.id, turn.name, offers))
		err = errors.Join(err, submitErr)
	}
	return err
}

// isModest holds a model to what the advisor itself might offer: one label of a host, or parts of a path below its first two folders.
func isModest(wider, seen advisor.Key) bool {
	_, domain, _ := strings.Cut(seen.Host, ".")
	hostFits := wider.Host == seen.Host || (wider.Host == "*."+domain && advisor.HasOneOwner(domain))
	fixed, _, _ := strings.Cut(wider.Program, "*")
	programFits := wider.Program == seen.Program ||
		(fixed != wider.Program && strings.Count(fixed, "/") >= 3 && path.Base(wider.Program) != "*" && !strings.ContainsAny(wider.Program, `?[{\`) && !strings.Contains(wider.Program, "**"))
	return wider != seen && hostFits && programFits
}

package gatewaysync

import (
	"context"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/agent/internal/advisor/llm"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	lookUpTimeout = 2 * time.Second
	lookUpsAtOnce = 8
)

// adviceState is what a syncer remembers for the advisor.
type adviceState struct {
	known  *advisor.Known
	offers advisor.Offers
	// hasPast is set once offers has heard of the proposals of earlier runs.
	hasPast bool
}

// propose maps denials side by side, because each may wait for a look-up.
func (s *Syncer) propose(ctx context.Context, denials []*access.Aggregate) []proposal {
	snapshot := s.enforcer.Current()
	if s.advice.known == nil || s.advice.known.Engine != snapshot.Engine {
		s.advice.known = advisor.NewKnown(snapshot.Engine, snapshot.Policy)
	}
	ctx, cancel := context.WithTimeout(ctx, lookUpTimeout)
	defer cancel()
	proposals := make([][]proposal, len(denials))
	var group errgroup.Group
	group.SetLimit(lookUpsAtOnce)
	for i, denial := range denials {
		group.Go(func() error {
			for _, advised := range s.client.Mapper.Advise(ctx, s.advice.known, denial) {
				proposals[i] = append(proposals[i], proposal{advised, denial.Runs})
			}
			return nil
		})
	}
	_ = group.Wait()
	return slices.Concat(proposals...)
}

// adviseFurther queues a stored proposal for the model, and returns the wider offers that it completes.
func (s *Syncer) adviseFurther(ctx context.Context, p proposal, outcome *openshellv1.ChunkOutcome) (offers []proposal) {
	if !apiconst.IsNetworkKind(p.GetKind()) { // paths are not for a model to see
		return nil
	}
	if s.registration.wanted != nil { // there is no policy to hold an offer against
		return nil
	}
	engine := s.enforcer.Current().Engine
	p.Id = outcome.GetChunkId()
	if outcome.GetIsNew() {
		s.client.Model.Add(s.reports, engine, p.PolicyChunk)
	}
	if p.Id == "" || !advisor.MayWiden(p.PolicyChunk) {
		return nil
	}
	if !s.advice.hasPast {
		s.notePast(ctx)
	}
	for _, wider := range s.advice.offers.Note(p.PolicyChunk, outcome.GetStatus()) {
		if offer := s.advice.offers.Ready(ctx, s.client.Mapper, engine, wider); offer != nil {
			offers = append(offers, proposal{offer, p.runs})
		}
	}
	return offers
}

// notePast reads the proposals of earlier runs. If that fails, an offer only comes later.
func (s *Syncer) notePast(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	past, _ := s.client.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: s.reports.Name})
	for _, stored := range past.GetChunks() {
		status := stored.GetStatus()
		if stored.GetExpired() { // it is stored as rejected, but no reviewer has said no
			status = ""
		}
		s.advice.offers.Note(stored, status)
	}
	s.advice.hasPast = true
}

// storeAdvice sends the gateway what a model has said.
func (c *Client) storeAdvice(ctx context.Context, advice llm.Advice) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	_, err := c.Gateway.AnnotateChunks(ctx, &controlv1.AnnotateChunksRequest{SandboxId: advice.SandboxID, Annotations: advice.Notes})
	if err != nil || len(advice.Offers) == 0 {
		return err
	}
	_, err = c.Gateway.SubmitPolicyAnalysis(ctx, &openshellv1.SubmitPolicyAnalysisRequest{
		SandboxId: advice.SandboxID, Name: advice.SandboxName, ProposedChunks: advice.Offers,
	})
	return err
}

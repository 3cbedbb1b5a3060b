package link

import (
	"context"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/internal/prompt"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// advice is what a feed remembers for the advisor. Only submitLoop uses it.
type advice struct {
	offers advisor.Offers
	// hasPast is set once the chunks of earlier runs are among the offers' families.
	hasPast bool
}

// followThrough takes a proposal that the gateway has answered to the model, and returns the offers that it completes.
func (f *Feed) followThrough(ctx context.Context, p proposal, outcome *openshellv1.ChunkOutcome) (offers []proposal) {
	if p.chunk.Id = outcome.GetChunkId(); f.link.Model != nil && outcome.GetIsNew() && prompt.IsAsked(p.chunk) {
		f.link.ask(f.sandbox.ID, f.sandbox.Name, f.sandbox.Revision().Engine, p.chunk)
	}
	if outcome.GetChunkId() == "" || !advisor.MayWiden(p.chunk) {
		return nil
	}
	if !f.advice.hasPast {
		ctx, cancel := context.WithTimeout(ctx, callTimeout)
		defer cancel()
		past, _ := f.link.Gateway.GetDraftPolicy(ctx, &openshellv1.GetDraftPolicyRequest{Name: f.sandbox.Name}) // without them, an offer only comes later
		for _, chunk := range past.GetChunks() {
			f.advice.offers.Note(chunk, refusedOr(chunk))
		}
		f.advice.hasPast = true
	}
	for _, wider := range f.advice.offers.Note(p.chunk, outcome.GetStatus()) {
		if chunk := f.advice.offers.Ripe(ctx, f.link.Mapper, f.sandbox.Revision().Engine, wider); chunk != nil {
			offers = append(offers, proposal{chunk, p.runs})
		}
	}
	return offers
}

// Nobody has refused a chunk that has run out.
func refusedOr(chunk *openshellv1.PolicyChunk) string {
	if chunk.GetExpired() {
		return ""
	}
	return chunk.GetStatus()
}

package llm

import (
	"context"
	"fmt"
	"path"
	"strings"

	"github.com/openshell/openshell/agent/internal/advisor"
	"github.com/openshell/openshell/internal/access"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Advice is what is kept of a model's answer about one sandbox's proposals.
type Advice struct {
	SandboxID, SandboxName string
	Notes                  []*controlv1.Annotation
	// Offers are wider rules. Each has been replayed, and covers what was seen.
	Offers []*openshellv1.PolicyChunk
}

func labelled(text string) string {
	return fmt.Sprintf("Written by a model, and not checked: %q", text)
}

func adviceFrom(ctx context.Context, mapper advisor.Mapper, b *batch, answer Answer) Advice {
	advice := Advice{SandboxID: b.sandboxID, SandboxName: b.sandboxName}
	groupSizes := map[string]int{}
	for _, c := range answer.Connections {
		groupSizes[c.Group]++
	}
	for _, c := range answer.Connections {
		note := &controlv1.Annotation{ChunkId: b.proposals[c.ID-1].GetId()}
		if c.Rationale != "" {
			note.ModelText = labelled(c.Rationale)
		}
		if c.Group != "" && groupSizes[c.Group] > 1 {
			note.GroupTitle = fmt.Sprintf("grouped by a model as %q", c.Group)
		}
		advice.Notes = append(advice.Notes, note)
	}
	for _, o := range answer.Offers {
		about := b.proposals[o.ID-1]
		seen := advisor.KeyOf(about)
		wider := access.Key{Host: strings.ToLower(o.Host), Port: seen.Port, Program: o.Program}
		if !advisor.IsPlain(about) || !isWithinBounds(wider, seen) {
			continue
		}
		if offer := mapper.Offer(ctx, b.engine, wider, labelled(o.Rationale), seen); offer != nil {
			advice.Offers = append(advice.Offers, offer)
		}
	}
	return advice
}

// isWithinBounds holds a model to what the advisor itself might offer: a wildcard
// for one label of a host, or for parts of a path below its first two folders.
func isWithinBounds(wider, seen access.Key) bool {
	_, domain, _ := strings.Cut(seen.Host, ".")
	hostFits := wider.Host == seen.Host || (wider.Host == "*."+domain && advisor.HasOneOwner(domain))
	fixed, _, isGlob := strings.Cut(wider.Program, "*")
	hasOnlyStars := !strings.ContainsAny(wider.Program, `?[{\`) && !strings.Contains(wider.Program, "**")
	globFits := isGlob && hasOnlyStars && strings.Count(fixed, "/") >= 3 && path.Base(wider.Program) != "*"
	return wider != seen && hostFits && (wider.Program == seen.Program || globFits)
}

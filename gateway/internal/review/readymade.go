package review

import (
	"cmp"
	"context"
	"slices"

	"github.com/google/uuid"

	"github.com/openshell/openshell/gateway/internal/store"
	"github.com/openshell/openshell/gateway/internal/watch"
	"github.com/openshell/openshell/internal/text"
	"github.com/openshell/openshell/policy"
	controlv1 "github.com/openshell/openshell/proto/openshell/control/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

const (
	maxReadyMade = 256
	// optionalSuffix makes a preset's optional proposals a group of their own, so that approving the preset leaves them out.
	optionalSuffix = " (optional)"
)

// Added is what Add did. Proposals are as they are stored, with the optional ones last.
type Added struct {
	Decisions
	Proposals []*store.Proposal
}

// Add stores proposals that a person or a preset has written, and decides them as the request says.
func (s *Service) Add(ctx context.Context, actor string, request *controlv1.AddChunksRequest, terms Terms) (added Added, err error) {
	added.Decisions, err = s.decide(ctx, Named(request.GetName()), actor, func(d *decisionTx) error {
		added.Proposals = nil
		wanted, err := s.readAllReadyMade(request)
		if err != nil {
			return err
		}
		if err := d.takeScope(terms); err != nil {
			return err
		}
		for i, candidate := range wanted {
			proposal, err := d.addReadyMade(*candidate, i >= len(request.GetChunks()), request.GetVerdict(), terms)
			if err != nil {
				return err
			}
			added.Proposals = append(added.Proposals, proposal)
		}
		if preset := request.GetPreset(); preset != nil {
			d.presetName = preset.GetName()
			return d.tx.SaveOffer(store.Offer{
				Scope: d.sandbox.ID, Name: preset.GetName(), Digest: preset.GetDigest(), GroupTitle: wanted[0].GroupTitle,
				Pending: request.GetVerdict() == controlv1.Verdict_VERDICT_UNSPECIFIED,
			})
		}
		return nil
	})
	return added, err
}

func checkOffer(offer *controlv1.Offer) error {
	if offer.GetName() == "" {
		return invalid("an offer's name is required")
	}
	return cmp.Or(checkText("an offer's name", offer.GetName(), maxIDBytes), checkText("a digest", offer.GetDigest(), maxIDBytes))
}

func (s *Service) readAllReadyMade(request *controlv1.AddChunksRequest) (wanted []*store.Proposal, err error) {
	sent, verdict := slices.Concat(request.GetChunks(), request.GetOptionalChunks()), request.GetVerdict()
	isDecided := verdict == controlv1.Verdict_VERDICT_APPROVE || verdict == controlv1.Verdict_VERDICT_REJECT
	switch {
	case len(request.GetChunks()) == 0:
		return nil, invalid("a proposal is required")
	case len(sent) > maxReadyMade:
		return nil, invalid("%d proposals are over the limit of %d in one call", len(sent), maxReadyMade)
	case !isDecided && (verdict != controlv1.Verdict_VERDICT_UNSPECIFIED || request.GetEverywhere()):
		return nil, invalid("the verdict must be APPROVE or REJECT, or in one sandbox none")
	}
	origin, title := store.FromFlag, ""
	if preset := request.GetPreset(); preset != nil {
		origin, title = store.FromPreset, text.Printable(cmp.Or(request.GetGroupTitle(), preset.GetName()))
		if err := cmp.Or(checkOffer(preset), checkText("the group's title", title, maxTitleBytes)); err != nil {
			return nil, err
		}
	}
	for i, item := range sent {
		candidate, err := readReadyMade(item, s.network)
		if err != nil {
			return nil, invalid("proposal %d: %v", i+1, err)
		}
		candidate.Origin, candidate.GroupTitle = origin, title
		if title != "" && i >= len(request.GetChunks()) {
			candidate.GroupTitle += optionalSuffix
		}
		wanted = append(wanted, candidate)
	}
	return wanted, nil
}

func readReadyMade(sent *openshellv1.PolicyChunk, network policy.Network) (*store.Proposal, error) {
	// The readers for files and capabilities take only this origin. The caller replaces it.
	candidate := &store.Proposal{Origin: store.FromDenial, Rationale: shorten(sent.GetRationale())}
	var err error
	switch cmp.Or(store.Kind(sent.GetKind()), store.Network) {
	case store.Network:
		err = readWrittenRule(candidate, sent, network)
	case store.Capability:
		err = readCapability(candidate, sent)
	case store.File, store.Socket:
		err = readFileAccess(candidate, sent)
	default:
		err = badProposalf("unknown kind %s; want network, file, socket or capability", quote(sent.GetKind()))
	}
	if err := cmp.Or(err, checkTexts(candidate)); err != nil {
		return nil, err
	}
	said, err := readFindings(sent)
	setFindings(candidate, network, said)
	return candidate, err
}

// readWrittenRule takes a rule with one endpoint. Its key has the first port and the first program.
func readWrittenRule(candidate *store.Proposal, sent *openshellv1.PolicyChunk, network policy.Network) (err error) {
	rule := sent.GetProposedRule()
	if len(rule.GetEndpoints()) != 1 || len(rule.GetBinaries()) == 0 {
		return badProposalf("the rule must have exactly one endpoint, and a program")
	}
	name := cmp.Or(sent.GetRuleName(), rule.GetName())
	if name == "" || len(name) > maxRuleNameBytes || text.Printable(name) != name {
		return badProposalf("a rule needs a printable name, within the limit of %d bytes", maxRuleNameBytes)
	}
	if candidate.Rule, err = normalizeRule(name, rule, network); err != nil {
		return err
	}
	endpoint := candidate.Rule.Endpoints[0]
	if host, _ := policy.NormalizeHost(endpoint.Host); host == policy.Localhost {
		endpoint.Host, endpoint.AllowedIps = host, nil
	}
	candidate.Key = store.Key{
		Kind: store.Network, Host: endpoint.Host, Port: policy.PortsOf(endpoint)[0].First, Binary: candidate.Rule.Binaries[0].Path,
	}
	return checkProposalText("the program's path", candidate.Binary, maxBinaryBytes)
}

// addReadyMade stores a candidate, unless the sandbox has its like, and gives it a verdict.
func (d *decisionTx) addReadyMade(
	candidate store.Proposal, isOptional bool, verdict controlv1.Verdict, terms Terms,
) (*store.Proposal, error) {
	related, err := d.tx.ProposalsWithKey(d.sandbox.ID, candidate.Key)
	if err != nil {
		return nil, err
	}
	at := slices.IndexFunc(related, func(known *store.Proposal) bool {
		// An approval for this sandbox stands beside one for all, so that each can end without the other.
		isInScope := d.everywhere || !known.Everywhere || isOptional
		return isInScope && known.Origin == candidate.Origin && known.GroupTitle == candidate.GroupTitle && Token(known) == Token(&candidate)
	})
	proposal := &candidate
	switch {
	case at >= 0:
		proposal = related[at]
	case isOptional:
		proposal.ID, proposal.RejectionReason = uuid.NewString(), "it is optional"
		err = d.insertRejected(proposal)
	default:
		proposal.ID, proposal.Status = uuid.NewString(), store.Pending
		if err = d.insert(proposal); err == nil {
			err = d.record(store.EventProposed, proposal.ID, describe(proposal))
		}
	}
	switch {
	case err != nil, isOptional, verdict == controlv1.Verdict_VERDICT_UNSPECIFIED:
		return proposal, err
	case verdict == controlv1.Verdict_VERDICT_APPROVE:
		return proposal, d.approveFor(proposal, terms.Duration)
	}
	if err := d.refuse(proposal, ""); err != nil || !d.everywhere {
		return proposal, err
	}
	return proposal, d.saveForUser(proposal)
}

// insert stores a proposal that no denial has led to. It needs an id and a status.
func (d *decisionTx) insert(proposal *store.Proposal) error {
	d.sandbox.DraftVersion++
	proposal.SandboxID, proposal.CreatedAtMs, proposal.HostChecked, proposal.Confidence = d.sandbox.ID, d.nowMs, true, 1
	proposal.DraftVersion, proposal.RuleVersion = d.sandbox.DraftVersion, d.sandbox.DraftVersion
	return d.tx.InsertProposal(proposal)
}

func (d *decisionTx) insertRejected(proposal *store.Proposal) error {
	proposal.Status, proposal.DecidedAtMs = store.Rejected, d.nowMs
	d.noteNewRefusals()
	return d.insert(proposal)
}

// noteNewRefusals has agents fetch the rejected proposals again.
func (d *decisionTx) noteNewRefusals() {
	if d.topics&watch.Refusals == 0 {
		d.sandbox.RefusalsVersion++
		d.topics |= watch.Refusals
	}
}

// noteOffers marks the presets whose proposals have been decided, so that they are not offered again.
func (d *decisionTx) noteOffers() error {
	everywhere := map[string]bool{} // by the title of each preset that was decided
	for _, decided := range d.decided {
		if proposal := decided.Proposal; proposal.Origin == store.FromPreset {
			everywhere[proposal.GroupTitle] = everywhere[proposal.GroupTitle] || proposal.Everywhere
		}
	}
	if len(everywhere) == 0 || d.copying {
		return nil
	}
	offers, err := d.tx.Offers(d.sandbox)
	if err != nil {
		return err
	}
	for _, offer := range offers {
		wasEverywhere, isDecided := everywhere[offer.GroupTitle]
		if !isDecided || (d.presetName != "" && d.presetName != offer.Name) {
			continue
		}
		offer.Scope, offer.Pending = d.sandbox.ID, false
		err := d.tx.SaveOffer(offer)
		if err == nil && d.everywhere {
			err = d.shareOffer(offer)
		} else if err == nil && d.refusing && wasEverywhere { // the user's other sandboxes may ask again
			err = d.tx.DeleteOffers(d.sandbox.UserKey, offer.Name)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// shareOffer has a preset count as decided in all of the user's sandboxes, and keeps its optional part quiet there.
func (d *decisionTx) shareOffer(offer store.Offer) error {
	proposals, err := d.tx.Proposals(d.sandbox.ID, "")
	if err != nil {
		return err
	}
	isLeftOut := func(proposal *store.Proposal) bool {
		return proposal.GroupTitle == offer.GroupTitle && proposal.Status != store.Rejected && !proposal.Everywhere
	}
	if d.presetName == "" && slices.ContainsFunc(proposals, isLeftOut) { // only a part was approved, by its id
		return nil
	}
	offer.Scope = d.sandbox.UserKey
	if err := d.tx.SaveOffer(offer); err != nil {
		return err
	}
	for _, proposal := range proposals {
		if proposal.Origin == store.FromPreset && isRefused(proposal) && !proposal.Everywhere && proposal.GroupTitle == offer.GroupTitle+optionalSuffix {
			if err := d.saveForUser(proposal); err != nil {
				return err
			}
		}
	}
	return nil
}

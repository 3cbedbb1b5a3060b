package tui

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/openshell/openshell/cli/internal/present"
	"github.com/openshell/openshell/internal/access"
	"github.com/openshell/openshell/internal/apiconst"
	"github.com/openshell/openshell/internal/text"
	agentv1 "github.com/openshell/openshell/proto/openshell/agent/v1"
	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

var views = map[view]struct {
	title, whenEmpty string
	columns          []column
}{
	sandboxesView: {"Sandboxes", "There is no sandbox yet. Make one with: openshell run -- COMMAND", []column{
		{heading: "NAME", share: 2}, {heading: "PENDING", width: 7, alignRight: true},
		{heading: "APPROVED", width: 9, alignRight: true},
		{heading: "LAST USED", width: 10, alignRight: true}, {heading: " DIRECTORY", share: 3, keepEnd: true},
	}},
	overviewView: {title: "Overview"},
	rulesView: {"Proposals", "Nothing has been proposed. A denial appears here at once.", []column{
		{heading: "STATUS", width: 10}, {width: 1}, {heading: "ACCESS", share: 3, keepEnd: true},
		{heading: "PROGRAM", share: 2, keepEnd: true},
		{heading: "HITS", width: 5, alignRight: true}, {heading: "FIRST", width: 7, alignRight: true},
		{heading: "LAST", width: 7, alignRight: true},
	}},
	inboxView: {"Inbox", "Nothing waits for a decision in any sandbox.", []column{
		{heading: "STATUS", width: 10}, {width: 1}, {heading: "ACCESS", share: 5, keepEnd: true},
		{heading: "PROGRAM", share: 2, keepEnd: true}, {heading: "SANDBOX", share: 2},
		{heading: "HITS", width: 5, alignRight: true}, {heading: "LAST", width: 7, alignRight: true},
	}},
	policyView: {title: "Policy"},
	historyView: {"History", "Nothing has happened yet.", []column{
		{heading: "WHEN", width: 7}, {heading: "EVENT", width: 11}, {heading: "ACTOR", share: 1},
		{heading: "DESCRIPTION", share: 6},
	}},
	denialsView: {"Denials", "Nothing has been denied since the daemon started.", []column{
		{heading: "WHEN", width: 7}, {heading: "DESTINATION", share: 4, keepEnd: true},
		{heading: "PROGRAM", share: 2, keepEnd: true},
		{heading: "COUNT", width: 5, alignRight: true}, {heading: "REASON OR REQUEST", share: 4},
	}},
}

// compact fits a count into five columns.
func compact[N int64 | uint64](n N) string {
	for _, unit := range []string{"", "k", "M", "G", "T"} {
		if n < 10_000 {
			return fmt.Sprint(n) + unit
		}
		n /= 1000
	}
	return fmt.Sprint(n) + "P"
}

// shortName keeps a mark of any folder but the system's, so that /tmp/curl cannot pass for curl.
func shortName(program string) string {
	short := present.Program(program)
	if !strings.Contains(short, "/") || len(short) <= len(path.Base(program))+len("/tmp/") {
		return short
	}
	return "…/" + path.Base(program)
}

func sandboxRows(sandboxes []*openshellv1.Sandbox) (rows []row) {
	for _, sandbox := range sandboxes {
		name, s := sandbox.GetMetadata().GetName(), sandbox.GetStatus()
		rows = append(rows, row{id: name, words: name + " " + s.GetDirectory(), cells: func(now time.Time) []cell {
			pending := cell{fmt.Sprint(s.GetPendingChunks()), quiet}
			if s.GetPendingChunks() > 0 {
				pending.tone = waiting
			}
			return []cell{
				{name, plain}, pending, {fmt.Sprint(s.GetApprovedChunks()), plain},
				{present.Ago(s.GetLastUsedMs(), now), quiet}, {" " + s.GetDirectory(), quiet},
			}
		}})
	}
	slices.SortFunc(rows, func(a, b row) int { return cmp.Compare(a.id, b.id) })
	return rows
}

func overview(sandbox *openshellv1.Sandbox, proposals []*openshellv1.PolicyChunk) string {
	const previewed = 8
	counts, held := map[string]int{}, uint32(0)
	var preview string
	for _, proposal := range byUrgency(proposals) {
		counts[proposal.GetStatus()]++
		held += proposal.GetHeldConnections()
		if proposal.GetStatus() == apiconst.Pending && counts[apiconst.Pending] <= previewed {
			preview += "  " + hang + text.Printable(present.Proposal(proposal)) + "\n"
		}
	}
	s := sandbox.GetStatus()
	summary := fieldLines([]present.Field{
		{Label: "Sandbox", Value: sandbox.GetMetadata().GetName()},
		{Label: "Directory", Value: s.GetDirectory()},
		{Label: "Last used", Value: present.Timestamp(s.GetLastUsedMs())},
		{Label: "Policy", Value: fmt.Sprintf("version %d: %s in its base, and %s", s.GetCurrentPolicyVersion(),
			text.Count(len(sandbox.GetSpec().GetPolicy().GetNetworkPolicies()), "rule"),
			text.Count(counts[apiconst.Approved], "approval"))},
		{Label: "Sockets", Value: present.Sockets(sandbox.GetSpec().GetSockets())},
		{
			Label: "Proposals", Value: fmt.Sprintf("%d pending, %d approved, %d rejected", counts[apiconst.Pending],
				counts[apiconst.Approved], counts[apiconst.Rejected]),
		},
		{Label: "Waiting", Value: present.Waiting(&openshellv1.PolicyChunk{HeldConnections: held})},
	})
	if more := counts[apiconst.Pending] - previewed; more > 0 {
		preview += fmt.Sprintf("  and %d more\n", more)
	}
	if preview == "" {
		return summary + "\nNothing waits for review."
	}
	return summary + "\nPress r to review:\n" + preview
}

var eventTones = map[string]tone{"proposed": waiting, "approved": good, "rejected": bad, "revoked": bad}

func historyRows(entries []*openshellv1.DraftHistoryEntry) (rows []row) {
	for i, e := range slices.Backward(entries) {
		rows = append(rows, row{
			id: strconv.Itoa(i), words: strings.Join([]string{
				e.GetEventType(), e.GetActor(), e.GetDescription(), e.GetChunkId(),
			}, " "),
			cells: func(now time.Time) []cell {
				return []cell{
					{present.Ago(e.GetTimestampMs(), now), quiet}, {e.GetEventType(), eventTones[e.GetEventType()]},
					{e.GetActor(), plain}, {e.GetDescription(), plain},
				}
			},
			fields: func() []present.Field {
				return []present.Field{
					{Label: "Event", Value: e.GetEventType()},
					{Label: "Time", Value: present.Timestamp(e.GetTimestampMs())},
					{Label: "Actor", Value: e.GetActor()}, {Label: "Proposal", Value: e.GetChunkId()},
					{Label: "What", Value: e.GetDescription()},
				}
			},
		})
	}
	return rows
}

func denialRows(denials []*agentv1.Denial, before int) (rows []row) {
	for i, d := range slices.Backward(denials) {
		rows = append(rows, row{
			id: strconv.Itoa(before + i), words: present.Denial(d) + " " + d.GetStage() + " " + d.GetOutcome(),
			cells: func(now time.Time) []cell {
				reason := cell{cmp.Or(present.Request(d), d.GetReason()), quiet}
				if d.GetOutcome() == access.Denied {
					reason.tone = bad
				}
				return []cell{
					{present.Ago(d.GetTimeMs(), now), quiet}, {present.Destination(d), plain},
					{shortName(d.GetBinary()), plain}, {compact(d.GetCount()), plain}, reason,
				}
			},
			fields: func() []present.Field {
				return []present.Field{
					{
						Label: "Destination", Value: present.Destination(d),
					}, {Label: "Program", Value: cmp.Or(d.GetBinary(), "unknown")},
					{Label: "Request", Value: present.Request(d)}, {Label: "Reason", Value: d.GetReason()},
					{Label: "Stage", Value: d.GetStage()}, {Label: "Outcome", Value: d.GetOutcome()},
					{Label: "Proposed", Value: map[bool]string{true: "yes", false: "no"}[d.GetProposed()]},
					{Label: "Count", Value: fmt.Sprint(d.GetCount())},
					{Label: "Time", Value: present.Timestamp(d.GetTimeMs())},
				}
			},
		})
	}
	return rows
}

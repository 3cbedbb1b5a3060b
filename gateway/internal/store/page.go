package store

import (
	"cmp"
	"math"
)

// Position is a record's place in a list, by values that never change. The zero value is before the first.
// A list is ordered by the number, by the name, or by both.
type Position struct {
	Number int64
	Name   string
}

// descending returns the number that the rest of a list stays below, if its highest number comes first.
func (p Position) descending() int64 { return cmp.Or(p.Number, math.MaxInt64) }

// Page is a part of a list. Only the lists of sandboxes and revisions have an offset.
type Page struct {
	After         Position
	Limit, Offset uint32
}

// Everything is the page that holds a whole list.
var Everything = Page{Limit: math.MaxInt32}

// Position returns the proposal's place in [Tx.ProposalsPage].
func (c *Proposal) Position() Position { return Position{Number: c.DraftVersion} }

// Position returns the event's place in [Tx.History].
func (e Event) Position() Position { return Position{Number: e.id} }

// Position returns the revision's place in [Tx.Revisions].
func (r Revision) Position() Position { return Position{Number: int64(r.Version)} }

// Position returns the sandbox's place in [Tx.Summaries].
func (s Summary) Position() Position { return Position{Name: s.Name} }

// Position returns the token's place in [Tx.Tokens].
func (k Token) Position() Position { return Position{Number: k.CreatedAtMs, Name: k.Name} }

package store

import (
	"cmp"
	"errors"
	"maps"
	"reflect"
	"slices"

	"google.golang.org/protobuf/proto"

	openshellv1 "github.com/openshell/openshell/proto/openshell/v1"
)

// Sender is an agent that submits to one sandbox.
type Sender struct{ SandboxID, ID string }

// Batch is a sender's last submission, and the answer that it got. Its number is zero if there was none.
type Batch struct {
	Number   int64
	Response *openshellv1.SubmitPolicyAnalysisResponse
}

// Access is a key within one sandbox.
type Access struct {
	SandboxID string
	Key
}

// A BatchWriter stores many batches in one transaction. On Postgres it reads their rows
// ahead, and writes their counts, in a few statements for all.
type BatchWriter struct {
	tx        Tx
	proposals map[Access][]*Proposal
	stored    map[*Proposal]Proposal // as the database has each, but for its counts
	counted   map[*Proposal]struct{}
	batches   map[Sender]Batch
	unsaved   map[Sender]struct{}
}

// LockSandboxes locks and returns the sandboxes with some names. It skips a name that does not exist.
func (t Tx) LockSandboxes(names []string) (locked []Sandbox, err error) {
	if t.isPostgres {
		return all(t, (*Sandbox).columns, `SELECT `+sandboxColumns+` FROM sandboxes
			WHERE name = ANY($1) ORDER BY name FOR NO KEY UPDATE`, names)
	}
	for _, name := range names { // a writer has the whole database
		sandbox, err := t.Sandbox(ByName(name))
		if err == nil {
			locked = append(locked, sandbox)
		} else if !errors.Is(err, ErrNotFound) {
			return nil, err
		}
	}
	return locked, nil
}

// NewBatchWriter reads ahead the proposals of some accesses and the last batches of some senders.
// Their sandboxes must be locked.
func (t Tx) NewBatchWriter(accesses []Access, senders []Sender) (*BatchWriter, error) {
	w := &BatchWriter{
		tx: t, proposals: map[Access][]*Proposal{}, stored: map[*Proposal]Proposal{}, counted: map[*Proposal]struct{}{},
		batches: map[Sender]Batch{}, unsaved: map[Sender]struct{}{},
	}
	if !t.isPostgres {
		return w, nil
	}
	for _, access := range accesses {
		w.proposals[access] = nil
	}
	accesses = slices.Collect(maps.Keys(w.proposals))
	proposals, err := all(t, scanProposal,
		`SELECT found.* FROM unnest($1::text[], $2::text[], $3::text[]) AS wanted (s, k, a),
		LATERAL (`+selectProposals+`WHERE kind = k AND access_key = a AND sandbox_id || '' = s OFFSET 0) found`,
		column(accesses, func(a Access) string { return a.SandboxID }),
		column(accesses, func(a Access) string { return string(a.Kind) }),
		column(accesses, Access.text))
	if err != nil {
		return nil, err
	}
	slices.SortFunc(proposals, func(a, b *Proposal) int { return cmp.Compare(a.DraftVersion, b.DraftVersion) })
	for _, proposal := range proposals {
		w.remember(proposal)
	}
	return w, w.readBatches(senders)
}

func (w *BatchWriter) readBatches(senders []Sender) error {
	type row struct {
		Sender
		Batch
	}
	rows, err := all(w.tx, func(r *row) []any { return []any{&r.SandboxID, &r.ID, &r.Number, into(&r.Response)} },
		`SELECT s, a, batch_number, response FROM unnest($1::text[], $2::text[]) AS wanted (s, a),
		LATERAL (SELECT * FROM batches WHERE sandbox_id = s AND sender_id = a OFFSET 0) found`,
		column(senders, func(s Sender) string { return s.SandboxID }), column(senders, func(s Sender) string { return s.ID }))
	for _, sender := range senders {
		w.batches[sender] = Batch{}
	}
	for _, r := range rows {
		w.batches[r.Sender] = r.Batch
	}
	return err
}

func column[Row, Value any](rows []Row, of func(Row) Value) []Value {
	values := make([]Value, len(rows))
	for i, row := range rows {
		values[i] = of(row)
	}
	return values
}

// remember caches a proposal as the newest of its key.
func (w *BatchWriter) remember(c *Proposal) {
	access := Access{c.SandboxID, c.Key}
	w.proposals[access] = slices.Concat([]*Proposal{c}, w.proposals[access])
	w.stored[c] = withoutCounts(c)
}

// ProposalsWithKey returns the proposals about one access, newest first.
// They are cached, so a later call sees changes to them.
func (w *BatchWriter) ProposalsWithKey(sandboxID string, key Key) ([]*Proposal, error) {
	access := Access{sandboxID, key}
	if _, known := w.proposals[access]; !known {
		proposals, err := w.tx.ProposalsWithKey(sandboxID, key)
		if err != nil {
			return nil, err
		}
		for _, proposal := range slices.Backward(proposals) {
			w.remember(proposal)
		}
	}
	return w.proposals[access], nil
}

// InsertProposal adds a proposal to the database and to the cache.
func (w *BatchWriter) InsertProposal(c *Proposal) error {
	w.remember(c)
	return w.tx.InsertProposal(c)
}

// SaveEvidence writes what a submission has changed about a proposal.
// On Postgres, a change of only the counts waits for Flush.
func (w *BatchWriter) SaveEvidence(c *Proposal) error {
	now := withoutCounts(c)
	if w.tx.isPostgres && reflect.DeepEqual(now, w.stored[c]) {
		w.counted[c] = struct{}{}
		return nil
	}
	w.stored[c] = now
	return w.tx.SaveEvidence(c)
}

// withoutCounts returns a copy of a proposal, less the fields that Flush writes.
func withoutCounts(c *Proposal) Proposal {
	rest := *c
	rest.Hits, rest.FirstSeenMs, rest.LastSeenMs, rest.Confidence = 0, 0, 0, 0
	return rest
}

// LastBatch returns a sender's last batch.
func (w *BatchWriter) LastBatch(sender Sender) (Batch, error) {
	if batch, known := w.batches[sender]; known {
		return batch, nil
	}
	batch, err := one(w.tx, func(b *Batch) []any { return []any{&b.Number, into(&b.Response)} },
		`SELECT batch_number, response FROM batches WHERE sandbox_id = $1 AND sender_id = $2`, sender.SandboxID, sender.ID)
	if errors.Is(err, ErrNotFound) {
		return Batch{}, nil
	}
	return batch, err
}

// SaveBatch replaces a sender's last batch, once it is flushed.
func (w *BatchWriter) SaveBatch(sender Sender, b Batch) {
	w.batches[sender], w.unsaved[sender] = b, struct{}{}
}

const (
	insertBatch  = `INSERT INTO batches (sandbox_id, sender_id, batch_number, response, updated_at_ms) `
	replaceBatch = ` ON CONFLICT (sandbox_id, sender_id) DO UPDATE
		SET batch_number = excluded.batch_number, response = excluded.response, updated_at_ms = excluded.updated_at_ms`
)

// Flush writes the batches and counts that have been held back.
func (w *BatchWriter) Flush(nowMs int64) error {
	if w.tx.isPostgres {
		return w.flushArrays(nowMs)
	}
	for sender := range w.unsaved {
		batch := w.batches[sender]
		err := w.tx.exec(insertBatch+`VALUES ($1, $2, $3, $4, $5)`+replaceBatch,
			sender.SandboxID, sender.ID, batch.Number, wire{batch.Response}, nowMs)
		if err != nil {
			return err
		}
	}
	return nil
}

// flushArrays writes everything in one statement, which takes an array for each column.
func (w *BatchWriter) flushArrays(nowMs int64) error {
	senders, proposals := slices.Collect(maps.Keys(w.unsaved)), slices.Collect(maps.Keys(w.counted))
	var responses [][]byte
	for _, sender := range senders {
		encoded, err := proto.MarshalOptions{}.MarshalAppend([]byte{}, w.batches[sender].Response)
		if err != nil {
			return err
		}
		responses = append(responses, encoded)
	}
	return w.tx.exec(`WITH counted AS (UPDATE draft_policy_chunks
			SET hit_count = hits, first_seen_ms = first, last_seen_ms = last, confidence = sure
			FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::bigint[], $5::real[])
				AS counts (chunk, hits, first, last, sure)
			WHERE id = chunk COLLATE "C" AND id = ANY($1))
		`+insertBatch+`SELECT *, $10::bigint FROM unnest($6::text[], $7::text[], $8::bigint[], $9::bytea[])`+replaceBatch,
		column(proposals, func(c *Proposal) string { return c.ID }),
		column(proposals, func(c *Proposal) int64 { return c.Hits }),
		column(proposals, func(c *Proposal) int64 { return c.FirstSeenMs }),
		column(proposals, func(c *Proposal) int64 { return c.LastSeenMs }),
		column(proposals, func(c *Proposal) float32 { return c.Confidence }),
		column(senders, func(s Sender) string { return s.SandboxID }), column(senders, func(s Sender) string { return s.ID }),
		column(senders, func(s Sender) int64 { return w.batches[s].Number }), responses, nowMs)
}

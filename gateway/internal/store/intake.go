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

// An Intake takes many submissions in one transaction. On Postgres it reads their rows
// ahead, and writes their counts, in a few statements for all.
type Intake struct {
	tx      Tx
	chunks  map[Access][]*Chunk
	stored  map[*Chunk]Chunk // as the database has each, but for its counts
	counted map[*Chunk]struct{}
	batches map[Sender]Batch
	unsaved map[Sender]struct{}
}

// LockSandboxes returns those of the names that exist.
func (t Tx) LockSandboxes(names []string) (locked []Sandbox, err error) {
	if t.isPostgres {
		return all(t, (*Sandbox).columns, `SELECT `+sandboxColumns+` FROM sandboxes WHERE name = ANY($1) ORDER BY name FOR NO KEY UPDATE`, names)
	}
	for _, name := range names { // a writer has the whole database
		if sandbox, err := t.Sandbox(ByName(name)); err == nil {
			locked = append(locked, sandbox)
		} else if !errors.Is(err, ErrNotFound) {
			return nil, err
		}
	}
	return locked, nil
}

// Intake takes what it will be asked for, in sandboxes that are locked.
func (t Tx) Intake(accesses []Access, senders []Sender) (*Intake, error) {
	in := &Intake{t, map[Access][]*Chunk{}, map[*Chunk]Chunk{}, map[*Chunk]struct{}{}, map[Sender]Batch{}, map[Sender]struct{}{}}
	if !t.isPostgres {
		return in, nil
	}
	for _, access := range accesses {
		in.chunks[access] = nil
	}
	accesses = slices.Collect(maps.Keys(in.chunks))
	chunks, err := all(t, scanChunk, `SELECT found.* FROM unnest($1::text[], $2::text[], $3::text[]) AS wanted (s, k, a),
		LATERAL (`+selectChunks+`WHERE kind = k AND access_key = a AND sandbox_id || '' = s OFFSET 0) found`,
		column(accesses, func(a Access) string { return a.SandboxID }),
		column(accesses, func(a Access) string { return string(a.Kind) }),
		column(accesses, Access.text))
	if err != nil {
		return nil, err
	}
	slices.SortFunc(chunks, func(a, b *Chunk) int { return cmp.Compare(a.DraftVersion, b.DraftVersion) })
	for _, chunk := range chunks {
		in.remember(chunk)
	}
	return in, in.readBatches(senders)
}

func (in *Intake) readBatches(senders []Sender) error {
	type row struct {
		Sender
		Batch
	}
	rows, err := all(in.tx, func(r *row) []any { return []any{&r.SandboxID, &r.ID, &r.Number, into(&r.Response)} },
		`SELECT s, a, batch_number, response FROM unnest($1::text[], $2::text[]) AS wanted (s, a),
		LATERAL (SELECT * FROM batches WHERE sandbox_id = s AND sender_id = a OFFSET 0) found`,
		column(senders, func(s Sender) string { return s.SandboxID }), column(senders, func(s Sender) string { return s.ID }))
	for _, sender := range senders {
		in.batches[sender] = Batch{}
	}
	for _, r := range rows {
		in.batches[r.Sender] = r.Batch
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

// remember takes the newest chunk of its key.
func (in *Intake) remember(c *Chunk) {
	access := Access{c.SandboxID, c.Key}
	in.chunks[access], in.stored[c] = slices.Insert(slices.Clone(in.chunks[access]), 0, c), withoutCounts(c)
}

// ChunksWithKey is like Tx's. Each call returns the same chunks, with what has been changed in them.
func (in *Intake) ChunksWithKey(sandboxID string, key Key) ([]*Chunk, error) {
	access := Access{sandboxID, key}
	if _, known := in.chunks[access]; !known {
		chunks, err := in.tx.ChunksWithKey(sandboxID, key)
		if err != nil {
			return nil, err
		}
		for _, chunk := range slices.Backward(chunks) {
			in.remember(chunk)
		}
	}
	return in.chunks[access], nil
}

// InsertChunk is like Tx's.
func (in *Intake) InsertChunk(c *Chunk) error {
	in.remember(c)
	return in.tx.InsertChunk(c)
}

// SaveEvidence is like Tx's. On Postgres, a change of only the counts waits for Flush.
func (in *Intake) SaveEvidence(c *Chunk) error {
	now := withoutCounts(c)
	if in.tx.isPostgres && reflect.DeepEqual(now, in.stored[c]) {
		in.counted[c] = struct{}{}
		return nil
	}
	in.stored[c] = now
	return in.tx.SaveEvidence(c)
}

// withoutCounts returns a copy of a chunk, less the fields that Flush writes.
func withoutCounts(c *Chunk) Chunk {
	rest := *c
	rest.Hits, rest.FirstSeenMs, rest.LastSeenMs, rest.Confidence = 0, 0, 0, 0
	return rest
}

// LastBatch returns a sender's last batch.
func (in *Intake) LastBatch(sender Sender) (Batch, error) {
	if batch, known := in.batches[sender]; known {
		return batch, nil
	}
	batch, err := one(in.tx, func(b *Batch) []any { return []any{&b.Number, into(&b.Response)} },
		`SELECT batch_number, response FROM batches WHERE sandbox_id = $1 AND sender_id = $2`, sender.SandboxID, sender.ID)
	if errors.Is(err, ErrNotFound) {
		return Batch{}, nil
	}
	return batch, err
}

// SaveBatch replaces a sender's last batch, once it is flushed.
func (in *Intake) SaveBatch(sender Sender, b Batch) {
	in.batches[sender], in.unsaved[sender] = b, struct{}{}
}

const (
	insertBatch  = `INSERT INTO batches (sandbox_id, sender_id, batch_number, response, updated_at_ms) `
	replaceBatch = ` ON CONFLICT (sandbox_id, sender_id) DO UPDATE
		SET batch_number = excluded.batch_number, response = excluded.response, updated_at_ms = excluded.updated_at_ms`
)

// Flush writes what has been held back.
func (in *Intake) Flush(nowMs int64) (err error) {
	senders, chunks := slices.Collect(maps.Keys(in.unsaved)), slices.Collect(maps.Keys(in.counted))
	if !in.tx.isPostgres {
		for _, s := range senders {
			err = cmp.Or(err, in.tx.exec(insertBatch+`VALUES ($1, $2, $3, $4, $5)`+replaceBatch, s.SandboxID, s.ID, in.batches[s].Number, wire{in.batches[s].Response}, nowMs))
		}
		return err
	}
	responses := column(senders, func(s Sender) []byte {
		encoded, encodeErr := proto.MarshalOptions{}.MarshalAppend([]byte{}, in.batches[s].Response)
		err = cmp.Or(err, encodeErr)
		return encoded
	})
	return cmp.Or(err, in.tx.exec(`WITH counted AS (UPDATE draft_policy_chunks
			SET hit_count = hits, first_seen_ms = first, last_seen_ms = last, confidence = sure
			FROM unnest($1::text[], $2::bigint[], $3::bigint[], $4::bigint[], $5::real[]) AS counts (chunk, hits, first, last, sure)
			WHERE id = chunk COLLATE "C" AND id = ANY($1))
		`+insertBatch+`SELECT *, $10::bigint FROM unnest($6::text[], $7::text[], $8::bigint[], $9::bytea[])`+replaceBatch,
		column(chunks, func(c *Chunk) string { return c.ID }), column(chunks, func(c *Chunk) int64 { return c.Hits }),
		column(chunks, func(c *Chunk) int64 { return c.FirstSeenMs }), column(chunks, func(c *Chunk) int64 { return c.LastSeenMs }),
		column(chunks, func(c *Chunk) float32 { return c.Confidence }),
		column(senders, func(s Sender) string { return s.SandboxID }), column(senders, func(s Sender) string { return s.ID }),
		column(senders, func(s Sender) int64 { return in.batches[s].Number }), responses, nowMs))
}

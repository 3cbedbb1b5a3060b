-- +goose Up
-- A digest of the GraphQL, JSON-RPC, MCP or WebSocket operation that a proposal is about, or empty.
-- Each operation has a proposal of its own, beside the others for its host, port and program.
ALTER TABLE draft_policy_chunks ADD COLUMN operation TEXT NOT NULL DEFAULT '';
ALTER TABLE user_decisions ADD COLUMN operation TEXT NOT NULL DEFAULT '';
DROP INDEX idx_draft_chunks_denial;
CREATE UNIQUE INDEX idx_draft_chunks_denial ON draft_policy_chunks (sandbox_id, kind, access_key, operation)
    WHERE origin = 'denial' AND supersedes_chunk_id = '';
DROP INDEX idx_draft_chunks_pending_follow_up;
CREATE UNIQUE INDEX idx_draft_chunks_pending_follow_up ON draft_policy_chunks (supersedes_chunk_id, operation)
    WHERE supersedes_chunk_id <> '' AND status = 'pending';

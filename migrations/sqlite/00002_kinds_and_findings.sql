-- +goose Up
-- A JSON list of {code, severity, text}, or empty. A security note that is not in it counts as a warning.
ALTER TABLE draft_policy_chunks ADD COLUMN findings TEXT NOT NULL DEFAULT '';

-- The request rules come from the policy's other programs, and are kept within the base policy's.
ALTER TABLE draft_policy_chunks ADD COLUMN inherited BOOLEAN NOT NULL DEFAULT FALSE;
-- Of a decided chunk, only the rationale tells that. One that was put in audit has no validation result.
UPDATE draft_policy_chunks SET inherited = TRUE
WHERE origin IN ('denial', 'suggested') AND NOT edited AND denial_stage IN ('', 'connect', 'forward', 'socket', 'ssrf')
    AND rationale NOT LIKE '%, only %'
    AND (status = 'pending'
        OR (validation_result <> '' AND rationale LIKE '%under the request rules that the policy already has%'));

-- The rule as it was granted, since an inherited one may be narrowed later.
ALTER TABLE grants ADD COLUMN granted_rule BLOB;
UPDATE grants SET granted_rule = (SELECT proposed_rule FROM draft_policy_chunks WHERE id = grants.chunk_id);

-- A proposal is keyed by its kind, and by that kind's key as one text. For the network it is "HOST PORT PROGRAM".
ALTER TABLE draft_policy_chunks ADD COLUMN kind TEXT NOT NULL DEFAULT 'network';
ALTER TABLE draft_policy_chunks ADD COLUMN access_key TEXT NOT NULL DEFAULT '';
UPDATE draft_policy_chunks SET access_key = host || ' ' || port || ' ' || "binary";
DROP INDEX idx_draft_chunks_endpoint;
CREATE UNIQUE INDEX idx_draft_chunks_denial ON draft_policy_chunks (sandbox_id, kind, access_key)
    WHERE origin = 'denial' AND supersedes_chunk_id = '';
-- Look-ups by key write the sandbox as this expression, so that no index that starts with the sandbox fits them.
DROP INDEX idx_draft_chunks_key;
CREATE INDEX idx_draft_chunks_key ON draft_policy_chunks (access_key, kind, (sandbox_id || ''));

-- Lists are read a page at a time, in the order of draft_version.
CREATE INDEX idx_draft_chunks_order ON draft_policy_chunks (sandbox_id, draft_version);
DROP INDEX idx_draft_chunks_status;
CREATE INDEX idx_draft_chunks_status ON draft_policy_chunks (sandbox_id, status, draft_version);
DROP INDEX idx_draft_chunks_unchecked;
CREATE INDEX idx_draft_chunks_unchecked ON draft_policy_chunks (sandbox_id, draft_version) WHERE NOT host_checked;

-- The name is part of proposed_rule.
ALTER TABLE draft_policy_chunks DROP COLUMN rule_name;

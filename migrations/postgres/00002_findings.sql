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
ALTER TABLE grants ADD COLUMN granted_rule BYTEA;
UPDATE grants SET granted_rule = (SELECT proposed_rule FROM draft_policy_chunks WHERE id = grants.chunk_id);

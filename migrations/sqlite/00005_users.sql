-- +goose Up
-- Whose decisions for all sandboxes a sandbox takes, and their version when it last took them. Empty for nobody's.
ALTER TABLE sandboxes ADD COLUMN user_key TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN user_version INTEGER NOT NULL DEFAULT 0;
-- The user's own policy file, and the hash under which base_policies has it. The hash is empty for none.
ALTER TABLE sandboxes ADD COLUMN layer_file TEXT NOT NULL DEFAULT '';
ALTER TABLE sandboxes ADD COLUMN layer_hash TEXT NOT NULL DEFAULT '';
ALTER TABLE policy_revisions ADD COLUMN layer_hash TEXT NOT NULL DEFAULT '';
CREATE INDEX idx_sandboxes_user ON sandboxes (user_key);

-- The chunk was last decided for all of its user's sandboxes.
ALTER TABLE draft_policy_chunks ADD COLUMN everywhere BOOLEAN NOT NULL DEFAULT FALSE;

-- The version grows with each change of a user's rows in user_decisions.
CREATE TABLE users (
    user_key TEXT PRIMARY KEY,
    version  INTEGER NOT NULL
);

-- What each of a user's sandboxes gets a copy of. The ids of the copies start with the id here.
CREATE TABLE user_decisions (
    user_key            TEXT NOT NULL,
    id                  TEXT NOT NULL,
    supersedes_chunk_id TEXT NOT NULL,
    -- The user's version when it was last decided.
    version             INTEGER NOT NULL,
    status              TEXT NOT NULL,
    expires_at_ms       INTEGER NOT NULL,
    origin              TEXT NOT NULL,
    kind                TEXT NOT NULL,
    host                TEXT NOT NULL,
    port                INTEGER NOT NULL,
    "binary"            TEXT NOT NULL,
    file_access         TEXT NOT NULL,
    file_path           TEXT NOT NULL,
    file_program        TEXT NOT NULL,
    proposed_rule       BLOB NOT NULL,
    edited              BOOLEAN NOT NULL,
    inherited           BOOLEAN NOT NULL,
    rationale           TEXT NOT NULL,
    security_notes      TEXT NOT NULL,
    findings            TEXT NOT NULL,
    group_title         TEXT NOT NULL,
    PRIMARY KEY (user_key, id)
);

-- The presets and projects' policy files that have been put to a user. The scope is a sandbox's id, or a user's key.
CREATE TABLE offers (
    scope       TEXT NOT NULL,
    name        TEXT NOT NULL,
    digest      TEXT NOT NULL,
    group_title TEXT NOT NULL,
    pending     BOOLEAN NOT NULL,
    PRIMARY KEY (scope, name, digest)
);

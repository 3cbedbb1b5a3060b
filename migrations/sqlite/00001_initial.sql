-- +goose Up
CREATE TABLE sandboxes (
    id               TEXT PRIMARY KEY,
    name             TEXT NOT NULL UNIQUE,
    -- The key of the place that the sandbox was made for, if any.
    home             TEXT UNIQUE,
    directory        TEXT NOT NULL,
    -- A HostSockets message.
    sockets          BLOB,
    owner_uid        INTEGER NOT NULL,
    resource_version INTEGER NOT NULL,
    draft_version    INTEGER NOT NULL,
    policy_version   INTEGER NOT NULL,
    policy_hash      TEXT NOT NULL,
    loaded_version   INTEGER NOT NULL,
    refusals_version INTEGER NOT NULL,
    created_at_ms    INTEGER NOT NULL,
    last_used_ms     INTEGER NOT NULL
);
CREATE INDEX idx_sandboxes_last_used ON sandboxes (last_used_ms);

CREATE TABLE sandbox_uses (
    sandbox_id   TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    place        TEXT NOT NULL,
    owner_uid    INTEGER NOT NULL,
    last_used_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, place)
);
CREATE INDEX idx_sandbox_uses_place ON sandbox_uses (place);

CREATE TABLE draft_policy_chunks (
    id                  TEXT PRIMARY KEY,
    sandbox_id          TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    draft_version       INTEGER NOT NULL,
    status              TEXT NOT NULL CHECK (status IN ('pending', 'approved', 'rejected')),
    origin              TEXT NOT NULL,
    supersedes_chunk_id TEXT NOT NULL,
    rule_name           TEXT NOT NULL,
    proposed_rule       BLOB NOT NULL,
    rationale           TEXT NOT NULL,
    security_notes      TEXT NOT NULL,
    confidence          REAL NOT NULL,
    host                TEXT NOT NULL,
    port                INTEGER NOT NULL,
    "binary"            TEXT NOT NULL,
    -- Paths, each ended by a NUL byte.
    ancestors           BLOB NOT NULL,
    common_ancestors    BLOB NOT NULL,
    denial_stage        TEXT NOT NULL,
    hit_count           INTEGER NOT NULL,
    first_seen_ms       INTEGER NOT NULL,
    last_seen_ms        INTEGER NOT NULL,
    created_at_ms       INTEGER NOT NULL,
    decided_at_ms       INTEGER NOT NULL,
    rejection_reason    TEXT NOT NULL,
    ended_with_parent   BOOLEAN NOT NULL,
    -- The sandbox's draft_version when the rule last changed.
    rule_version        INTEGER NOT NULL,
    edited              BOOLEAN NOT NULL,
    expires_at_ms       INTEGER NOT NULL,
    expired             BOOLEAN NOT NULL,
    host_checked        BOOLEAN NOT NULL,
    validation_result   TEXT NOT NULL,
    model_text          TEXT NOT NULL,
    group_title         TEXT NOT NULL,
    -- The sandbox's draft_version when it joined its group, if that was after it was made.
    group_version       INTEGER NOT NULL
);
CREATE UNIQUE INDEX idx_draft_chunks_endpoint ON draft_policy_chunks (sandbox_id, host, port, "binary")
    WHERE origin = 'denial' AND supersedes_chunk_id = '';
CREATE UNIQUE INDEX idx_draft_chunks_pending_follow_up ON draft_policy_chunks (supersedes_chunk_id)
    WHERE supersedes_chunk_id <> '' AND status = 'pending';
-- The queries spell the sandbox so, lest a planner without statistics take the next index.
CREATE INDEX idx_draft_chunks_key ON draft_policy_chunks (host, port, "binary", (sandbox_id || ''));
CREATE INDEX idx_draft_chunks_status ON draft_policy_chunks (sandbox_id, status);
CREATE INDEX idx_draft_chunks_unchecked ON draft_policy_chunks (sandbox_id) WHERE NOT host_checked;
CREATE INDEX idx_draft_chunks_expiry ON draft_policy_chunks (expires_at_ms) WHERE status = 'approved' AND expires_at_ms > 0;

CREATE TABLE base_policies (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    hash       TEXT NOT NULL,
    policy     BLOB NOT NULL,
    PRIMARY KEY (sandbox_id, hash)
);

-- A revision is a base and the grants in force. Its policy is not stored, or every
-- approval would copy all the earlier ones.
CREATE TABLE policy_revisions (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    version       INTEGER NOT NULL,
    policy_hash   TEXT NOT NULL,
    base_hash     TEXT NOT NULL,
    load_error    TEXT NOT NULL,
    created_at_ms INTEGER NOT NULL,
    loaded_at_ms  INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, version)
);

-- A chunk is in force from from_version up to, but not in, until_version.
CREATE TABLE grants (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    chunk_id      TEXT NOT NULL,
    from_version  INTEGER NOT NULL,
    expires_at_ms INTEGER NOT NULL,
    until_version INTEGER
);
CREATE INDEX idx_grants_sandbox ON grants (sandbox_id);
CREATE UNIQUE INDEX idx_grants_open ON grants (chunk_id) WHERE until_version IS NULL;

CREATE TABLE history (
    id           INTEGER PRIMARY KEY,
    sandbox_id   TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    timestamp_ms INTEGER NOT NULL,
    event_type   TEXT NOT NULL,
    chunk_id     TEXT NOT NULL,
    actor        TEXT NOT NULL,
    description  TEXT NOT NULL
);
CREATE INDEX idx_history_sandbox ON history (sandbox_id, id);

-- Each sender's last batch, so that a repeat gets the same answer and counts nothing.
CREATE TABLE batches (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    sender_id     TEXT NOT NULL,
    batch_number  INTEGER NOT NULL,
    response      BLOB NOT NULL,
    updated_at_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, sender_id)
);

-- The highest version that each agent has reported on.
CREATE TABLE acknowledgements (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    agent_id      TEXT NOT NULL,
    version       INTEGER NOT NULL,
    refusals_version INTEGER NOT NULL,
    load_error    TEXT NOT NULL,
    updated_at_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, agent_id)
);

-- The draft_version at which each reviewer last saw a chunk, or with an empty id all pending ones.
CREATE TABLE showings (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    actor         TEXT NOT NULL,
    chunk_id      TEXT NOT NULL,
    draft_version INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, actor, chunk_id)
);

-- The connections that each agent holds until a chunk is decided.
CREATE TABLE holds (
    sandbox_id  TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    agent_id    TEXT NOT NULL,
    chunk_id    TEXT NOT NULL,
    connections INTEGER NOT NULL,
    until_ms    INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, agent_id, chunk_id)
);

-- The agents that run a sandbox. gateway_id is empty since the stream was lost.
CREATE TABLE watchers (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    agent_id   TEXT NOT NULL,
    host       TEXT NOT NULL,
    gateway_id TEXT NOT NULL,
    stream_id  TEXT NOT NULL,
    since_ms   INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, agent_id)
);

-- When each gateway that has watchers last gave a sign of life.
CREATE TABLE gateways (
    id         TEXT PRIMARY KEY,
    seen_at_ms INTEGER NOT NULL
);

CREATE TABLE tokens (
    -- The SHA-256 of the token, in hex.
    hash          TEXT PRIMARY KEY,
    name          TEXT NOT NULL,
    role          TEXT NOT NULL,
    -- Patterns, each ended by a NUL byte.
    sandboxes     BLOB NOT NULL,
    created_by    TEXT NOT NULL,
    created_at_ms INTEGER NOT NULL,
    expires_at_ms INTEGER NOT NULL,
    revoked_at_ms INTEGER NOT NULL
);
CREATE UNIQUE INDEX idx_tokens_name ON tokens (name) WHERE revoked_at_ms = 0;
CREATE INDEX idx_tokens_revoked ON tokens (revoked_at_ms) WHERE revoked_at_ms > 0;

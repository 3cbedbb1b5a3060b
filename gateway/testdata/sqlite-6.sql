BEGIN TRANSACTION;
CREATE TABLE acknowledgements (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    agent_id      TEXT NOT NULL,
    version       INTEGER NOT NULL,
    refusals_version INTEGER NOT NULL,
    load_error    TEXT NOT NULL,
    updated_at_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, agent_id)
);
INSERT INTO "acknowledgements" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','agent',2,4294967295,'',1798692927423);
CREATE TABLE base_policies (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    hash       TEXT NOT NULL,
    policy     BLOB NOT NULL,
    PRIMARY KEY (sandbox_id, hash)
);
INSERT INTO "base_policies" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','fae67bfab203f53143727106b122bdb8d71521b1f286a71d87cacff06bc08a94',X'0801');
INSERT INTO "base_policies" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae',X'08012A360A0462617365122E0A046261736512150A0C626173652E6578616D706C6510BB034A02BB031A0F0A0D2F7573722F62696E2F6375726C');
CREATE TABLE batches (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    sender_id     TEXT NOT NULL,
    batch_number  INTEGER NOT NULL,
    response      BLOB NOT NULL,
    updated_at_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, sender_id)
);
INSERT INTO "batches" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','agent',7,X'0801222462616662306238612D313734622D346535302D393866342D396262633961363433393737A206310A2462616662306238612D313734622D346535302D393866342D396262633961363433393737120770656E64696E672001',1798692927417);
CREATE TABLE deleted_sandboxes (
    id            TEXT PRIMARY KEY,
    deleted_at_ms INTEGER NOT NULL
);
CREATE TABLE draft_policy_chunks (
    id                  TEXT PRIMARY KEY,
    sandbox_id          TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    draft_version       INTEGER NOT NULL,
    status              TEXT NOT NULL CHECK (status IN ('pending', 'approved', 'rejected')),
    origin              TEXT NOT NULL,
    supersedes_chunk_id TEXT NOT NULL,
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
, findings TEXT NOT NULL DEFAULT '', inherited BOOLEAN NOT NULL DEFAULT FALSE, kind TEXT NOT NULL DEFAULT 'network', access_key TEXT NOT NULL DEFAULT '', file_path TEXT NOT NULL DEFAULT '', file_access TEXT NOT NULL DEFAULT '', file_program TEXT NOT NULL DEFAULT '', everywhere BOOLEAN NOT NULL DEFAULT FALSE, operation TEXT NOT NULL DEFAULT '');
INSERT INTO "draft_policy_chunks" VALUES('a13c8596-35fd-4839-b695-fd1f7ee30eac','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1,'approved','denial','',X'0A14616C6C6F775F64625F6578616D706C655F343433121D0A0A64622E6578616D706C6510BB03420831302E302E302E314A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','allowed_ips opens a private, internal address.',4.49999988079071044921e-01,'db.example',443,'/usr/bin/curl',X'',X'','ssrf',1,1798692927405,1798692927405,1798692927405,1798692927407,'',0,1,0,0,0,0,'','','',0,'[{"code":"private_address","severity":"notice","text":"allowed_ips opens a private, internal address."}]',0,'network','db.example 443 /usr/bin/curl','','','',0,'');
INSERT INTO "draft_policy_chunks" VALUES('288f15a3-c596-4d8a-aab3-7f300181626b','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',2,'pending','denial','a13c8596-35fd-4839-b695-fd1f7ee30eac',X'0A14616C6C6F775F64625F6578616D706C655F34343312270A0A64622E6578616D706C6510BB03420831302E302E302E31420831302E302E302E324A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','allowed_ips opens a private, internal address.',4.49999988079071044921e-01,'db.example',443,'/usr/bin/curl',X'',X'','ssrf',1,1798692927409,1798692927409,1798692927409,0,'',0,2,0,0,0,1,'','','',0,'[{"code":"private_address","severity":"notice","text":"allowed_ips opens a private, internal address."}]',0,'network','db.example 443 /usr/bin/curl','','','',0,'');
INSERT INTO "draft_policy_chunks" VALUES('5c6840dd-4172-4a90-8290-61c0a4d354c7','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',3,'rejected','denial','',X'0A15616C6C6F775F6170695F6578616D706C655F34343312330A0B6170692E6578616D706C6510BB031A04726573742A07656E666F7263653A0E0A0C0A0347455412052F76312F2A4A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','',6.49999976158142089843e-01,'api.example',443,'/usr/bin/curl',X'',X'','l7',1,1798692927410,1798692927410,1798692927411,1798692927414,'',0,3,0,0,0,1,'','','',0,'',0,'network','api.example 443 /usr/bin/curl','','','',0,'');
INSERT INTO "draft_policy_chunks" VALUES('d4c6a681-768f-4ae3-985b-69c8d85802b2','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',4,'pending','offer','',X'0A17616C6C6F775F2A5F6578616D706C655F636F6D5F34343312160A0D2A2E6578616D706C652E636F6D10BB034A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','The host is a wildcard, which covers names that were never seen.',6.49999976158142089843e-01,'*.example.com',443,'/usr/bin/curl',X'',X'','connect',0,1798692927415,1798692927415,1798692927416,0,'',0,4,0,0,0,1,'','','',0,'[{"code":"wildcard_host","severity":"warning","text":"The host is a wildcard, which covers names that were never seen."}]',0,'network','*.example.com 443 /usr/bin/curl','','','',0,'');
INSERT INTO "draft_policy_chunks" VALUES('bafb0b8a-174b-4e50-98f4-9bbc9a643977','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',5,'pending','denial','',X'0A19616C6C6F775F70656E64696E675F6578616D706C655F34343312180A0F70656E64696E672E6578616D706C6510BB034A02BB031A120A102F7573722F62696E2F707974686F6E33','It was denied.','',6.49999976158142089843e-01,'pending.example',443,'/usr/bin/python3',X'2F7573722F62696E2F6261736800',X'2F7573722F62696E2F6261736800','connect',1,1798692927416,1798692927416,1798692927417,0,'',0,5,0,0,0,1,'','It''s pip.','pip',0,'',1,'network','pending.example 443 /usr/bin/python3','','','',0,'');
INSERT INTO "draft_policy_chunks" VALUES('ecd33a0c-68d0-4d10-928f-22ceb8b75582','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',6,'approved','flag','',X'','The caller of a run asked for it.','',1.0,'',0,'',X'',X'','',0,0,0,1798692927419,1798692927419,'',0,6,0,0,0,1,'','','',0,'',0,'file','write /srv/é','/srv/é','write','',0,'');
INSERT INTO "draft_policy_chunks" VALUES('bf855a2a-77a1-4419-be5f-dfe86cbd5bb1','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',7,'approved','flag','',X'','The caller of a run asked for it.','',1.0,'',0,'',X'',X'','',0,0,0,1798692927419,1798692927419,'',0,7,0,0,0,1,'','','',0,'',0,'file','hide /src/.env','/src/.env','hide','',0,'');
INSERT INTO "draft_policy_chunks" VALUES('79e3cf03-3ef0-4601-a043-0291783aa815','aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',8,'rejected','denial','',X'','','',0.5,'',0,'',X'',X'','file',1,1798692927421,1798692927421,1798692927421,1798692927422,'',0,8,0,0,0,1,'','','',0,'',0,'socket','write /run/docker.sock','/run/docker.sock','write','/usr/bin/python3',0,'');
CREATE TABLE gateways (
    id         TEXT PRIMARY KEY,
    seen_at_ms INTEGER NOT NULL
);
CREATE TABLE goose_db_version (
		id INTEGER PRIMARY KEY AUTOINCREMENT,
		version_id INTEGER NOT NULL,
		is_applied INTEGER NOT NULL,
		tstamp TIMESTAMP DEFAULT (datetime('now'))
	);
INSERT INTO "goose_db_version" VALUES(1,0,1,'2026-12-31 04:55:27');
INSERT INTO "goose_db_version" VALUES(2,1,1,'2026-12-31 04:55:27');
INSERT INTO "goose_db_version" VALUES(3,2,1,'2026-12-31 04:55:27');
INSERT INTO "goose_db_version" VALUES(4,3,1,'2026-12-31 04:55:27');
INSERT INTO "goose_db_version" VALUES(5,4,1,'2026-12-31 04:55:27');
INSERT INTO "goose_db_version" VALUES(6,5,1,'2026-12-31 04:55:27');
INSERT INTO "goose_db_version" VALUES(7,6,1,'2026-12-31 04:55:27');
CREATE TABLE grants (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    chunk_id      TEXT NOT NULL,
    from_version  INTEGER NOT NULL,
    expires_at_ms INTEGER NOT NULL,
    until_version INTEGER
, granted_rule BLOB);
INSERT INTO "grants" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','a13c8596-35fd-4839-b695-fd1f7ee30eac',3,0,NULL,X'0A14616C6C6F775F64625F6578616D706C655F343433121D0A0A64622E6578616D706C6510BB03420831302E302E302E314A02BB031A0F0A0D2F7573722F62696E2F6375726C');
INSERT INTO "grants" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','5c6840dd-4172-4a90-8290-61c0a4d354c7',4,0,5,X'0A15616C6C6F775F6170695F6578616D706C655F34343312330A0B6170692E6578616D706C6510BB031A04726573742A07656E666F7263653A0E0A0C0A0347455412052F76312F2A4A02BB031A0F0A0D2F7573722F62696E2F6375726C');
INSERT INTO "grants" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','ecd33a0c-68d0-4d10-928f-22ceb8b75582',6,0,NULL,X'');
INSERT INTO "grants" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','bf855a2a-77a1-4419-be5f-dfe86cbd5bb1',6,0,NULL,X'');
CREATE TABLE history (
    id           INTEGER PRIMARY KEY,
    sandbox_id   TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    timestamp_ms INTEGER NOT NULL,
    event_type   TEXT NOT NULL,
    chunk_id     TEXT NOT NULL,
    actor        TEXT NOT NULL,
    description  TEXT NOT NULL
);
INSERT INTO "history" VALUES(1,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927402,'policy_set','','root','base policy with 1 rule; policy version 2');
INSERT INTO "history" VALUES(2,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927405,'proposed','a13c8596-35fd-4839-b695-fd1f7ee30eac','root','db.example:443 for /usr/bin/curl');
INSERT INTO "history" VALUES(3,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927407,'approved','a13c8596-35fd-4839-b695-fd1f7ee30eac','root','db.example:443 for /usr/bin/curl');
INSERT INTO "history" VALUES(4,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927409,'proposed','288f15a3-c596-4d8a-aab3-7f300181626b','root','db.example:443 for /usr/bin/curl, as a follow-up of a13c8596');
INSERT INTO "history" VALUES(5,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927411,'proposed','5c6840dd-4172-4a90-8290-61c0a4d354c7','root','api.example:443 for /usr/bin/curl, only GET /v1/*');
INSERT INTO "history" VALUES(6,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927412,'approved','5c6840dd-4172-4a90-8290-61c0a4d354c7','root','api.example:443 for /usr/bin/curl, only GET /v1/*');
INSERT INTO "history" VALUES(7,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927414,'revoked','5c6840dd-4172-4a90-8290-61c0a4d354c7','root','api.example:443 for /usr/bin/curl, only GET /v1/*');
INSERT INTO "history" VALUES(8,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927416,'proposed','d4c6a681-768f-4ae3-985b-69c8d85802b2','root','*.example.com:443 for /usr/bin/curl');
INSERT INTO "history" VALUES(9,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927417,'proposed','bafb0b8a-174b-4e50-98f4-9bbc9a643977','root','pending.example:443 for /usr/bin/python3');
INSERT INTO "history" VALUES(10,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927419,'approved','ecd33a0c-68d0-4d10-928f-22ceb8b75582','root','writing /srv/é');
INSERT INTO "history" VALUES(11,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927419,'approved','bf855a2a-77a1-4419-be5f-dfe86cbd5bb1','root','hiding /src/.env');
INSERT INTO "history" VALUES(12,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927421,'proposed','79e3cf03-3ef0-4601-a043-0291783aa815','root','the socket /run/docker.sock');
INSERT INTO "history" VALUES(13,'aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1798692927422,'rejected','79e3cf03-3ef0-4601-a043-0291783aa815','root','the socket /run/docker.sock');
CREATE TABLE holds (
    sandbox_id  TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    agent_id    TEXT NOT NULL,
    chunk_id    TEXT NOT NULL,
    connections INTEGER NOT NULL,
    until_ms    INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, agent_id, chunk_id)
);
CREATE TABLE offers (
    scope       TEXT NOT NULL,
    name        TEXT NOT NULL,
    digest      TEXT NOT NULL,
    group_title TEXT NOT NULL,
    pending     BOOLEAN NOT NULL,
    PRIMARY KEY (scope, name, digest)
);
CREATE TABLE policy_revisions (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    version       INTEGER NOT NULL,
    policy_hash   TEXT NOT NULL,
    base_hash     TEXT NOT NULL,
    load_error    TEXT NOT NULL,
    created_at_ms INTEGER NOT NULL,
    loaded_at_ms  INTEGER NOT NULL, layer_hash TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (sandbox_id, version)
);
INSERT INTO "policy_revisions" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',1,'fae67bfab203f53143727106b122bdb8d71521b1f286a71d87cacff06bc08a94','fae67bfab203f53143727106b122bdb8d71521b1f286a71d87cacff06bc08a94','',1798692927401,0,'');
INSERT INTO "policy_revisions" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',2,'709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798692927402,1798692927423,'');
INSERT INTO "policy_revisions" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',3,'acb01d5415fc5cb24943f1a15b1c7bea81edc068942c2442858aec278dc9c912','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798692927407,0,'');
INSERT INTO "policy_revisions" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',4,'a8f61cdf28d20fd75cdc7c685defe418bba6d0166510bf2b7ff914b58172f02d','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798692927412,0,'');
INSERT INTO "policy_revisions" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',5,'acb01d5415fc5cb24943f1a15b1c7bea81edc068942c2442858aec278dc9c912','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798692927414,0,'');
INSERT INTO "policy_revisions" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55',6,'3b05090959bd14a7f564c36b0adf93d6bec9ad34d09c11d3ba2673899d2b13e8','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798692927419,0,'');
CREATE TABLE sandbox_uses (
    sandbox_id   TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    place        TEXT NOT NULL,
    owner_uid    INTEGER NOT NULL,
    last_used_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, place)
);
INSERT INTO "sandbox_uses" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','388998447a91011cea02fe4b40dcfe7fc7046aa70abe0465adc75b57bef56834',0,1798692927419);
INSERT INTO "sandbox_uses" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','7191ca6cb9a95d1a81e8d828f87079bd286ba7f476aea9ff17b65701448e894e',0,1798692927404);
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
, user_key TEXT NOT NULL DEFAULT '', user_version INTEGER NOT NULL DEFAULT 0, layer_file TEXT NOT NULL DEFAULT '', layer_hash TEXT NOT NULL DEFAULT '');
INSERT INTO "sandboxes" VALUES('aed50444-c4a2-4b7f-8d3a-e8ecea66bb55','box',NULL,'/src/é',X'1001',0,9,8,6,'3b05090959bd14a7f564c36b0adf93d6bec9ad34d09c11d3ba2673899d2b13e8',2,3,1798692927401,1798692927419,'uid 0',0,'','');
CREATE TABLE showings (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    actor         TEXT NOT NULL,
    chunk_id      TEXT NOT NULL,
    draft_version INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, actor, chunk_id)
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
INSERT INTO "tokens" VALUES('586a041ebd842c6ce503e96d46355289ba8c02076afda03fcac8dfd96282a37d','runners','agent',X'63692D2A00626F7800','root',1798692927424,0,0);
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
    group_title         TEXT NOT NULL, operation TEXT NOT NULL DEFAULT '',
    PRIMARY KEY (user_key, id)
);
CREATE TABLE users (
    user_key TEXT PRIMARY KEY,
    version  INTEGER NOT NULL
);
CREATE TABLE watchers (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    agent_id   TEXT NOT NULL,
    host       TEXT NOT NULL,
    gateway_id TEXT NOT NULL,
    stream_id  TEXT NOT NULL,
    since_ms   INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, agent_id)
);
CREATE INDEX idx_sandboxes_last_used ON sandboxes (last_used_ms);
CREATE INDEX idx_sandbox_uses_place ON sandbox_uses (place);
CREATE INDEX idx_draft_chunks_expiry ON draft_policy_chunks (expires_at_ms) WHERE status = 'approved' AND expires_at_ms > 0;
CREATE INDEX idx_grants_sandbox ON grants (sandbox_id);
CREATE UNIQUE INDEX idx_grants_open ON grants (chunk_id) WHERE until_version IS NULL;
CREATE INDEX idx_history_sandbox ON history (sandbox_id, id);
CREATE UNIQUE INDEX idx_tokens_name ON tokens (name) WHERE revoked_at_ms = 0;
CREATE INDEX idx_tokens_revoked ON tokens (revoked_at_ms) WHERE revoked_at_ms > 0;
CREATE INDEX idx_draft_chunks_key ON draft_policy_chunks (access_key, kind, (sandbox_id || ''));
CREATE INDEX idx_draft_chunks_order ON draft_policy_chunks (sandbox_id, draft_version);
CREATE INDEX idx_draft_chunks_status ON draft_policy_chunks (sandbox_id, status, draft_version);
CREATE INDEX idx_draft_chunks_unchecked ON draft_policy_chunks (sandbox_id, draft_version) WHERE NOT host_checked;
CREATE INDEX idx_deleted_sandboxes_time ON deleted_sandboxes (deleted_at_ms);
CREATE INDEX idx_sandboxes_user ON sandboxes (user_key);
CREATE UNIQUE INDEX idx_draft_chunks_denial ON draft_policy_chunks (sandbox_id, kind, access_key, operation)
    WHERE origin = 'denial' AND supersedes_chunk_id = '';
CREATE UNIQUE INDEX idx_draft_chunks_pending_follow_up ON draft_policy_chunks (supersedes_chunk_id, operation)
    WHERE supersedes_chunk_id <> '' AND status = 'pending';
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('goose_db_version',7);
COMMIT;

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
INSERT INTO "acknowledgements" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','agent',2,4294967295,'',1798562566314);
CREATE TABLE base_policies (
    sandbox_id TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    hash       TEXT NOT NULL,
    policy     BLOB NOT NULL,
    PRIMARY KEY (sandbox_id, hash)
);
INSERT INTO "base_policies" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','fae67bfab203f53143727106b122bdb8d71521b1f286a71d87cacff06bc08a94',X'0801');
INSERT INTO "base_policies" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae',X'08012A360A0462617365122E0A046261736512150A0C626173652E6578616D706C6510BB034A02BB031A0F0A0D2F7573722F62696E2F6375726C');
CREATE TABLE batches (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    sender_id     TEXT NOT NULL,
    batch_number  INTEGER NOT NULL,
    response      BLOB NOT NULL,
    updated_at_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, sender_id)
);
INSERT INTO "batches" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','agent',7,X'0801222433323831613162612D633366662D343939312D396337352D316237343332303662343437A206310A2433323831613162612D633366662D343939312D396337352D316237343332303662343437120770656E64696E672001',1798562566305);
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
, findings TEXT NOT NULL DEFAULT '', inherited BOOLEAN NOT NULL DEFAULT FALSE, kind TEXT NOT NULL DEFAULT 'network', access_key TEXT NOT NULL DEFAULT '', file_path TEXT NOT NULL DEFAULT '', file_access TEXT NOT NULL DEFAULT '', file_program TEXT NOT NULL DEFAULT '');
INSERT INTO "draft_policy_chunks" VALUES('fa74e4a1-c565-41b2-8a43-ddc4d06dce26','453613ca-2dee-4d99-a386-f700b8fa8ebc',1,'approved','denial','',X'0A14616C6C6F775F64625F6578616D706C655F343433121D0A0A64622E6578616D706C6510BB03420831302E302E302E314A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','allowed_ips opens a private, internal address.',4.49999988079071044921e-01,'db.example',443,'/usr/bin/curl',X'',X'','ssrf',1,1798562566289,1798562566289,1798562566290,1798562566291,'',0,1,0,0,0,0,'','','',0,'[{"code":"private_address","severity":"notice","text":"allowed_ips opens a private, internal address."}]',0,'network','db.example 443 /usr/bin/curl','','','');
INSERT INTO "draft_policy_chunks" VALUES('f444b6d8-a63d-4d5e-b1c2-9295be7b8880','453613ca-2dee-4d99-a386-f700b8fa8ebc',2,'pending','denial','fa74e4a1-c565-41b2-8a43-ddc4d06dce26',X'0A14616C6C6F775F64625F6578616D706C655F34343312270A0A64622E6578616D706C6510BB03420831302E302E302E31420831302E302E302E324A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','allowed_ips opens a private, internal address.',4.49999988079071044921e-01,'db.example',443,'/usr/bin/curl',X'',X'','ssrf',1,1798562566293,1798562566293,1798562566294,0,'',0,2,0,0,0,1,'','','',0,'[{"code":"private_address","severity":"notice","text":"allowed_ips opens a private, internal address."}]',0,'network','db.example 443 /usr/bin/curl','','','');
INSERT INTO "draft_policy_chunks" VALUES('e25a5efd-8d47-49e1-916c-e2e4886a714c','453613ca-2dee-4d99-a386-f700b8fa8ebc',3,'rejected','denial','',X'0A15616C6C6F775F6170695F6578616D706C655F34343312330A0B6170692E6578616D706C6510BB031A04726573742A07656E666F7263653A0E0A0C0A0347455412052F76312F2A4A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','',6.49999976158142089843e-01,'api.example',443,'/usr/bin/curl',X'',X'','l7',1,1798562566297,1798562566297,1798562566297,1798562566300,'',0,3,0,0,0,1,'','','',0,'',0,'network','api.example 443 /usr/bin/curl','','','');
INSERT INTO "draft_policy_chunks" VALUES('fb8a10d7-ec7c-471e-99d4-b80280bb38b6','453613ca-2dee-4d99-a386-f700b8fa8ebc',4,'pending','offer','',X'0A17616C6C6F775F2A5F6578616D706C655F636F6D5F34343312160A0D2A2E6578616D706C652E636F6D10BB034A02BB031A0F0A0D2F7573722F62696E2F6375726C','It was denied.','The host is a wildcard, which covers names that were never seen.',6.49999976158142089843e-01,'*.example.com',443,'/usr/bin/curl',X'',X'','connect',0,1798562566302,1798562566302,1798562566303,0,'',0,4,0,0,0,1,'','','',0,'[{"code":"wildcard_host","severity":"warning","text":"The host is a wildcard, which covers names that were never seen."}]',0,'network','*.example.com 443 /usr/bin/curl','','','');
INSERT INTO "draft_policy_chunks" VALUES('3281a1ba-c3ff-4991-9c75-1b743206b447','453613ca-2dee-4d99-a386-f700b8fa8ebc',5,'pending','denial','',X'0A19616C6C6F775F70656E64696E675F6578616D706C655F34343312180A0F70656E64696E672E6578616D706C6510BB034A02BB031A120A102F7573722F62696E2F707974686F6E33','It was denied.','',6.49999976158142089843e-01,'pending.example',443,'/usr/bin/python3',X'2F7573722F62696E2F6261736800',X'2F7573722F62696E2F6261736800','connect',1,1798562566304,1798562566304,1798562566304,0,'',0,5,0,0,0,1,'','It''s pip.','pip',0,'',1,'network','pending.example 443 /usr/bin/python3','','','');
INSERT INTO "draft_policy_chunks" VALUES('fc6c7013-c335-469f-a8b9-27148f483e3d','453613ca-2dee-4d99-a386-f700b8fa8ebc',6,'approved','flag','',X'','The caller of a run asked for it.','',1.0,'',0,'',X'',X'','',0,0,0,1798562566307,1798562566307,'',0,6,0,0,0,1,'','','',0,'',0,'file','write /srv/é','/srv/é','write','');
INSERT INTO "draft_policy_chunks" VALUES('15334c71-7447-4718-acb2-ed0c6db2160f','453613ca-2dee-4d99-a386-f700b8fa8ebc',7,'approved','flag','',X'','The caller of a run asked for it.','',1.0,'',0,'',X'',X'','',0,0,0,1798562566307,1798562566307,'',0,7,0,0,0,1,'','','',0,'',0,'file','hide /src/.env','/src/.env','hide','');
INSERT INTO "draft_policy_chunks" VALUES('7b993fe8-fbf5-4710-96dd-32c5b021b2c0','453613ca-2dee-4d99-a386-f700b8fa8ebc',8,'rejected','denial','',X'','','',0.5,'',0,'',X'',X'','file',1,1798562566310,1798562566310,1798562566310,1798562566312,'',0,8,0,0,0,1,'','','',0,'',0,'socket','write /run/docker.sock','/run/docker.sock','write','/usr/bin/python3');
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
INSERT INTO "goose_db_version" VALUES(1,0,1,'2026-12-29 16:42:46');
INSERT INTO "goose_db_version" VALUES(2,1,1,'2026-12-29 16:42:46');
INSERT INTO "goose_db_version" VALUES(3,2,1,'2026-12-29 16:42:46');
INSERT INTO "goose_db_version" VALUES(4,3,1,'2026-12-29 16:42:46');
CREATE TABLE grants (
    sandbox_id    TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    chunk_id      TEXT NOT NULL,
    from_version  INTEGER NOT NULL,
    expires_at_ms INTEGER NOT NULL,
    until_version INTEGER
, granted_rule BLOB);
INSERT INTO "grants" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','fa74e4a1-c565-41b2-8a43-ddc4d06dce26',3,0,NULL,X'0A14616C6C6F775F64625F6578616D706C655F343433121D0A0A64622E6578616D706C6510BB03420831302E302E302E314A02BB031A0F0A0D2F7573722F62696E2F6375726C');
INSERT INTO "grants" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','e25a5efd-8d47-49e1-916c-e2e4886a714c',4,0,5,X'0A15616C6C6F775F6170695F6578616D706C655F34343312330A0B6170692E6578616D706C6510BB031A04726573742A07656E666F7263653A0E0A0C0A0347455412052F76312F2A4A02BB031A0F0A0D2F7573722F62696E2F6375726C');
INSERT INTO "grants" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','fc6c7013-c335-469f-a8b9-27148f483e3d',6,0,NULL,X'');
INSERT INTO "grants" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','15334c71-7447-4718-acb2-ed0c6db2160f',6,0,NULL,X'');
CREATE TABLE history (
    id           INTEGER PRIMARY KEY,
    sandbox_id   TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    timestamp_ms INTEGER NOT NULL,
    event_type   TEXT NOT NULL,
    chunk_id     TEXT NOT NULL,
    actor        TEXT NOT NULL,
    description  TEXT NOT NULL
);
INSERT INTO "history" VALUES(1,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566286,'policy_set','','root','base policy with 1 rule; policy version 2');
INSERT INTO "history" VALUES(2,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566290,'proposed','fa74e4a1-c565-41b2-8a43-ddc4d06dce26','root','db.example:443 for /usr/bin/curl');
INSERT INTO "history" VALUES(3,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566291,'approved','fa74e4a1-c565-41b2-8a43-ddc4d06dce26','root','db.example:443 for /usr/bin/curl');
INSERT INTO "history" VALUES(4,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566294,'proposed','f444b6d8-a63d-4d5e-b1c2-9295be7b8880','root','db.example:443 for /usr/bin/curl, as a follow-up of fa74e4a1');
INSERT INTO "history" VALUES(5,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566297,'proposed','e25a5efd-8d47-49e1-916c-e2e4886a714c','root','api.example:443 for /usr/bin/curl, only GET /v1/*');
INSERT INTO "history" VALUES(6,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566298,'approved','e25a5efd-8d47-49e1-916c-e2e4886a714c','root','api.example:443 for /usr/bin/curl, only GET /v1/*');
INSERT INTO "history" VALUES(7,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566300,'revoked','e25a5efd-8d47-49e1-916c-e2e4886a714c','root','api.example:443 for /usr/bin/curl, only GET /v1/*');
INSERT INTO "history" VALUES(8,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566303,'proposed','fb8a10d7-ec7c-471e-99d4-b80280bb38b6','root','*.example.com:443 for /usr/bin/curl');
INSERT INTO "history" VALUES(9,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566304,'proposed','3281a1ba-c3ff-4991-9c75-1b743206b447','root','pending.example:443 for /usr/bin/python3');
INSERT INTO "history" VALUES(10,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566307,'approved','fc6c7013-c335-469f-a8b9-27148f483e3d','root','writing /srv/é');
INSERT INTO "history" VALUES(11,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566307,'approved','15334c71-7447-4718-acb2-ed0c6db2160f','root','hiding /src/.env');
INSERT INTO "history" VALUES(12,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566310,'proposed','7b993fe8-fbf5-4710-96dd-32c5b021b2c0','root','the socket /run/docker.sock');
INSERT INTO "history" VALUES(13,'453613ca-2dee-4d99-a386-f700b8fa8ebc',1798562566312,'rejected','7b993fe8-fbf5-4710-96dd-32c5b021b2c0','root','the socket /run/docker.sock');
CREATE TABLE holds (
    sandbox_id  TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    agent_id    TEXT NOT NULL,
    chunk_id    TEXT NOT NULL,
    connections INTEGER NOT NULL,
    until_ms    INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, agent_id, chunk_id)
);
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
INSERT INTO "policy_revisions" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc',1,'fae67bfab203f53143727106b122bdb8d71521b1f286a71d87cacff06bc08a94','fae67bfab203f53143727106b122bdb8d71521b1f286a71d87cacff06bc08a94','',1798562566284,0);
INSERT INTO "policy_revisions" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc',2,'709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798562566286,1798562566314);
INSERT INTO "policy_revisions" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc',3,'acb01d5415fc5cb24943f1a15b1c7bea81edc068942c2442858aec278dc9c912','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798562566291,0);
INSERT INTO "policy_revisions" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc',4,'a8f61cdf28d20fd75cdc7c685defe418bba6d0166510bf2b7ff914b58172f02d','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798562566298,0);
INSERT INTO "policy_revisions" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc',5,'acb01d5415fc5cb24943f1a15b1c7bea81edc068942c2442858aec278dc9c912','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798562566300,0);
INSERT INTO "policy_revisions" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc',6,'3b05090959bd14a7f564c36b0adf93d6bec9ad34d09c11d3ba2673899d2b13e8','709fda07d54af03750ac33a10853092dd0763468e3069848710a0b86360db0ae','',1798562566307,0);
CREATE TABLE sandbox_uses (
    sandbox_id   TEXT NOT NULL REFERENCES sandboxes ON DELETE CASCADE,
    place        TEXT NOT NULL,
    owner_uid    INTEGER NOT NULL,
    last_used_ms INTEGER NOT NULL,
    PRIMARY KEY (sandbox_id, place)
);
INSERT INTO "sandbox_uses" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','388998447a91011cea02fe4b40dcfe7fc7046aa70abe0465adc75b57bef56834',0,1798562566307);
INSERT INTO "sandbox_uses" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','7191ca6cb9a95d1a81e8d828f87079bd286ba7f476aea9ff17b65701448e894e',0,1798562566288);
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
INSERT INTO "sandboxes" VALUES('453613ca-2dee-4d99-a386-f700b8fa8ebc','box',NULL,'/src/é',X'1001',0,9,8,6,'3b05090959bd14a7f564c36b0adf93d6bec9ad34d09c11d3ba2673899d2b13e8',2,3,1798562566284,1798562566307);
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
INSERT INTO "tokens" VALUES('be3f2d33df44606920caa44785a6c45d264af9c79d503c6ac8f9fac80fdcb043','runners','agent',X'63692D2A00626F7800','root',1798562566314,0,0);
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
CREATE UNIQUE INDEX idx_draft_chunks_pending_follow_up ON draft_policy_chunks (supersedes_chunk_id)
    WHERE supersedes_chunk_id <> '' AND status = 'pending';
CREATE INDEX idx_draft_chunks_expiry ON draft_policy_chunks (expires_at_ms) WHERE status = 'approved' AND expires_at_ms > 0;
CREATE INDEX idx_grants_sandbox ON grants (sandbox_id);
CREATE UNIQUE INDEX idx_grants_open ON grants (chunk_id) WHERE until_version IS NULL;
CREATE INDEX idx_history_sandbox ON history (sandbox_id, id);
CREATE UNIQUE INDEX idx_tokens_name ON tokens (name) WHERE revoked_at_ms = 0;
CREATE INDEX idx_tokens_revoked ON tokens (revoked_at_ms) WHERE revoked_at_ms > 0;
CREATE UNIQUE INDEX idx_draft_chunks_denial ON draft_policy_chunks (sandbox_id, kind, access_key)
    WHERE origin = 'denial' AND supersedes_chunk_id = '';
CREATE INDEX idx_draft_chunks_key ON draft_policy_chunks (access_key, kind, (sandbox_id || ''));
CREATE INDEX idx_draft_chunks_order ON draft_policy_chunks (sandbox_id, draft_version);
CREATE INDEX idx_draft_chunks_status ON draft_policy_chunks (sandbox_id, status, draft_version);
CREATE INDEX idx_draft_chunks_unchecked ON draft_policy_chunks (sandbox_id, draft_version) WHERE NOT host_checked;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('goose_db_version',4);
COMMIT;

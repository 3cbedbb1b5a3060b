-- +goose Up
-- An agent removes a sandbox's private copies only if its id is here. That it is missing from sandboxes
-- proves nothing, since the agent may have been pointed at another database.
CREATE TABLE deleted_sandboxes (
    id            TEXT PRIMARY KEY,
    deleted_at_ms BIGINT NOT NULL
);
CREATE INDEX idx_deleted_sandboxes_time ON deleted_sandboxes (deleted_at_ms);

-- +goose Up
-- The key of a proposal for a file or a socket. Its access_key is "ACCESS PATH".
ALTER TABLE draft_policy_chunks ADD COLUMN file_path TEXT NOT NULL DEFAULT '';
ALTER TABLE draft_policy_chunks ADD COLUMN file_access TEXT NOT NULL DEFAULT '';
-- The program that was first refused it. Unlike "binary", it is no part of the key.
ALTER TABLE draft_policy_chunks ADD COLUMN file_program TEXT NOT NULL DEFAULT '';

-- An ended session never expires, or its id would get a new budget.
ALTER TABLE sessions ADD COLUMN ended INTEGER NOT NULL DEFAULT 0;
UPDATE sessions SET ended = 1 WHERE json_valid(workflow) AND workflow ->> 'ended';
DROP INDEX sessions_by_expiry;
CREATE INDEX sessions_by_expiry ON sessions (expires_at) WHERE NOT ended;

-- A refusal is part of no session's state and is never repeated, and its request may be unread.
ALTER TABLE decisions ALTER COLUMN session_key DROP NOT NULL;
ALTER TABLE decisions ALTER COLUMN fingerprint DROP NOT NULL;
ALTER TABLE decisions ALTER COLUMN call_id DROP NOT NULL;

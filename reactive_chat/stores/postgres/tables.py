"""The tables of a `PostgresStore`, and their format version."""

VERSION = 1

CHECK_VERSION = f"""
DO $$ DECLARE stored integer := (SELECT version FROM store_version); BEGIN
    IF stored IS DISTINCT FROM {VERSION} THEN
        RAISE 'The tables have format version %%; expected version {VERSION}', stored;
    END IF;
END $$"""

CREATE_TABLES = f"""
CREATE TABLE store_version AS SELECT {VERSION} AS version;

CREATE TABLE history_turns (
    conversation_id text, position bigint GENERATED ALWAYS AS IDENTITY,
    created_at timestamptz NOT NULL DEFAULT now(), data json, raw_data bytea, raw_conversation_id bytea,
    PRIMARY KEY (conversation_id, position));
-- Memory rewrites a running turn for each tool call, and the default method would double that cost.
DO $$ BEGIN EXECUTE 'ALTER TABLE history_turns ALTER data SET COMPRESSION lz4';
EXCEPTION WHEN feature_not_supported OR syntax_error THEN NULL; END $$;

CREATE TABLE ledger_accounts (
    period_key text, key text, used bigint NOT NULL, data json, raw_data bytea,
    PRIMARY KEY (period_key, key));
CREATE TABLE ledger_reservations (
    period_key text, key text, entry_id text, data json, raw_data bytea,
    PRIMARY KEY (period_key, key, entry_id), FOREIGN KEY (period_key, key) REFERENCES ledger_accounts
    ON DELETE CASCADE);

CREATE TABLE cached_responses (key text PRIMARY KEY, expires_at timestamptz, data json, raw_data bytea);
CREATE INDEX ON cached_responses (expires_at);

CREATE TABLE runs (
    id text PRIMARY KEY, position bigint GENERATED ALWAYS AS IDENTITY, key text, idempotency_key text,
    status text NOT NULL, entry_count integer NOT NULL DEFAULT 0, command_count integer NOT NULL DEFAULT 0,
    created_at timestamptz NOT NULL DEFAULT now(), deadline timestamptz NOT NULL,
    lease_timeout interval NOT NULL, retention interval NOT NULL, earliest_deletion timestamptz NOT NULL,
    data json, raw_data bytea, error json, raw_error bytea);
CREATE INDEX ON runs (key, position);
-- An index on `deadline` would have to be updated by every append.
CREATE INDEX ON runs (earliest_deletion);
CREATE TABLE run_entries (
    run_id text REFERENCES runs ON DELETE CASCADE, position integer, data json, raw_data bytea,
    PRIMARY KEY (run_id, position));
CREATE TABLE run_commands (
    run_id text REFERENCES runs ON DELETE CASCADE, position integer, data json, raw_data bytea,
    PRIMARY KEY (run_id, position))"""

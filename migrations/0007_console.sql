-- Additive: Slipway 0.1 still starts on this schema, and leaves these tables alone.

-- A browser that has signed in with a token. It is worth no more than that token is at each request.
CREATE TABLE console_sessions (
    hash       bytea PRIMARY KEY, -- SHA-256 of the cookie
    token_hash bytea NOT NULL REFERENCES tokens ON DELETE CASCADE,
    expires_at timestamptz NOT NULL
);
CREATE INDEX console_sessions_by_token ON console_sessions (token_hash, expires_at);

-- The sums of the bills that were noted in one span of time.
CREATE TABLE cost_samples (
    cluster  text NOT NULL REFERENCES clusters,
    seconds  integer NOT NULL,
    start    timestamptz NOT NULL,
    bills    integer NOT NULL,
    sums     bytea NOT NULL, -- slipway.v1.CostSample
    PRIMARY KEY (cluster, seconds, start)
);

-- The last attempts of each run. Nothing is decided by them.
CREATE TABLE attempts (
    cluster     text NOT NULL,
    revision_id text NOT NULL,
    check_name  text NOT NULL,
    generation  bigint NOT NULL,
    number      bigint NOT NULL,
    passed      boolean NOT NULL,
    message     text NOT NULL,
    ended_at    timestamptz NOT NULL,
    PRIMARY KEY (cluster, revision_id, check_name, generation, number),
    FOREIGN KEY (cluster, revision_id) REFERENCES revisions ON DELETE CASCADE
);

CREATE INDEX history_by_age ON history (cluster, updated_at);

-- Additive: Slipway 0.1 still starts on this schema, and leaves these tables alone.

-- How each Notifier's deliveries are going. A row goes with its Notifier.
CREATE TABLE receivers (
    cluster      text NOT NULL,
    kind         text NOT NULL DEFAULT 'Notifier',
    name         text NOT NULL,
    -- The spec's version at the last try. A later one ends the pause.
    version      bigint NOT NULL DEFAULT 0,
    paused_until timestamptz NOT NULL DEFAULT 'epoch',
    -- One replica sends at a time, so that messages keep their order.
    claim        bigint NOT NULL DEFAULT 0,
    claimed_until timestamptz NOT NULL DEFAULT 'epoch',
    failures     bigint NOT NULL DEFAULT 0,
    failure      text NOT NULL DEFAULT '',
    dropped      bigint NOT NULL DEFAULT 0,
    drop_reason  text NOT NULL DEFAULT '',
    dropped_at   timestamptz NOT NULL DEFAULT 'epoch',
    delivered_at timestamptz,
    PRIMARY KEY (cluster, name),
    FOREIGN KEY (cluster, kind, name) REFERENCES resources ON DELETE CASCADE
);

-- Written in the transaction of the change that it tells of.
CREATE TABLE outbox (
    serial     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    cluster    text NOT NULL,
    receiver   text NOT NULL,
    event      jsonb NOT NULL,
    created_at timestamptz NOT NULL DEFAULT now(),
    FOREIGN KEY (cluster, receiver) REFERENCES receivers ON DELETE CASCADE
);
CREATE INDEX outbox_by_receiver ON outbox (cluster, receiver, serial);

-- The subjects that have had an alert lately, so that each is announced once.
CREATE TABLE alerted_subjects (
    cluster    text NOT NULL REFERENCES clusters,
    subject    text NOT NULL,
    first_seen timestamptz NOT NULL,
    last_seen  timestamptz NOT NULL,
    announced  boolean NOT NULL DEFAULT false,
    PRIMARY KEY (cluster, subject)
);

-- Additive: Slipway 0.1 still starts on this schema, and leaves these columns and tables alone.

-- A slipway.v1.Revision with the fields that have no column of their own, and with
-- `revocations` as it was when it was written.
ALTER TABLE revisions ADD COLUMN record bytea NOT NULL DEFAULT '';
-- Whether any owner has pods of it, or a preflight. NULL in a row that Slipway 0.1 made.
ALTER TABLE revisions ADD COLUMN present boolean;

CREATE TABLE enforcements (
    cluster   text NOT NULL REFERENCES clusters,
    namespace text NOT NULL,
    record    bytea NOT NULL, -- slipway.v1.Enforcement
    PRIMARY KEY (cluster, namespace)
);

-- Verdicts given by image before any pod showed it. An empty workload or version matches any.
CREATE TABLE early_image_verdicts (
    cluster    text NOT NULL REFERENCES clusters,
    namespace  text NOT NULL,
    workload   text NOT NULL,
    version    text NOT NULL,
    image      text NOT NULL,
    check_name text NOT NULL,
    state      text NOT NULL,
    message    text NOT NULL,
    decided_by text NOT NULL,
    decided_at timestamptz NOT NULL,
    serial     bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY
);
CREATE INDEX early_image_verdicts_by_namespace ON early_image_verdicts (cluster, namespace);

-- Additive: Slipway 0.1 still starts on this schema, and leaves these columns alone.
ALTER TABLE revisions ADD COLUMN app text NOT NULL DEFAULT '';
CREATE INDEX revisions_by_app ON revisions (cluster, namespace, app, serial) WHERE app <> '';

-- The revision whose run stands for this one, under `per: app`.
ALTER TABLE runs ADD COLUMN lead text NOT NULL DEFAULT '';
CREATE INDEX runs_by_lead ON runs (cluster, lead, check_name) WHERE lead <> '';

-- An owner that has pods of the revision still needs a release, whether or not another has had one.
ALTER TABLE revisions ADD COLUMN awaits_release boolean NOT NULL DEFAULT false;

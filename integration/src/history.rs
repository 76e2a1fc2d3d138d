//! Gives a store a long past.

use prost::Message;
use slipway_api::pb;
use slipway_core::gate::{Grant, Identity, Revision};

use crate::postgres::Postgres;

/// Adds released revisions of uniquely named pods to the cluster `default`, one for each second before
/// now. It bypasses the log, so only an agent that starts from nothing will see them.
pub fn add_old_revisions(postgres: &Postgres, namespace: &str, check: &str, count: usize) {
    let now = jiff::Timestamp::now();
    let mut model = Revision::new("default", Identity::default(), now);
    let mut grant = Grant::default();
    grant.owner = "Pod".into();
    grant.release.checks = [check.to_owned()].into();
    grant.release.is_adoption = true;
    model.grant(&grant, now).unwrap();
    let owners = pb::Revision::from(&model).owners;
    let record = pb::Revision { owners, released_by_owner: true, ..Default::default() }.encode_to_vec();
    let record = hex::encode(record);
    postgres.query(&format!(
        "INSERT INTO clusters (name) VALUES ('default') ON CONFLICT DO NOTHING;
         WITH old AS (
             INSERT INTO revisions (cluster, id, namespace, workload, version, images, traceparent, created_at, seen_at,
                                    released_at, revocations, record, present, one_off)
             SELECT 'default', md5(n::text), '{namespace}', 'build-' || n, 'b' || n, ARRAY['registry.example.com/ci:b' || n],
                    '', at, at, at, 0, '\\x{record}', false, true
             FROM generate_series(1, {count}) n, LATERAL (SELECT now() - ({count} - n) * interval '1 second' AS at) past
             RETURNING id, created_at)
         INSERT INTO runs SELECT 'default', id, '{check}', 'Passed', 'Required', 'approved', 1, 1, 0, 1, created_at, created_at, 'ci'
         FROM old;
         ANALYZE"
    ));
}

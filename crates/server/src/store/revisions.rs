//! Revisions and their runs.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use jiff_sqlx::ToSqlx;
use prost::Message;
use slipway_api::json::word;
use slipway_api::pb::{self, change::Change};
use slipway_core::gate::{
    AGENT, Identity, ImageName, Revision, RevisionFilter, Run, RunRole, RunState, base_name, tag_and_digest,
};
use slipway_core::notify::News;
use sqlx::PgConnection;

use super::{SqlTime, Store, Writer, counter};
use crate::error::Result;
use crate::page::Page;

const READ_AT_ONCE: i64 = 2000;
/// The newest revisions with an image's tag or digest that are looked at.
const MAX_WITH_IMAGE: i64 = 200;

/// Those of a `RevisionRow`.
macro_rules! columns {
    () => {
        "id, serial, namespace, workload, version, images, traceparent, created_at, released_at, revocations, record"
    };
}

#[derive(sqlx::FromRow)]
struct RevisionRow {
    id: String,
    serial: i64,
    namespace: String,
    workload: String,
    version: String,
    images: Vec<String>,
    traceparent: String,
    created_at: SqlTime,
    released_at: Option<SqlTime>,
    revocations: i64,
    record: Vec<u8>,
}

impl RevisionRow {
    fn with_runs(self, runs: BTreeMap<String, Run>) -> Result<Revision> {
        let mut record = Revision::from(pb::Revision::decode(self.record.as_slice())?);
        let revocations = counter(self.revocations);
        // Slipway 0.1 revokes without touching the record, and may have run since it was written.
        if record.revocations != revocations {
            record.is_released_by_owner = false;
            record.released_until = None;
            for owner in record.owners.values_mut() {
                owner.take_back_releases();
            }
        }
        Ok(Revision {
            id: self.id,
            identity: Identity {
                namespace: self.namespace,
                workload: self.workload,
                version: self.version,
                images: self.images,
            },
            traceparent: self.traceparent,
            created_at: self.created_at.to_jiff(),
            released_at: self.released_at.map(SqlTime::to_jiff),
            revocations,
            runs,
            ..record
        })
    }
}

/// The fields that have no column of their own.
fn record_of(revision: &Revision) -> Vec<u8> {
    let whole = pb::Revision::from(revision);
    let record = pb::Revision {
        revocations: whole.revocations,
        template: whole.template,
        image: whole.image,
        owners: whole.owners,
        released_by_owner: whole.released_by_owner,
        released_until: whole.released_until,
        app: whole.app,
        app_version: whole.app_version,
        ..Default::default()
    };
    record.encode_to_vec()
}

#[derive(sqlx::FromRow)]
struct RunRow {
    revision_id: String,
    check_name: String,
    state: String,
    role: String,
    message: String,
    generation: i64,
    attempts: i64,
    failures: i64,
    consecutive_passes: i64,
    started_at: Option<SqlTime>,
    finished_at: Option<SqlTime>,
    decided_by: String,
    lead: String,
}

/// A state from a later version holds the pod.
pub(super) fn state(word: &str) -> RunState {
    word.parse().unwrap_or(RunState::Error)
}

/// The revisions that `filter` matches, newest first, each with its serial number.
async fn select(
    connection: &mut PgConnection,
    filter: &pb::ListRevisionsRequest,
    before: i64,
    limit: i64,
) -> Result<Vec<(i64, Revision)>> {
    let rows: Vec<RevisionRow> = sqlx::query_as(concat!(
        "SELECT ",
        columns!(),
        " FROM revisions
         WHERE cluster = $1 AND ($2 = '' OR namespace = $2) AND ($3 = '' OR workload = $3) AND ($4 = '' OR version = $4)
           AND ($5 = '' OR id = $5) AND serial < $8
           AND ($6 = '' AND $7::text IS NULL OR EXISTS (
               SELECT FROM runs WHERE runs.cluster = $1 AND revision_id = id AND $6 IN ('', check_name) AND state = coalesce($7, state)))
         ORDER BY serial DESC LIMIT $9"
    ))
    .bind(&filter.cluster)
    .bind(&filter.namespace)
    .bind(&filter.workload)
    .bind(&filter.version)
    .bind(&filter.revision_id)
    .bind(&filter.check)
    .bind((filter.state != 0).then(|| word("RunState", filter.state)))
    .bind(before)
    .bind(limit)
    .fetch_all(&mut *connection)
    .await?;
    with_runs(connection, &filter.cluster, rows).await
}

async fn with_runs(
    connection: &mut PgConnection,
    cluster: &str,
    rows: Vec<RevisionRow>,
) -> Result<Vec<(i64, Revision)>> {
    let run_rows: Vec<RunRow> = sqlx::query_as(
        "SELECT revision_id, check_name, state, role, message, generation, attempts, failures, consecutive_passes,
                started_at, finished_at, decided_by, lead
         FROM runs WHERE cluster = $1 AND revision_id = ANY($2)",
    )
    .bind(cluster)
    .bind(rows.iter().map(|row| row.id.as_str()).collect::<Vec<_>>())
    .fetch_all(connection)
    .await?;

    let mut runs: HashMap<String, BTreeMap<String, Run>> = HashMap::new();
    for row in run_rows {
        let run = Run {
            check: row.check_name,
            state: state(&row.state),
            role: row.role.parse().unwrap_or(RunRole::Required),
            message: row.message,
            generation: counter(row.generation),
            attempts: counter(row.attempts),
            failures: counter(row.failures),
            consecutive_passes: counter(row.consecutive_passes),
            started_at: row.started_at.map(SqlTime::to_jiff),
            finished_at: row.finished_at.map(SqlTime::to_jiff),
            decided_by: row.decided_by,
            lead: row.lead,
        };
        runs.entry(row.revision_id).or_default().insert(run.check.clone(), run);
    }
    let revision = |row: RevisionRow| {
        let runs = runs.remove(&row.id).unwrap_or_default();
        Ok((row.serial, row.with_runs(runs)?))
    };
    rows.into_iter().map(revision).collect()
}

fn of_cluster(cluster: &str) -> pb::ListRevisionsRequest {
    pb::ListRevisionsRequest { cluster: cluster.to_owned(), ..Default::default() }
}

/// Read a part at a time, so that a long history neither holds up a thread nor leaves the transaction idle.
pub(super) async fn all(connection: &mut PgConnection, cluster: &str) -> Result<Vec<pb::Revision>> {
    let (mut all, mut before) = (Vec::new(), i64::MAX);
    loop {
        let part = select(connection, &of_cluster(cluster), before, READ_AT_ONCE).await?;
        let Some((oldest, _)) = part.last() else { return Ok(all) };
        before = *oldest;
        all.extend(part.iter().map(|(_, revision)| pb::Revision::from(revision)));
    }
}

pub(super) async fn by_id(
    connection: &mut PgConnection,
    cluster: &str,
    id: &str,
) -> Result<Option<Revision>> {
    let rows =
        sqlx::query_as(concat!("SELECT ", columns!(), " FROM revisions WHERE cluster = $1 AND id = $2"))
            .bind(cluster)
            .bind(id)
            .fetch_all(&mut *connection)
            .await?;
    Ok(with_runs(connection, cluster, rows).await?.pop().map(|(_, revision)| revision))
}

/// Newest first.
pub(super) async fn by_ids(
    connection: &mut PgConnection,
    cluster: &str,
    ids: &[String],
) -> Result<Vec<Revision>> {
    let sql = concat!(
        "SELECT ",
        columns!(),
        " FROM revisions WHERE cluster = $1 AND id = ANY($2) ORDER BY serial DESC"
    );
    let rows = sqlx::query_as(sql).bind(cluster).bind(ids).fetch_all(&mut *connection).await?;
    Ok(with_runs(connection, cluster, rows).await?.into_iter().map(|(_, revision)| revision).collect())
}

/// By cluster, those that may have run the image, newest first. With no `clusters`, in all.
pub(super) async fn with_image(
    connection: &mut PgConnection,
    clusters: &[String],
    image: &str,
) -> Result<BTreeMap<String, Vec<Revision>>> {
    let (name, (tag, digest)) = (base_name(image), tag_and_digest(image));
    // A digest may also be one that a kubelet resolved, which is only in the record. No index has that, so it is
    // searched apart, and `image_words` is worked out only for the few records that have it.
    let rows: Vec<(String, Vec<String>)> = sqlx::query_as(
        "WITH in_scope AS NOT MATERIALIZED (SELECT * FROM revisions WHERE cardinality($1) = 0 OR cluster = ANY($1))
         SELECT cluster, array_agg(id) FROM (
             SELECT serial, cluster, id FROM in_scope
             WHERE image_words(images) @> image_words(ARRAY[$2, $3])
                OR $4::text IS NOT NULL AND image_words(images) @> image_words(ARRAY[$4])
             UNION
             SELECT serial, cluster, id FROM in_scope
             WHERE CASE WHEN position(convert_to($4, 'UTF8') IN record) > 0 THEN image_words(images) @> ARRAY[$2] END
               AND $4::text IS NOT NULL
             ORDER BY serial DESC LIMIT $5) newest
         GROUP BY cluster",
    )
    .bind(clusters)
    .bind(name)
    // `latest` may be left unwritten, so the repository is searched for then.
    .bind(tag.or(digest).filter(|version| *version != "latest").unwrap_or(name))
    .bind(digest)
    .bind(MAX_WITH_IMAGE)
    .fetch_all(&mut *connection)
    .await?;
    let mut found = BTreeMap::new();
    for (cluster, ids) in rows {
        let revisions = by_ids(connection, &cluster, &ids).await?;
        found.insert(cluster, revisions);
    }
    Ok(found)
}

/// Newest first.
pub(super) async fn named(
    connection: &mut PgConnection,
    cluster: &str,
    name: &RevisionFilter,
) -> Result<Vec<Revision>> {
    // The tag or digest narrows the search, and the name then decides. `latest` may be left unwritten.
    let version = name.image.as_ref().map(ImageName::version).filter(|version| *version != "latest");
    let rows = sqlx::query_as(concat!(
        "SELECT ",
        columns!(),
        " FROM revisions
         WHERE cluster = $1 AND namespace = $2 AND ($3::text IS NULL OR workload = $3) AND ($4::text IS NULL OR version = $4)
           AND ($5::text IS NULL OR image_words(images) @> image_words(ARRAY[$5]))"
    ))
    .bind(cluster)
    .bind(&name.namespace)
    .bind(&name.workload)
    .bind(&name.version)
    .bind(version)
    .fetch_all(&mut *connection)
    .await?;
    let mut found = with_runs(connection, cluster, rows).await?;
    found.sort_by_key(|(serial, _)| Reverse(*serial));
    let found = found.into_iter().map(|(_, revision)| revision);
    Ok(found.filter(|revision| name.matches(&revision.identity)).collect())
}

impl Store {
    pub async fn revisions(
        &self,
        filter: &pb::ListRevisionsRequest,
        page: &Page,
    ) -> Result<(Vec<pb::Revision>, String)> {
        let found = select(&mut *self.pool()?.acquire().await?, filter, page.before()?, page.limit()).await?;
        let narrow = |(serial, revision): &(i64, Revision)| {
            let mut revision = pb::Revision::from(revision);
            revision.runs.retain(|run| {
                ["", &run.check].contains(&filter.check.as_str()) && [0, run.state].contains(&filter.state)
            });
            (*serial, revision)
        };
        Ok(page.cut(found.iter().map(narrow).collect()))
    }
}

impl Writer {
    pub async fn revision(&mut self, cluster: &str, id: &str) -> Result<Option<Revision>> {
        by_id(&mut self.tx, cluster, id).await
    }

    /// Newest first.
    pub async fn revisions_named(&mut self, cluster: &str, name: &RevisionFilter) -> Result<Vec<Revision>> {
        named(&mut self.tx, cluster, name).await
    }

    /// The ids of revisions in which a check has not passed, though no person has said no. Oldest failure first.
    pub async fn failed_under(&mut self, cluster: &str, check: &str, namespace: &str) -> Result<Vec<String>> {
        let failed = [RunState::Failed, RunState::Error, RunState::NoData, RunState::TimedOut];
        let query = sqlx::query_scalar(
            "SELECT id FROM revisions JOIN runs ON runs.cluster = revisions.cluster AND revision_id = id
             WHERE revisions.cluster = $1 AND check_name = $2 AND $3 IN ('', namespace) AND state = ANY($4) AND decided_by = $5
             ORDER BY finished_at",
        );
        let query = query.bind(cluster).bind(check).bind(namespace).bind(failed.map(RunState::as_str));
        Ok(query.bind(AGENT).fetch_all(&mut *self.tx).await?)
    }

    /// Stores `revision`, and announces it if it differs from `before`. Either way it counts as seen.
    pub async fn save_alone(
        &mut self,
        cluster: &str,
        before: Option<&Revision>,
        revision: &Revision,
    ) -> Result<()> {
        let Identity { namespace, workload, version, images } = &revision.identity;
        sqlx::query(
            "INSERT INTO revisions (cluster, id, namespace, workload, version, images, traceparent, created_at, seen_at, released_at,
                                    revocations, record, present, one_off, app, awaits_release)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $8, $9, $10, $11, $12, $13, $14, $15)
             ON CONFLICT (cluster, id) DO UPDATE SET seen_at = $8, released_at = $9, revocations = $10, record = $11, present = $12, one_off = $13,
                 app = $14, awaits_release = $15",
        )
        .bind(cluster)
        .bind(&revision.id)
        .bind(namespace)
        .bind(workload)
        .bind(version)
        .bind(images)
        .bind(&revision.traceparent)
        .bind(self.now.to_sqlx())
        .bind(revision.released_at.map(ToSqlx::to_sqlx))
        .bind(i64::from(revision.revocations))
        .bind(record_of(revision))
        .bind(revision.has_pods())
        .bind(revision.is_one_off())
        .bind(&revision.app)
        .bind(revision.awaits_release())
        .execute(&mut *self.tx)
        .await?;
        for run in
            revision.runs.values().filter(|run| before.and_then(|old| old.runs.get(&run.check)) != Some(run))
        {
            sqlx::query(
                "INSERT INTO runs (cluster, revision_id, check_name, state, role, message, generation, attempts, failures,
                                   consecutive_passes, started_at, finished_at, decided_by, lead)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
                 ON CONFLICT (cluster, revision_id, check_name) DO UPDATE SET
                     state = $4, role = $5, message = $6, generation = $7, attempts = $8, failures = $9,
                     consecutive_passes = $10, started_at = $11, finished_at = $12, decided_by = $13, lead = $14",
            )
            .bind(cluster)
            .bind(&revision.id)
            .bind(&run.check)
            .bind(run.state.as_str())
            .bind(run.role.as_str())
            .bind(&run.message)
            .bind(i64::from(run.generation))
            .bind(i64::from(run.attempts))
            .bind(i64::from(run.failures))
            .bind(i64::from(run.consecutive_passes))
            .bind(run.started_at.map(ToSqlx::to_sqlx))
            .bind(run.finished_at.map(ToSqlx::to_sqlx))
            .bind(&run.decided_by)
            .bind(&run.lead)
            .execute(&mut *self.tx)
            .await?;
        }
        if before != Some(revision) {
            self.record(cluster, Change::Revision(revision.into()));
            self.news.entry(cluster.to_owned()).or_default().extend(News::between(before, revision));
        }
        Ok(())
    }
}

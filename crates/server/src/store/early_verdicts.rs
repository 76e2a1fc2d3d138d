//! Verdicts that came before any pod.
//!
//! Those that name an image have a table of their own: Slipway 0.1 would give them to any image.

use std::time::Duration;

use jiff_sqlx::ToSqlx;
use slipway_core::gate::{RevisionFilter, Run, RunRole};

use super::revisions::state;
use super::{SqlTime, Store, Writer, seconds};
use crate::error::Result;

#[derive(Clone)]
pub struct EarlyVerdict {
    pub name: RevisionFilter,
    /// A finished run.
    pub run: Run,
}

#[derive(sqlx::FromRow)]
pub(super) struct Row {
    namespace: String,
    workload: String,
    version: String,
    image: Option<String>,
    check_name: String,
    state: String,
    message: String,
    decided_by: String,
    decided_at: SqlTime,
}

impl Row {
    /// `None` for one whose image cannot be read, which must not stand for every image.
    pub(super) fn verdict(self) -> Option<EarlyVerdict> {
        let image = self.image.map(|image| image.parse()).transpose().ok()?;
        let mut run = Run::pending(&self.check_name, RunRole::Audit);
        run.finish(state(&self.state), &self.message, &self.decided_by, self.decided_at.to_jiff());
        Some(EarlyVerdict {
            name: RevisionFilter::new(&self.namespace, &self.workload, &self.version, image),
            run,
        })
    }
}

/// Both tables as one.
macro_rules! early_verdicts {
    () => {
        "(SELECT cluster, namespace, workload, version, NULL AS image, check_name, state, message, decided_by, decided_at
          FROM early_verdicts
          UNION ALL
          SELECT cluster, namespace, workload, version, image, check_name, state, message, decided_by, decided_at
          FROM early_image_verdicts) early"
    };
}
pub(super) use early_verdicts;

impl Store {
    pub async fn prune_early_verdicts(&self, keep: Duration) -> Result<()> {
        for statement in [
            "DELETE FROM early_verdicts WHERE decided_at < now() - make_interval(secs => $1)",
            "DELETE FROM early_image_verdicts WHERE decided_at < now() - make_interval(secs => $1)",
        ] {
            sqlx::query(statement).bind(seconds(keep)).execute(&self.pool()?).await?;
        }
        Ok(())
    }
}

impl Writer {
    /// Those that may be meant for a workload, oldest first.
    pub async fn early_verdicts(
        &mut self,
        cluster: &str,
        namespace: &str,
        workload: &str,
    ) -> Result<Vec<EarlyVerdict>> {
        let query = sqlx::query_as(concat!(
            "SELECT * FROM ",
            early_verdicts!(),
            " WHERE cluster = $1 AND namespace = $2 AND workload IN ('', $3) ORDER BY decided_at"
        ));
        let rows: Vec<Row> =
            query.bind(cluster).bind(namespace).bind(workload).fetch_all(&mut *self.tx).await?;
        Ok(rows.into_iter().filter_map(Row::verdict).collect())
    }

    pub async fn delete_early_verdict(
        &mut self,
        cluster: &str,
        name: &RevisionFilter,
        check: &str,
    ) -> Result<()> {
        let statement = match name.image {
            Some(_) => {
                "DELETE FROM early_image_verdicts
                 WHERE (cluster, namespace, workload, version, check_name, image) = ($1, $2, $3, $4, $5, $6)"
            }
            None => {
                "DELETE FROM early_verdicts
                 WHERE (cluster, namespace, workload, version, check_name) = ($1, $2, $3, $4, $5) AND $6::text IS NULL"
            }
        };
        with_key(statement, cluster, name, check).execute(&mut *self.tx).await?;
        Ok(())
    }

    /// Keeps a run's verdict in place of any earlier one. A run that is open again leaves none.
    pub async fn save_early_verdict(
        &mut self,
        cluster: &str,
        name: &RevisionFilter,
        run: &Run,
    ) -> Result<()> {
        self.delete_early_verdict(cluster, name, &run.check).await?;
        let Some(decided_at) = run.finished_at else { return Ok(()) };
        let statement = match name.image {
            Some(_) => {
                "INSERT INTO early_image_verdicts (cluster, namespace, workload, version, check_name, image, state, message, decided_by, decided_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"
            }
            None => {
                "INSERT INTO early_verdicts (cluster, namespace, workload, version, check_name, state, message, decided_by, decided_at)
                 SELECT $1, $2, $3, $4, $5, $7, $8, $9, $10 WHERE $6::text IS NULL"
            }
        };
        with_key(statement, cluster, name, &run.check)
            .bind(run.state.as_str())
            .bind(&run.message)
            .bind(&run.decided_by)
            .bind(decided_at.to_sqlx())
            .execute(&mut *self.tx)
            .await?;
        Ok(())
    }
}

/// Binds `$1` to `$6`.
fn with_key<'q>(
    statement: &'static str,
    cluster: &'q str,
    name: &'q RevisionFilter,
    check: &'q str,
) -> sqlx::query::Query<'q, sqlx::Postgres, sqlx::postgres::PgArguments> {
    sqlx::query(statement)
        .bind(cluster)
        .bind(&name.namespace)
        .bind(name.workload.as_deref().unwrap_or_default())
        .bind(name.version.as_deref().unwrap_or_default())
        .bind(check)
        .bind(name.image.as_ref().map(ToString::to_string))
}

//! What the scheduler agent last found to be enforced in each namespace.

use prost::Message;
use slipway_api::pb::{self, change::Change};
use sqlx::PgConnection;

use super::Writer;
use crate::error::Result;

pub(super) async fn all(connection: &mut PgConnection, cluster: &str) -> Result<Vec<pb::Enforcement>> {
    let query = sqlx::query_scalar("SELECT record FROM enforcements WHERE cluster = $1 ORDER BY namespace");
    let records: Vec<Vec<u8>> = query.bind(cluster).fetch_all(connection).await?;
    records.iter().map(|bytes| Ok(pb::Enforcement::decode(bytes.as_slice())?)).collect()
}

impl Writer {
    pub async fn save_enforcement(&mut self, cluster: &str, record: pb::Enforcement) -> Result<()> {
        let saved = sqlx::query(
            "INSERT INTO enforcements (cluster, namespace, record) VALUES ($1, $2, $3)
             ON CONFLICT (cluster, namespace) DO UPDATE SET record = $3 WHERE enforcements.record <> $3",
        )
        .bind(cluster)
        .bind(&record.namespace)
        .bind(record.encode_to_vec())
        .execute(&mut *self.tx)
        .await?;
        if saved.rows_affected() > 0 {
            self.record(cluster, Change::Enforcement(record));
        }
        Ok(())
    }

    /// That of one namespace, or with `None` of all.
    pub async fn delete_enforcements(&mut self, cluster: &str, namespace: Option<&str>) -> Result<()> {
        let delete = sqlx::query_scalar(
            "DELETE FROM enforcements WHERE cluster = $1 AND namespace = coalesce($2, namespace) RETURNING namespace",
        );
        for namespace in delete.bind(cluster).bind(namespace).fetch_all(&mut *self.tx).await? {
            self.record(cluster, Change::DeletedEnforcement(namespace));
        }
        Ok(())
    }
}

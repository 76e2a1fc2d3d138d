//! Bearer tokens, kept only as hashes.

use std::time::Duration;

use slipway_api::json::{number, word};
use slipway_api::pb;
use sqlx::{Connection, PgConnection};

use super::{Notice, SqlTime, Store, seconds, wire_time};
use crate::error::Result;
use crate::page::Page;

/// The name of the token that comes from `--admin-token-file`.
pub(super) const FIRST_TOKEN: &str = "first-admin";

macro_rules! columns {
    () => {
        "serial, name, role, clusters, created_by, created_at, expires_at, revoked_at"
    };
}

#[derive(sqlx::FromRow)]
struct Row {
    serial: i64,
    name: String,
    role: String,
    clusters: Vec<String>,
    created_by: String,
    created_at: SqlTime,
    expires_at: Option<SqlTime>,
    revoked_at: Option<SqlTime>,
}

impl From<Row> for pb::Token {
    fn from(row: Row) -> Self {
        pb::Token {
            name: row.name,
            role: number("Role", &row.role),
            clusters: row.clusters,
            created_at: wire_time(row.created_at),
            created_by: row.created_by,
            expires_at: wire_time(row.expires_at),
            revoked_at: wire_time(row.revoked_at),
        }
    }
}

/// A secret that has been seen before changes nothing, so a revoked one stays revoked. A new one
/// replaces its predecessor.
pub(super) async fn install_first(connection: &mut PgConnection, hash: &[u8]) -> sqlx::Result<()> {
    let mut tx = connection.begin().await?;
    sqlx::query("LOCK TABLE tokens IN SHARE ROW EXCLUSIVE MODE").execute(&mut *tx).await?;
    if sqlx::query("SELECT 1 FROM tokens WHERE hash = $1")
        .bind(hash)
        .fetch_optional(&mut *tx)
        .await?
        .is_none()
    {
        sqlx::query("UPDATE tokens SET revoked_at = now() WHERE name = $1 AND revoked_at IS NULL")
            .bind(FIRST_TOKEN)
            .execute(&mut *tx)
            .await?;
        let insert = sqlx::query(
            "INSERT INTO tokens (hash, name, role, clusters, created_by) VALUES ($1, $2, 'Admin', '{}', '--admin-token-file')",
        );
        insert.bind(hash).bind(FIRST_TOKEN).execute(&mut *tx).await?;
    }
    tx.commit().await
}

impl Store {
    pub async fn token(&self, hash: &[u8]) -> Result<Option<pb::Token>> {
        let find = sqlx::query_as(concat!("SELECT ", columns!(), " FROM tokens WHERE hash = $1"));
        Ok(find.bind(hash).fetch_optional(&self.pool()?).await?.map(|row: Row| row.into()))
    }

    /// `None` when an unrevoked token has that name.
    pub async fn create_token(
        &self,
        token: &pb::Token,
        hash: &[u8],
        lifetime: Option<Duration>,
    ) -> Result<Option<pb::Token>> {
        let row: Option<Row> = sqlx::query_as(concat!(
            "INSERT INTO tokens (hash, name, role, clusters, created_by, expires_at)
             VALUES ($1, $2, $3, $4, $5, now() + make_interval(secs => $6)) ON CONFLICT DO NOTHING RETURNING ",
            columns!()
        ))
        .bind(hash)
        .bind(&token.name)
        .bind(word("Role", token.role))
        .bind(&token.clusters)
        .bind(&token.created_by)
        .bind(lifetime.map(seconds))
        .fetch_optional(&self.pool()?)
        .await?;
        Ok(row.map(Into::into))
    }

    /// The tokens that lie within `scope`; with an empty one, all.
    pub async fn tokens(&self, scope: &[String], page: &Page) -> Result<(Vec<pb::Token>, String)> {
        let rows: Vec<Row> = sqlx::query_as(concat!(
            "SELECT ",
            columns!(),
            " FROM tokens WHERE (cardinality($1) = 0 OR cardinality(clusters) > 0 AND clusters <@ $1) AND serial < $2
             ORDER BY serial DESC LIMIT $3"
        ))
        .bind(scope)
        .bind(page.before()?)
        .bind(page.limit())
        .fetch_all(&self.pool()?)
        .await?;
        Ok(page.cut(rows.into_iter().map(|row| (row.serial, row.into())).collect()))
    }

    /// Returns whether a token of that name lies within `scope`.
    pub async fn revoke_token(&self, scope: &[String], name: &str) -> Result<bool> {
        let revoke = sqlx::query(
            "UPDATE tokens SET revoked_at = coalesce(revoked_at, now())
             WHERE (cardinality($1) = 0 OR cardinality(clusters) > 0 AND clusters <@ $1) AND name = $2",
        );
        let found = revoke.bind(scope).bind(name).execute(&self.pool()?).await?.rows_affected() > 0;
        Notice::Revocation.send(&self.pool()?).await?;
        Ok(found)
    }
}

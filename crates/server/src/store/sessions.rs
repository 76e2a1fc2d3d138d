//! The console's sessions, kept only as hashes.

use std::time::Duration;

use super::{Store, seconds};
use crate::error::Result;

/// For each token. A further sign-in ends the oldest.
const MAX_SESSIONS: i64 = 100;

impl Store {
    pub async fn open_session(&self, hash: &[u8], token_hash: &[u8], lifetime: Duration) -> Result<()> {
        sqlx::query(
            "WITH ended AS (
                 DELETE FROM console_sessions WHERE hash IN (
                     SELECT hash FROM console_sessions WHERE token_hash = $2 ORDER BY expires_at DESC OFFSET $4 - 1))
             INSERT INTO console_sessions (hash, token_hash, expires_at) VALUES ($1, $2, now() + make_interval(secs => $3))",
        )
        .bind(hash)
        .bind(token_hash)
        .bind(seconds(lifetime))
        .bind(MAX_SESSIONS)
        .execute(&self.pool()?)
        .await?;
        Ok(())
    }

    /// The hash of the token with which the session was opened, unless the session is over.
    pub async fn token_of_session(&self, hash: &[u8]) -> Result<Option<Vec<u8>>> {
        let find = sqlx::query_scalar(
            "SELECT token_hash FROM console_sessions WHERE hash = $1 AND expires_at > now()",
        );
        Ok(find.bind(hash).fetch_optional(&self.pool()?).await?)
    }

    pub async fn close_session(&self, hash: &[u8]) -> Result<()> {
        sqlx::query("DELETE FROM console_sessions WHERE hash = $1").bind(hash).execute(&self.pool()?).await?;
        Ok(())
    }

    pub async fn prune_sessions(&self) -> Result<()> {
        sqlx::query("DELETE FROM console_sessions WHERE expires_at <= now()").execute(&self.pool()?).await?;
        Ok(())
    }
}

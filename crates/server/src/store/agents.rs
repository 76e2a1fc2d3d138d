//! Which agents are connected, and the requests on their way to them.

use prost::Message;
use slipway_api::json::{number, word};
use slipway_api::pb;

use super::{Notice, SqlTime, Store, Writer, wire_time};
use crate::error::Result;
use crate::page::Page;

/// What is known of the agent on one stream.
#[derive(Clone, Default, PartialEq)]
pub struct Presence {
    pub state: pb::AgentState,
    pub store_changed: bool,
}

/// A replica that dies cannot mark its agents as gone, so a row also has to be fresh.
macro_rules! is_connected {
    () => {
        "connected AND last_seen > now() - interval '30 seconds'"
    };
}

#[derive(sqlx::FromRow)]
struct Row {
    r#type: String,
    instance: String,
    version: String,
    live: bool,
    store_changed: bool,
    state: Vec<u8>,
    last_seen: SqlTime,
    store_revision: i64,
}

impl Writer {
    /// Returns the id of the agent's new stream.
    pub async fn enrol(&mut self, origin: &pb::Origin, version: &str) -> Result<i64> {
        let stream = rand::random();
        sqlx::query(
            "INSERT INTO agents (cluster, type, instance, stream, version, connected, leader, store_changed, state, last_seen)
             VALUES ($1, $2, $3, $4, $5, true, false, false, '', now())
             ON CONFLICT (cluster, type, instance) DO UPDATE SET stream = $4, version = $5, connected = true, last_seen = now()",
        )
        .bind(&origin.cluster)
        .bind(word("AgentType", origin.r#type))
        .bind(&origin.instance)
        .bind(stream)
        .bind(version)
        .execute(&mut *self.tx)
        .await?;
        Ok(stream)
    }
}

impl Store {
    /// Returns whether the stream still owns its agent's row.
    pub async fn note_presence(
        &self,
        cluster: &str,
        stream: i64,
        presence: &Presence,
        connected: bool,
    ) -> Result<bool> {
        let updated = sqlx::query(
            "UPDATE agents SET connected = $3, leader = $4, store_changed = $5, state = $6, last_seen = now() WHERE cluster = $1 AND stream = $2",
        )
        .bind(cluster)
        .bind(stream)
        .bind(connected)
        .bind(presence.state.leader)
        .bind(presence.store_changed)
        .bind(presence.state.encode_to_vec())
        .execute(&self.pool()?)
        .await?;
        Ok(updated.rows_affected() > 0)
    }

    pub async fn agents(
        &self,
        cluster: &str,
        agent_type: i32,
        page: &Page,
    ) -> Result<(Vec<pb::Agent>, String)> {
        let (after_type, after_instance) = page.after.split_once('/').unwrap_or_default();
        let rows: Vec<Row> = sqlx::query_as(concat!(
            "SELECT type, instance, version, store_changed, state, last_seen, store_revision, ",
            is_connected!(),
            " AS live FROM agents JOIN clusters ON name = cluster
             WHERE cluster = $1 AND type = coalesce($2, type) AND (type, instance) > ($3, $4) ORDER BY type, instance LIMIT $5"
        ))
        .bind(cluster)
        .bind((agent_type != 0).then(|| word("AgentType", agent_type)))
        .bind(after_type)
        .bind(after_instance)
        .bind(page.limit())
        .fetch_all(&self.pool()?)
        .await?;
        let agent = |row: Row| {
            let state = pb::AgentState::decode(row.state.as_slice())?;
            let key = format!("{}/{}", row.r#type, row.instance);
            let agent = pb::Agent {
                r#type: number("AgentType", &row.r#type),
                instance: row.instance,
                version: row.version,
                connected: row.live,
                last_seen: wire_time(row.last_seen),
                behind: row.store_revision.unsigned_abs().saturating_sub(state.store_revision),
                state: Some(state),
                store_changed: row.store_changed,
            };
            Ok((key, agent))
        };
        Ok(page.cut(rows.into_iter().map(agent).collect::<Result<_>>()?))
    }

    /// Queues a request for an agent's leader. Returns its id and that leader's stream, if there is one.
    pub async fn post_request(
        &self,
        cluster: &str,
        agent_type: pb::AgentType,
        request: &pb::AgentRequest,
    ) -> Result<Option<(i64, i64)>> {
        let post = sqlx::query_as(concat!(
            "INSERT INTO agent_requests (stream, request) SELECT stream, $3 FROM agents WHERE cluster = $1 AND type = $2 AND leader AND ",
            is_connected!(),
            " ORDER BY last_seen DESC LIMIT 1 RETURNING id, stream"
        ));
        let post =
            post.bind(cluster).bind(word("AgentType", agent_type.into())).bind(request.encode_to_vec());
        Ok(post.fetch_optional(&self.pool()?).await?)
    }

    /// The reply, if it has come. While the request is unsent, its stream is nudged again.
    pub async fn poll_reply(&self, id: i64, stream: i64) -> Result<Option<pb::Reply>> {
        let poll = sqlx::query_as("SELECT sent, reply FROM agent_requests WHERE id = $1");
        let (sent, reply): (bool, Option<Vec<u8>>) = poll.bind(id).fetch_one(&self.pool()?).await?;
        if !sent {
            Notice::Request(stream).send(&self.pool()?).await?;
        }
        Ok(reply.map(|bytes| pb::Reply::decode(bytes.as_slice())).transpose()?)
    }

    /// A request whose caller has given up is never handed on.
    pub async fn take_requests(&self, stream: i64) -> Result<Vec<pb::AgentRequest>> {
        let take = sqlx::query_as(
            "UPDATE agent_requests SET sent = true WHERE stream = $1 AND NOT sent AND created_at > now() - interval '10 seconds' RETURNING id, request",
        );
        let rows: Vec<(i64, Vec<u8>)> = take.bind(stream).fetch_all(&self.pool()?).await?;
        rows.iter()
            .map(|(id, bytes)| {
                Ok(pb::AgentRequest { id: id.unsigned_abs(), ..Message::decode(bytes.as_slice())? })
            })
            .collect()
    }

    pub async fn post_reply(&self, stream: i64, reply: &pb::Reply) -> Result<()> {
        let post = sqlx::query("UPDATE agent_requests SET reply = $3 WHERE id = $1 AND stream = $2");
        post.bind(reply.id.cast_signed())
            .bind(stream)
            .bind(reply.encode_to_vec())
            .execute(&self.pool()?)
            .await?;
        Ok(())
    }

    /// Forgets old requests, and replicas that have been replaced. The last one of a type stays on show.
    pub async fn prune_agents(&self) -> Result<()> {
        sqlx::query("DELETE FROM agent_requests WHERE created_at < now() - interval '1 minute'")
            .execute(&self.pool()?)
            .await?;
        sqlx::query(
            "DELETE FROM agents gone USING agents later
             WHERE gone.last_seen < now() - interval '10 minutes'
               AND later.cluster = gone.cluster AND later.type = gone.type AND later.last_seen > gone.last_seen",
        )
        .execute(&self.pool()?)
        .await?;
        Ok(())
    }
}

//! `slipway token`, `slipway cluster` and `slipway forget`.

use slipway_api::json::{number, to_full_json, word};
use slipway_api::{convert, pb};
use slipway_core::time::Timestamp;

use super::output::{clock, note, print_list, say};
use super::table::{Overflow, print_table};
use super::{Session, all_pages};
use crate::args::{ClusterCommand, Format, TokenCommand};
use crate::failure::Result;

fn scope(token: &pb::Token) -> String {
    if token.clusters.is_empty() { "(all)".to_owned() } else { token.clusters.join(",") }
}

pub async fn token(session: &Session, command: TokenCommand) -> Result {
    match command {
        TokenCommand::Create { name, role, all_clusters, also_cluster, expires_in } => {
            // A token that names no cluster reaches them all.
            let mut clusters = Vec::new();
            if !all_clusters {
                clusters.push(session.cluster.clone());
                clusters.extend(also_cluster);
            }
            let request = pb::CreateTokenRequest {
                name,
                role: number("Role", &role),
                clusters,
                expires_in: expires_in.unwrap_or_default(),
            };
            create_token(session, request, &role).await
        }
        TokenCommand::List(output) => list_tokens(session, output.format).await,
        TokenCommand::Revoke { name } => {
            session.reply(
                session.client.tokens().revoke_token(pb::RevokeTokenRequest { name: name.clone() }).await,
            )?;
            say(format!("token/{name} revoked"))
        }
    }
}

async fn create_token(session: &Session, request: pb::CreateTokenRequest, role: &str) -> Result {
    let pb::CreateTokenResponse { token, secret } =
        session.reply(session.client.tokens().create_token(request).await)?;
    let token = token.unwrap_or_default();
    note(format!(
        "made the {role} token {} for the clusters {}; its secret is not shown again",
        token.name,
        scope(&token)
    ));
    say(secret)
}

async fn list_tokens(session: &Session, format: Format) -> Result {
    let page = async |page_token| {
        let request = pb::ListTokensRequest { page_size: 0, page_token };
        let page = session.client.tokens().list_tokens(request).await;
        session.reply(page).map(|page| (page.tokens, page.next_page_token))
    };
    let tokens = all_pages(0, page).await?;
    if matches!(format, Format::Yaml | Format::Json) {
        return print_list(&tokens.iter().map(to_full_json).collect::<Vec<_>>(), format);
    }
    print_table(
        &["NAME", "ROLE", "CLUSTERS", "STATE", "EXPIRES", "MADE BY"],
        &tokens.iter().map(token_row).collect::<Vec<_>>(),
        Overflow::Cut(&["CLUSTERS"]).unless_wide(format),
    )
}

fn token_row(token: &pb::Token) -> Vec<String> {
    let state = match (token.revoked_at, convert::time(token.expires_at)) {
        (Some(_), _) => "revoked",
        (_, Some(end)) if end <= Timestamp::now() => "expired",
        _ => "valid",
    };
    vec![
        token.name.clone(),
        word("Role", token.role).to_lowercase(),
        scope(token),
        state.to_owned(),
        clock(token.expires_at),
        token.created_by.clone(),
    ]
}

pub async fn cluster(session: &Session, command: ClusterCommand) -> Result {
    let cluster = session.cluster.clone();
    match command {
        ClusterCommand::AcceptStore => {
            session.reply(session.client.fleet().accept_store(pb::AcceptStoreRequest { cluster }).await)?;
            say(format!("The agents of {} now follow this store.", session.cluster))
        }
        ClusterCommand::Unbind => {
            session
                .reply(session.client.fleet().unbind_cluster(pb::UnbindClusterRequest { cluster }).await)?;
            say(format!(
                "The name {} goes to the next Kubernetes cluster whose agent connects.",
                session.cluster
            ))
        }
    }
}

pub async fn forget(session: &Session, group: String) -> Result {
    let request = pb::ForgetGroupRequest { cluster: session.cluster.clone(), group };
    say(session.reply(session.client.fleet().forget_group(request).await)?.answer.unwrap_or_default().summary)
}

//! The page for a request that failed. It says why, and what to do.

use askama::Template;
use axum::http::StatusCode;
use axum::response::{Html, IntoResponse, Response};
use tonic::{Code, Status};

use super::frame::{Frame, REFRESH_SECONDS};
use super::wording::sentence;

pub type Result<T = Response> = std::result::Result<T, Failure>;

#[derive(Template)]
#[template(path = "failure.html")]
struct FailurePage<'a> {
    frame: Frame,
    failure: &'a Failure,
}

pub struct Failure {
    code: StatusCode,
    title: &'static str,
    cause: String,
    advice: &'static str,
    /// Of a verdict that was refused.
    unsent: Option<Box<Unsent>>,
}

struct Unsent {
    reason: String,
    back: String,
}

impl Failure {
    /// Every page but the Fleet's is about a cluster.
    pub fn no_cluster() -> Failure {
        Failure {
            code: StatusCode::OK,
            title: "No cluster yet",
            cause: "This token reaches no cluster that the server knows.".to_owned(),
            advice: "A cluster appears once its agents connect, or a spec is applied to it with slipway apply.",
            unsent: None,
        }
    }

    pub fn advising(self, advice: &'static str) -> Failure {
        Failure { advice, ..self }
    }

    /// Shows what the person had typed, so that it is not lost, and leads back to where they were.
    pub fn of_verdict(self, reason: String, back: String) -> Failure {
        Failure { unsent: Some(Box::new(Unsent { reason, back })), ..self }
    }
}

impl From<Status> for Failure {
    fn from(status: Status) -> Failure {
        let (code, title, advice) = match status.code() {
            Code::InvalidArgument => {
                (StatusCode::BAD_REQUEST, "That cannot be used", "Correct it, and try again.")
            }
            Code::Unauthenticated => {
                (StatusCode::UNAUTHORIZED, "You are signed out", "Sign in with a valid token.")
            }
            Code::PermissionDenied => {
                (StatusCode::FORBIDDEN, "Not allowed", "Sign in with another token, or ask an admin for one.")
            }
            Code::NotFound => (
                StatusCode::NOT_FOUND,
                "Not found",
                "Check the address. What has long been gone is not kept.",
            ),
            Code::FailedPrecondition | Code::Aborted => {
                (StatusCode::CONFLICT, "That cannot be done now", "Go back to see how things stand.")
            }
            Code::Unavailable => (
                StatusCode::SERVICE_UNAVAILABLE,
                "Not available",
                "If this lasts, check the server's log and its Postgres. Agents carry on with what they last had.",
            ),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "Something went wrong", "The server's log has more."),
        };
        Failure { code, title, cause: sentence(status.message()), advice, unsent: None }
    }
}

impl From<crate::error::Error> for Failure {
    fn from(error: crate::error::Error) -> Failure {
        Failure::from(error.0)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut frame = Frame::bare(self.title);
        let may_pass = [StatusCode::OK, StatusCode::SERVICE_UNAVAILABLE].contains(&self.code);
        if may_pass && self.unsent.is_none() {
            frame.refresh_seconds = REFRESH_SECONDS;
        }
        (self.code, render(&FailurePage { frame, failure: &self })).into_response()
    }
}

pub fn render(page: &impl Template) -> Response {
    match page.render() {
        Ok(html) => Html(html).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()).into_response(),
    }
}

pub async fn no_such_page() -> Failure {
    Failure::from(Status::not_found("the console has no such page")).advising("Check the address.")
}

//! Exit codes, and what is printed with them.

use std::process::ExitCode;

use slipway_api::client::{Client, is_unreachable};
use slipway_core::text::printable;
use tonic::{Code, Status};

pub const EXIT_CODES: &str = "\
Exit codes:
  0  success
  1  the answer is no: a check failed, `diff` found changes, `status` found problems, a drain was refused
  2  invalid arguments or input
  3  not found
  4  a conflict, or a state that does not allow it
  5  no valid token, or one that may not do this
  6  the server or an agent cannot be reached
  7  timed out
  8  any other error";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    No = 1,
    Invalid = 2,
    NotFound = 3,
    Conflict = 4,
    Denied = 5,
    Unreachable = 6,
    TimedOut = 7,
    Other = 8,
}

pub type Result<T = ()> = std::result::Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    pub exit: Exit,
    pub lines: Vec<String>,
}

impl Failure {
    pub fn new(exit: Exit, message: impl Into<String>) -> Failure {
        Failure { exit, lines: vec![message.into()] }
    }

    /// For an answer that has been printed already.
    pub fn silent(exit: Exit) -> Failure {
        Failure { exit, lines: Vec::new() }
    }

    pub fn of(client: &Client, status: &Status) -> Failure {
        if status.code() == Code::Unimplemented && status.message().is_empty() {
            return Failure::new(Exit::Other, "the server is too old for this; upgrade it first");
        }
        let exit = match status.code() {
            _ if is_unreachable(status) => Exit::Unreachable,
            Code::InvalidArgument | Code::OutOfRange => Exit::Invalid,
            Code::NotFound => Exit::NotFound,
            Code::Aborted | Code::AlreadyExists | Code::FailedPrecondition => Exit::Conflict,
            Code::Unauthenticated | Code::PermissionDenied => Exit::Denied,
            Code::Unavailable => Exit::Unreachable,
            Code::DeadlineExceeded => Exit::TimedOut,
            _ => Exit::Other,
        };
        Failure::new(exit, client.describe(status))
    }

    pub fn report(self) -> ExitCode {
        for line in &self.lines {
            crate::cli::note(format!("error: {}", printable(line)));
        }
        ExitCode::from(self.exit as u8)
    }
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Failure {
        Failure::new(Exit::Other, format!("{error:#}"))
    }
}

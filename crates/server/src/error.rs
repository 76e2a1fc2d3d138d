//! How a failure reaches the client.

use slipway_core::schema::Problem;
use tonic::{Code, Status};
use tonic_types::{ErrorDetails, FieldViolation, StatusExt};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct Error(pub Status);

impl Error {
    pub fn new(code: Code, message: impl Into<String>) -> Error {
        Error(Status::new(code, message))
    }

    pub fn away() -> Error {
        Error::new(Code::Unavailable, "the server cannot reach its database; try again shortly")
    }

    pub fn field(path: &str, message: impl Into<String>) -> Error {
        Error::invalid(vec![Problem::new(path, message)])
    }

    pub fn invalid(problems: Vec<Problem>) -> Error {
        // Errors travel in HTTP/2 trailers, which some clients cap at 8 KiB and tonic at 16 KiB.
        // The message goes twice, once percent-encoded, and the details go in base64.
        const MAX_DETAIL_BYTES: usize = 4 << 10;
        const MAX_FIRST_BYTES: usize = 400;
        let mut size = 0;
        let fits = |problem: &&Problem| {
            size += problem.path.len() + problem.message.len() + 8;
            size <= MAX_DETAIL_BYTES
        };
        let violations: Vec<_> =
            problems.iter().take_while(fits).map(|p| FieldViolation::new(&p.path, &p.message)).collect();
        let mut first = problems.first().map(ToString::to_string).unwrap_or_default();
        first.truncate(first.floor_char_boundary(MAX_FIRST_BYTES));
        let message = match (problems.len(), violations.len()) {
            (..=1, _) => first,
            (all, listed) if all == listed => format!("{all} problems, starting with {first}"),
            (all, listed) => format!("{all} problems ({listed} are listed), starting with {first}"),
        };
        Error(Status::with_error_details(
            Code::InvalidArgument,
            message,
            ErrorDetails::with_bad_request(violations),
        ))
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.0.message())
    }
}

impl From<Error> for Status {
    fn from(error: Error) -> Status {
        error.0
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Error {
        let state = error.as_database_error().and_then(|e| e.code()).unwrap_or_default().into_owned();
        let is_bug = match &error {
            sqlx::Error::Database(_) if matches!(state.as_str(), "22021" | "22P05") => {
                return Error::new(Code::InvalidArgument, "text may not hold a NUL character");
            }
            sqlx::Error::Database(_) if state == "55P03" => {
                let message = "another transaction has held a lock in the database for 9s; \
                    look for it in pg_stat_activity";
                tracing::warn!("{message}");
                return Error::new(Code::Unavailable, message);
            }
            // Other than a missing table, which a database being restored has for a while.
            sqlx::Error::Database(_) => {
                state != "42P01" && ["22", "23", "42", "54"].iter().any(|class| state.starts_with(class))
            }
            sqlx::Error::ColumnDecode { .. } | sqlx::Error::ColumnNotFound(_) | sqlx::Error::RowNotFound => {
                true
            }
            _ => false,
        };
        match error {
            sqlx::Error::PoolTimedOut => tracing::warn!(
                "no connection to Postgres was to be had: all of --database-connections are busy, or Postgres allows no more"
            ),
            _ => tracing::warn!("a query failed: {error}"),
        }
        if is_bug {
            Error::new(Code::Internal, "a query failed; the server's log has the cause")
        } else {
            Error::away()
        }
    }
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Error {
        Error::new(Code::DataLoss, format!("a stored record is damaged: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_problems_fits_in_8_kib_of_trailers() {
        for problems in [
            vec![Problem::new("spec.key", "é".repeat(500)); 100],
            vec![Problem::new("k".repeat(20_000), "x")],
        ] {
            let mut headers = Default::default();
            Error::invalid(problems).0.add_header(&mut headers).unwrap();
            let size: usize =
                headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 32).sum();
            assert!(size < 7800, "{size}");
        }
    }
}

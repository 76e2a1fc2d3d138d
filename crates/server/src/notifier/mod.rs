//! Delivers what is in the outbox, and looks for alerts to put there. Every replica does both.

mod courier;
mod lookout;

use std::path::PathBuf;

use url::Url;

use crate::App;

/// What this replica adds to a message when it sends it.
pub struct Delivery {
    pub secrets_dir: Option<PathBuf>,
    pub console_url: Option<Url>,
}

pub async fn run(app: &App, delivery: &Delivery) {
    tokio::join!(courier::run(&app.store, delivery), lookout::run(app));
}

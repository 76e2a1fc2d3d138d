//! Delivers what is in the outbox, and looks for alerts to put there. Every replica does both.

mod courier;
mod lookout;

use std::path::Path;

use crate::App;

pub async fn run(app: &App, secrets_dir: Option<&Path>) {
    tokio::join!(courier::run(&app.store, secrets_dir), lookout::run(app));
}

//! The images that SSM parameters name, for launch templates that say `resolve:ssm:`.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use parking_lot::Mutex;
use slipway_core::cloud::Launch;

use crate::failure;

const PREFIX: &str = "resolve:ssm:";
/// Every group's poll waits for this, and a private cluster may have no route to SSM at all.
const SSM_LIMIT: Duration = Duration::from_secs(3);

pub struct Parameters {
    ssm: aws_sdk_ssm::Client,
    /// The last value of each, which stands while SSM does not answer.
    known: Mutex<HashMap<String, String>>,
}

impl Parameters {
    pub fn new(config: &aws_config::SdkConfig) -> Parameters {
        Parameters { ssm: aws_sdk_ssm::Client::new(config), known: Mutex::default() }
    }

    /// `images` are as the group's templates have them. It gives the launch all of its images, or none.
    pub async fn add_to(&self, launch: &mut Launch, images: &BTreeSet<String>) {
        if !images.iter().any(|image| image.starts_with(PREFIX)) {
            return;
        }
        let mut resolved = Vec::new();
        for image in images {
            let Some(name) = image.strip_prefix(PREFIX) else {
                resolved.push(image.clone());
                continue;
            };
            match self.read(name).await {
                Ok(value) => {
                    self.known.lock().insert(name.to_owned(), value);
                }
                Err(why) => launch.parameter_error = Some(why),
            }
            let Some(value) = self.known.lock().get(name).cloned() else { return };
            resolved.push(value);
        }
        launch.parameter_images = resolved;
    }

    async fn read(&self, name: &str) -> Result<String, String> {
        let call = self.ssm.get_parameters().names(name).send();
        let silent = |_| format!("GetParameters: no answer within {}s", SSM_LIMIT.as_secs());
        let reply = tokio::time::timeout(SSM_LIMIT, call).await.map_err(silent)?;
        let found = reply.map_err(|error| failure("GetParameters")(error).to_string())?.parameters;
        let value = found.into_iter().flatten().find_map(|parameter| parameter.value);
        value.ok_or_else(|| format!("there is no parameter {name}"))
    }
}

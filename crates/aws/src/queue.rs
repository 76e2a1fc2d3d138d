//! The interruption queue.

use std::time::Duration;

use aws_config::timeout::TimeoutConfig;
use slipway_core::cloud::{CloudError, Message};

use crate::failure;

const LONG_POLL: Duration = Duration::from_secs(10);
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
const BATCH: i32 = 10;
/// A message that is not deleted comes again this soon, which leaves a new leader most of a Spot warning's lead.
const VISIBILITY_SECONDS: i32 = 10;

pub struct Queues(aws_sdk_sqs::Client);

impl Queues {
    pub fn new(config: &aws_config::SdkConfig) -> Queues {
        let timeouts = TimeoutConfig::builder().operation_attempt_timeout(LONG_POLL + ANSWER_LIMIT).build();
        let config = aws_sdk_sqs::config::Builder::from(config).timeout_config(timeouts);
        Queues(aws_sdk_sqs::Client::from_conf(config.build()))
    }

    pub async fn receive(&self, queue: &str) -> Result<Vec<Message>, CloudError> {
        let request = self
            .0
            .receive_message()
            .queue_url(queue)
            .max_number_of_messages(BATCH)
            .wait_time_seconds(LONG_POLL.as_secs() as i32)
            .visibility_timeout(VISIBILITY_SECONDS);
        let messages = request.send().await.map_err(failure("ReceiveMessage"))?.messages.unwrap_or_default();
        let reduce = |message: aws_sdk_sqs::types::Message| {
            Some(Message::new(message.body.unwrap_or_default(), message.receipt_handle?))
        };
        Ok(messages.into_iter().filter_map(reduce).collect())
    }

    pub async fn delete(&self, queue: &str, receipt: &str) -> Result<(), CloudError> {
        let request = self.0.delete_message().queue_url(queue).receipt_handle(receipt);
        request.send().await.map(drop).map_err(failure("DeleteMessage"))
    }
}

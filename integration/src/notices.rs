//! The interruption queue in moto, made from the template that users deploy.

use serde_json::{Value as Json, json};

use crate::aws::Aws;

const TEMPLATE: &str = include_str!("../../examples/aws/interruptions.yaml");

impl Aws {
    /// Returns the queue's URL.
    pub fn deploy_interruption_queue(&self) -> String {
        let stack = ("StackName", "slipway");
        self.query(
            "cloudformation",
            &[
                ("Action", "CreateStack"),
                stack,
                ("TemplateBody", TEMPLATE),
                ("Capabilities.member.1", "CAPABILITY_IAM"),
            ],
        );
        let described = self.query("cloudformation", &[("Action", "DescribeStacks"), stack]);
        let mut outputs = described.split("<OutputValue>").filter_map(|rest| rest.split('<').next());
        outputs.find(|value| value.starts_with("http")).expect(&described).to_owned()
    }

    /// As AWS would, through EventBridge and the template's rules.
    pub fn emit(&self, source: &str, kind: &str, detail: Json) {
        let entry = json!({"Source": source, "DetailType": kind, "Detail": detail.to_string()});
        self.call("events", "AWSEvents.PutEvents", json!({"Entries": [entry]}));
    }

    pub fn warn_of_interruption(&self, instance: &str) {
        self.emit("aws.ec2", "EC2 Spot Instance Interruption Warning", json!({"instance-id": instance}));
    }

    /// Past the rules.
    pub fn enqueue(&self, queue: &str, body: &str) {
        self.call("sqs", "AmazonSQS.SendMessage", json!({"QueueUrl": queue, "MessageBody": body}));
    }

    /// With those that have been received and not deleted.
    pub fn queue_length(&self, queue: &str) -> u32 {
        let request = json!({"QueueUrl": queue, "AttributeNames": ["All"]});
        let reply = self.call("sqs", "AmazonSQS.GetQueueAttributes", request);
        let count = |name: &str| reply["Attributes"][name].as_str().unwrap().parse::<u32>().unwrap();
        count("ApproximateNumberOfMessages") + count("ApproximateNumberOfMessagesNotVisible")
    }
}

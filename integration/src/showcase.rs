//! What the demo leaves for its console: a rollout to approve, and nodes that cost more than they need to.

use serde_json::json;

use crate::console::Visitor;
use crate::machines::Boot;
use crate::objects::{deployment, spec, template};
use crate::{Sandbox, until};

/// Goes on from [`crate::story::play`]. Returns a reporter's token, once the console shows both.
pub fn leave(sandbox: &Sandbox, tell: impl Fn(&str)) -> String {
    let (kubernetes, aws) = (&sandbox.kubernetes, sandbox.aws());
    aws.create_group_in_subnet("large", "m5.4xlarge");
    sandbox.machines.set_boot("large", Boot::default());
    aws.set_desired("large", 3);
    until("the nodes have joined", || kubernetes.list("Node", "", "group=large").len() == 3);
    let container = json!({"name": "main", "image": "reports:1", "resources": {"requests": {"cpu": "3", "memory": "7Gi"}}});
    let pod = json!({"nodeSelector": {"group": "large"}, "containers": [container]});
    kubernetes.create(deployment("default", "reports", 9, "", pod));
    kubernetes.await_running("reports", 9);
    sandbox.apply(&[spec("NodeGroup", "large", "autoScalingGroup: large, maxSize: 5, pricePerHour: 0.768")]);

    let next_version = json!({"containers": [{"name": "main", "image": "web:2"}]});
    kubernetes.patch(
        "Deployment",
        "shop/web",
        json!({"spec": {"template": template("web", "100m", next_version)}}),
    );

    let token = sandbox.server.cli("token create approver --role reporter").ok().trim().to_owned();
    let visitor = Visitor::new(&sandbox.host, &sandbox.console).signed_in(&token);
    visitor.await_text("/approvals", "web:1 → web:2");
    visitor.await_text("/cost", "would remove");
    tell(
        "Left for you: shop/web 2 waits for sign-off, and three nodes of the group large do the work of two.",
    );
    token
}

//! Prices from AWS, and what is shown without them.

use k8s_openapi::ByteString;
use nix::sys::signal::Signal;
use serde_json::json;
use slipway_integration::aws::ZONE;
use slipway_integration::fault_proxy::Fault;
use slipway_integration::objects::spec;
use slipway_integration::{Sandbox, eventually};

use crate::scale_up::group;

pub fn listed(instance_type: &str, price: &str) -> Fault {
    let terms =
        json!({"OnDemand": {"offer": {"priceDimensions": {"hour": {"pricePerUnit": {"USD": price}}}}}});
    let item = json!({"product": {"attributes": {"instanceType": instance_type}}, "terms": terms});
    Fault::Answer(json!({"PriceList": [item.to_string()]}).to_string())
}

fn spot_price(instance_type: &str, price: &str) -> Fault {
    Fault::Answer(format!(
        "<DescribeSpotPriceHistoryResponse><spotPriceHistorySet><item><instanceType>{instance_type}</instanceType>\
         <availabilityZone>{ZONE}</availabilityZone><spotPrice>{price}</spotPrice></item></spotPriceHistorySet>\
         </DescribeSpotPriceHistoryResponse>"
    ))
}

#[test]
fn listed_prices_are_shown_and_outlast_an_outage_and_modelled_ones_are_marked() {
    let sandbox = Sandbox::with_aws();
    let aws = sandbox.aws();
    aws.create_group("steady", "m5.large");
    aws.create_group("late", "c5.large");
    aws.create_group("spot", "r5.large");
    let market =
        aws_sdk_ec2::types::LaunchTemplateInstanceMarketOptionsRequest::builder().market_type("spot".into());
    let mut data = slipway_integration::aws::Aws::template_data("r5.large");
    data.instance_market_options = Some(market.build());
    aws.revise_template("spot", data);
    let answers = [
        ("GetProducts", listed("m5.large", "0.096")),
        ("DescribeSpotPriceHistory", spot_price("r5.large", "0.041")),
    ];
    aws.proxy.faults.lock().always.extend(answers.map(|(action, answer)| (action.to_owned(), answer)));

    let agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[
        group("steady", "minSize: 2"),
        group("spot", "minSize: 1"),
        spec("Autoscaler", "default", ""),
    ]);
    let lines = [
        r#"slipway_autoscaler_cost_per_hour{group="steady",market="on-demand",basis="listed"} 0.192"#,
        r#"slipway_autoscaler_cost_per_hour{group="spot",market="spot",basis="listed"} 0.041"#,
    ];
    let has_costs = |metrics: &String| lines.iter().all(|line| metrics.contains(line));
    eventually("the costs are measured", || agent.metrics(), has_costs);
    let asked = &aws.proxy.calls("GetProducts")[0]["Body"];
    assert!(asked.contains("m5.large") && asked.contains("us-east-1"), "{asked}");
    assert!(!sandbox.await_output("get nodegroups -o wide", "0.096").contains('~'));
    let memory = || {
        let map = sandbox.kubernetes.get("ConfigMap", "kube-system/slipway-autoscaler-memory");
        let content: ByteString = serde_json::from_value(map["binaryData"]["content"].clone()).unwrap();
        String::from_utf8(content.0).unwrap()
    };
    eventually("the prices are saved", memory, |text| text.contains("0.041") && text.contains("0.096"));

    agent.process.stop(Signal::SIGTERM);
    aws.proxy.faults.lock().always.values_mut().for_each(|answer| *answer = Fault::Throttle);
    let agent = sandbox.agent("autoscaler", "");
    sandbox.apply(&[group("late", "minSize: 1")]);
    eventually("the costs are known still", || agent.metrics(), has_costs);
    sandbox.await_output("status", "allow pricing:GetProducts");
    sandbox.await_output("get nodegroups -o wide", "~");
    sandbox.await_output("get nodes", "~");
    sandbox.await_output("status", "is in order");
}

//! What AWS documents of `CreateFleet` and moto lacks: tokens, stock-outs and quotas.

use std::collections::{HashMap, HashSet};

use axum::http::StatusCode;

use crate::fault_proxy::Params;

const FIRST_TYPE: &str = "LaunchTemplateConfigs.1.Overrides.1.InstanceType";

#[derive(Default)]
pub struct FleetModel {
    /// As "spot m5.large" or "on-demand m5.large".
    pub sold_out: HashSet<String>,
    pub is_spot_quota_reached: bool,
    /// By token, each request with its answer.
    answered: HashMap<String, (Params, String)>,
}

/// What the proxy does with a `CreateFleet`: it answers itself, or passes the call on to moto.
pub(crate) enum Handling {
    Answer(StatusCode, String),
    /// With this body.
    Forward(Vec<u8>),
}

/// The instance types of a call, in its order.
pub fn types_of(call: &Params) -> Vec<&str> {
    let named = (1..)
        .map_while(|number| call.get(&format!("LaunchTemplateConfigs.1.Overrides.{number}.InstanceType")));
    named.map(String::as_str).collect()
}

pub fn market_of(call: &Params) -> &str {
    &call["TargetCapacitySpecification.DefaultTargetCapacityType"]
}

impl FleetModel {
    pub(crate) fn judge(&mut self, call: &Params) -> Handling {
        match self.answered.get(&call["ClientToken"]) {
            Some((first, answer)) if first == call => {
                return Handling::Answer(StatusCode::OK, answer.clone());
            }
            Some(_) => {
                let error =
                    "<Error><Code>IdempotentParameterMismatch</Code><Message>changed</Message></Error>";
                return Handling::Answer(
                    StatusCode::BAD_REQUEST,
                    format!("<Response><Errors>{error}</Errors></Response>"),
                );
            }
            None => {}
        }
        let (types, market) = (types_of(call), market_of(call));
        let code = if market == "spot" && self.is_spot_quota_reached {
            "MaxSpotInstanceCountExceeded"
        } else if let Some(open) =
            types.iter().find(|name| !self.sold_out.contains(&format!("{market} {name}")))
        {
            // moto launches the first.
            let mut forwarded = call.clone();
            forwarded.insert(FIRST_TYPE.to_owned(), (*open).to_owned());
            return Handling::Forward(
                url::form_urlencoded::Serializer::new(String::new()).extend_pairs(forwarded).finish().into(),
            );
        } else {
            "InsufficientInstanceCapacity"
        };
        let error = |name: &&str| {
            format!(
                "<item><launchTemplateAndOverrides><overrides><instanceType>{name}</instanceType></overrides>\
                 </launchTemplateAndOverrides><errorCode>{code}</errorCode><errorMessage>injected</errorMessage></item>"
            )
        };
        let errors: String = types.iter().map(error).collect();
        let answer = format!("<CreateFleetResponse><errorSet>{errors}</errorSet></CreateFleetResponse>");
        self.remember(call, &answer);
        Handling::Answer(StatusCode::OK, answer)
    }

    pub(crate) fn remember(&mut self, call: &Params, answer: &str) {
        self.answered.insert(call["ClientToken"].clone(), (call.clone(), answer.to_owned()));
    }
}

//! On-demand prices from the Pricing API, and Spot prices from EC2.

use std::collections::BTreeMap;
use std::time::SystemTime;

use aws_config::Region;
use aws_sdk_pricing::types::{Filter, FilterType};
use futures::{StreamExt, TryStreamExt};
use serde::Deserialize;
use slipway_core::cloud::{CloudError, Quote};

use crate::failure;

/// The Pricing API allows few calls a second.
const CALLS_AT_ONCE: usize = 3;
/// For more types than this, the ten or so pages with all of them take fewer calls.
const MOST_SINGLE_CALLS: usize = 20;
const TYPES_PER_SPOT_CALL: usize = 100;

pub struct Prices {
    pricing: aws_sdk_pricing::Client,
    ec2: aws_sdk_ec2::Client,
    region: String,
}

/// The Pricing API lists bare metal types apart from the others.
#[derive(Clone, Copy)]
enum Hardware {
    Virtual,
    Metal,
}

impl Hardware {
    fn of(instance_type: &str) -> Hardware {
        if instance_type.contains(".metal") { Hardware::Metal } else { Hardware::Virtual }
    }
}

/// The nearest of the few regions that serve the Pricing API.
fn pricing_region(region: &str) -> &'static str {
    match region.split('-').next() {
        Some("cn") => "cn-northwest-1",
        Some("eu" | "af" | "il") => "eu-central-1",
        Some("ap" | "me") => "ap-south-1",
        _ => "us-east-1",
    }
}

impl Prices {
    pub fn new(config: &aws_config::SdkConfig, region: String) -> Prices {
        let pricing =
            aws_sdk_pricing::config::Builder::from(config).region(Region::new(pricing_region(&region)));
        Prices {
            pricing: aws_sdk_pricing::Client::from_conf(pricing.build()),
            ec2: aws_sdk_ec2::Client::new(config),
            region,
        }
    }

    pub async fn on_demand(&self, types: &[String]) -> Result<Vec<Quote>, CloudError> {
        let calls: Vec<_> = if types.len() > MOST_SINGLE_CALLS {
            vec![self.products(None, Hardware::Virtual), self.products(None, Hardware::Metal)]
        } else {
            types.iter().map(|name| self.products(Some(name), Hardware::of(name))).collect()
        };
        let quotes: Vec<Vec<Quote>> =
            futures::stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).try_collect().await?;
        Ok(quotes.concat())
    }

    /// The prices of one type, or of all types on this hardware.
    async fn products(
        &self,
        instance_type: Option<&str>,
        hardware: Hardware,
    ) -> Result<Vec<Quote>, CloudError> {
        let (tenancy, family) = match hardware {
            Hardware::Metal => ("Dedicated", "Compute Instance (bare metal)"),
            Hardware::Virtual => ("Shared", "Compute Instance"),
        };
        let terms = [
            ("regionCode", self.region.as_str()),
            ("operatingSystem", "Linux"),
            ("preInstalledSw", "NA"),
            ("capacitystatus", "Used"),
            ("marketoption", "OnDemand"),
            ("tenancy", tenancy),
            ("productFamily", family),
        ];
        let mut request = self.pricing.get_products().service_code("AmazonEC2");
        for (field, value) in instance_type.map(|name| ("instanceType", name)).into_iter().chain(terms) {
            let filter = Filter::builder().r#type(FilterType::TermMatch).field(field).value(value).build();
            request = request.filters(filter.map_err(|error| CloudError::Refused(error.to_string()))?);
        }
        let (mut products, mut quotes) = (request.into_paginator().items().send(), Vec::new());
        while let Some(product) = products.try_next().await.map_err(failure("GetProducts"))? {
            quotes.extend(quote(&product));
        }
        Ok(quotes)
    }

    pub async fn spot(&self, types: &[String]) -> Result<Vec<Quote>, CloudError> {
        let mut latest = BTreeMap::new();
        for batch in types.chunks(TYPES_PER_SPOT_CALL) {
            let request = self
                .ec2
                .describe_spot_price_history()
                .set_instance_types(Some(batch.iter().map(|name| name.as_str().into()).collect()))
                .product_descriptions("Linux/UNIX")
                .product_descriptions("Linux/UNIX (Amazon VPC)")
                .start_time(SystemTime::now().into());
            let rows = request.into_paginator().items().send().try_collect().await;
            let mut rows = rows.map_err(failure("DescribeSpotPriceHistory"))?;
            rows.sort_by_key(|row| row.timestamp);
            for row in rows {
                if let (Some(instance_type), Some(zone), Some(Ok(price))) =
                    (row.instance_type, row.availability_zone, row.spot_price.map(|price| price.parse()))
                {
                    latest.insert((instance_type.as_str().to_owned(), zone), price);
                }
            }
        }
        Ok(latest.into_iter().map(|((name, zone), price)| Quote::new(name, Some(zone), price)).collect())
    }
}

/// One item of a price list, which is JSON inside a string.
#[derive(Deserialize)]
struct Item {
    product: Product,
    terms: Terms,
}

#[derive(Deserialize)]
struct Product {
    attributes: Attributes,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Attributes {
    instance_type: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Terms {
    on_demand: BTreeMap<String, Term>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Term {
    price_dimensions: BTreeMap<String, Dimension>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Dimension {
    /// By currency.
    price_per_unit: BTreeMap<String, String>,
}

/// A price of zero is a placeholder, and one in another currency cannot be added to the rest.
fn quote(item: &str) -> Option<Quote> {
    let Item { product, terms } = serde_json::from_str(item).ok()?;
    let dimensions = terms.on_demand.values().flat_map(|term| term.price_dimensions.values());
    let mut prices =
        dimensions.filter_map(|dimension| dimension.price_per_unit.get("USD")?.parse::<f64>().ok());
    Some(Quote::new(product.attributes.instance_type, None, prices.find(|price| *price > 0.0)?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn item(prices: serde_json::Value) -> String {
        let terms = json!({"OnDemand": {"a": {"priceDimensions": {"b": {"pricePerUnit": prices}}}}});
        json!({"product": {"attributes": {"instanceType": "m5.large"}}, "terms": terms}).to_string()
    }

    #[test]
    fn only_a_price_in_usd_above_zero_is_a_quote() {
        assert_eq!(
            quote(&item(json!({"USD": "0.0960000000"}))),
            Some(Quote::new("m5.large".into(), None, 0.096))
        );
        for other in [
            item(json!({"USD": "0.00"})),
            item(json!({"CNY": "0.7"})),
            item(json!({"USD": "free"})),
            "{".into(),
        ] {
            assert_eq!(quote(&other), None, "{other}");
        }
    }

    #[test]
    fn prices_are_asked_of_a_region_that_serves_them() {
        let asked = ["us-west-2", "eu-north-1", "ap-northeast-1", "sa-east-1"].map(pricing_region);
        assert_eq!(asked, ["us-east-1", "eu-central-1", "ap-south-1", "us-east-1"]);
    }
}

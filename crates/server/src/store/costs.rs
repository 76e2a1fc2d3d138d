//! What each cluster has cost: by the hour for 30 days, and by five minutes for one.

use std::time::Duration;

use jiff_sqlx::ToSqlx;
use prost::Message;
use slipway_api::pb;
use slipway_core::names;
use slipway_core::time::Timestamp;

use super::{SqlTime, Store, wire_time};
use crate::error::Result;

/// A bill is noted this often, so that each has the same weight in a sample.
pub const BILL_EVERY: Duration = Duration::from_secs(30);
pub const MAX_DAYS: u32 = 30;
/// In one sample. The cheapest are summed up under an empty name.
const MAX_GROUPS: usize = 50;

#[derive(Clone, Copy)]
struct Resolution {
    seconds: i32,
    days: u32,
}

const FINE: Resolution = Resolution { seconds: 300, days: 1 };
const COARSE: Resolution = Resolution { seconds: 3600, days: MAX_DAYS };

/// An agent's figures are not trusted to be amounts of money, nor its names to be names.
fn add(sums: &mut pb::CostSample, bill: &pb::Bill) {
    let money = |amount: f64| if (0.0..1e9).contains(&amount) { amount } else { 0.0 };
    for group in &bill.groups {
        let name = if names::object(&group.group).is_ok() { group.group.as_str() } else { "" };
        *sums.per_hour.entry(name.to_owned()).or_default() += money(group.per_hour);
        sums.packed_per_hour += money(group.packed_per_hour);
    }
    let mut named = Vec::from_iter(sums.per_hour.extract_if(.., |name, _| !name.is_empty()));
    named.sort_by(|(_, a), (_, b)| b.total_cmp(a));
    for (_, amount) in named.split_off(named.len().min(MAX_GROUPS)) {
        *sums.per_hour.entry(String::new()).or_default() += amount;
    }
    sums.per_hour.extend(named);
}

impl Store {
    pub async fn note_bill(&self, cluster: &str, bill: &pb::Bill, now: Timestamp) -> Result<()> {
        let mut tx = self.pool()?.begin().await?;
        for Resolution { seconds, .. } in [FINE, COARSE] {
            let (start, stored): (SqlTime, Vec<u8>) = sqlx::query_as(
                "INSERT INTO cost_samples (cluster, seconds, start, bills, sums)
                 VALUES ($1, $2, to_timestamp(floor(extract(epoch FROM $3) / $2) * $2), 1, '')
                 ON CONFLICT (cluster, seconds, start) DO UPDATE SET bills = cost_samples.bills + 1
                 RETURNING start, sums",
            )
            .bind(cluster)
            .bind(seconds)
            .bind(now.to_sqlx())
            .fetch_one(&mut *tx)
            .await?;
            let mut sums = pb::CostSample::decode(stored.as_slice())?;
            add(&mut sums, bill);
            sqlx::query("UPDATE cost_samples SET sums = $4 WHERE (cluster, seconds, start) = ($1, $2, $3)")
                .bind(cluster)
                .bind(seconds)
                .bind(start)
                .bind(sums.encode_to_vec())
                .execute(&mut *tx)
                .await?;
        }
        Ok(tx.commit().await?)
    }

    pub async fn cost_samples(&self, cluster: &str, days: u32) -> Result<pb::ListCostSamplesResponse> {
        let seconds = if days <= FINE.days { FINE.seconds } else { COARSE.seconds };
        let rows: Vec<(SqlTime, i32, Vec<u8>)> = sqlx::query_as(
            "SELECT start, bills, sums FROM cost_samples
             WHERE cluster = $1 AND seconds = $2 AND start >= now() - $3 * interval '24 hours' ORDER BY start",
        )
        .bind(cluster)
        .bind(seconds)
        .bind(i64::from(days))
        .fetch_all(&self.pool()?)
        .await?;
        let mut samples = Vec::new();
        for (start, bills, sums) in rows {
            let mut sample = pb::CostSample::decode(sums.as_slice())?;
            sample.start = wire_time(start);
            sample.observed_seconds =
                bills.saturating_mul(BILL_EVERY.as_secs() as i32).min(seconds).unsigned_abs();
            for sum in sample.per_hour.values_mut().chain([&mut sample.packed_per_hour]) {
                *sum /= f64::from(bills);
            }
            samples.push(sample);
        }
        Ok(pb::ListCostSamplesResponse { samples, seconds: seconds.unsigned_abs() })
    }

    pub async fn prune_cost_samples(&self) -> Result<()> {
        for Resolution { seconds, days } in [FINE, COARSE] {
            let prune = sqlx::query(
                "DELETE FROM cost_samples WHERE cluster = ANY(ARRAY(SELECT name FROM clusters))
                 AND seconds = $1 AND start < now() - $2 * interval '24 hours'",
            );
            prune.bind(seconds).bind(i64::from(days)).execute(&self.pool()?).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn bill(groups: impl IntoIterator<Item = (String, f64)>) -> pb::Bill {
        let group = |(group, per_hour)| pb::GroupBill { group, per_hour, ..Default::default() };
        pb::Bill { groups: groups.into_iter().map(group).collect(), modelled: false }
    }

    #[test]
    fn a_sample_names_only_its_dearest_groups_and_loses_no_money() {
        let mut sums = pb::CostSample::default();
        for round in 0..3 {
            add(&mut sums, &bill((1..=100).map(|n| (format!("g{round}-{n}"), f64::from(n)))));
        }
        assert_eq!(sums.per_hour.len(), MAX_GROUPS + 1);
        assert_eq!(sums.per_hour.values().sum::<f64>(), 3.0 * 5050.0);
        assert_eq!(sums.per_hour["g0-100"], 100.0);
    }

    #[test]
    fn what_is_no_amount_of_money_counts_as_nothing() {
        let mut sums = pb::CostSample::default();
        add(&mut sums, &bill([f64::NAN, f64::INFINITY, -1.0, 2.0].map(|amount| ("a".to_owned(), amount))));
        assert_eq!(sums.per_hour["a"], 2.0);
    }
}

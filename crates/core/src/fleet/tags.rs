//! Cluster Autoscaler's `node-template` tags.

use std::collections::BTreeMap;

use crate::cloud::ScalingGroup;
use crate::names;
use crate::schema::fraction;
use crate::spec::{GroupScaleDown, NodeTemplate};
use crate::taint::Taint;
use crate::text::quote;
use crate::time::parse_duration;

pub const PREFIX: &str = "k8s.io/cluster-autoscaler/node-template/";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Tags {
    pub template: NodeTemplate,
    pub options: GroupScaleDown,
    /// Tags that could not be read. Cluster Autoscaler drops these without a word.
    pub problems: Vec<String>,
}

impl Tags {
    /// Those of the group and of its managed node group. The group's own win.
    pub fn of(group: &ScalingGroup) -> Tags {
        let mut tags = group.launch.as_ref().map(|launch| launch.tags.clone()).unwrap_or_default();
        tags.retain(|key, _| key.starts_with(PREFIX));
        tags.extend(group.tags.clone());
        Tags::read(&tags)
    }

    pub fn read(tags: &BTreeMap<String, String>) -> Tags {
        let mut read = Tags::default();
        for (key, value) in tags {
            if let Some(rest) = key.strip_prefix(PREFIX) {
                let (kind, name) = rest.split_once('/').unwrap_or((rest, ""));
                if let Err(why) = read.take(kind, name, value) {
                    read.problems.push(format!("the tag {} is ignored: {why}", quote(key)));
                }
            } else if let Some((_, label)) = key.split_once("eks:").filter(|(_, label)| !label.is_empty()) {
                read.template.labels.insert(label.to_owned(), value.clone());
            }
        }
        read
    }

    fn take(&mut self, kind: &str, name: &str, value: &str) -> Result<(), String> {
        let share = || {
            value
                .parse()
                .map_err(|_| format!("{} is not a number", quote(value)))
                .and_then(|n| fraction(&n).map(|()| Some(n)))
        };
        if matches!(kind, "label" | "resources" | "taint") {
            names::label_key(name)?;
        }
        match (kind, name) {
            ("label", _) => {
                self.template.labels.insert(name.to_owned(), value.to_owned());
            }
            ("resources", _) => {
                self.template.resources.insert(name.to_owned(), value.parse()?);
            }
            ("taint", _) => {
                let (value, effect) = value.rsplit_once(':').ok_or("write it as value:Effect")?;
                self.template.taints.push(Taint::new(name, value, effect.parse()?));
            }
            ("autoscaling-options", "scaledownutilizationthreshold") => {
                self.options.utilization_threshold = share()?
            }
            ("autoscaling-options", "scaledowngpuutilizationthreshold") => {
                self.options.gpu_utilization_threshold = share()?
            }
            ("autoscaling-options", "scaledownunneededtime") => {
                self.options.unneeded_time = Some(parse_duration(value)?)
            }
            ("autoscaling-options", "scaledownunreadytime") => {
                self.options.unready_time = Some(parse_duration(value)?)
            }
            ("autoscaling-options", "ignoredaemonsetsutilization") => {
                self.options.ignore_daemon_sets_utilization =
                    Some(value.to_lowercase().parse().map_err(|_| "write true or false")?);
            }
            _ => return Err("Slipway has no such setting".into()),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::property::check_mutants;

    #[test]
    fn a_tag_is_either_taken_under_a_valid_key_or_reported() {
        let samples = [
            "label/a.io/b=c",
            "taint/a=b:NoSchedule",
            "resources/cpu=500m",
            "autoscaling-options/scaledownunneededtime=5m",
            "autoscaling-options/scaledownutilizationthreshold=0.5",
        ];
        check_mutants(&samples, |text| {
            let (key, value) = text.split_once('=').unwrap_or((text, ""));
            let Tags { template, options, problems } =
                Tags::read(&[(format!("{PREFIX}{key}"), value.into())].into());
            let taints = template.taints.iter().map(|taint| &taint.key);
            let keys = Vec::from_iter(template.labels.keys().chain(template.resources.keys()).chain(taints));
            assert_eq!(keys.len() + usize::from(options != Default::default()) + problems.len(), 1);
            assert!(problems.is_empty() || !samples.contains(&text));
            assert!(keys.iter().all(|name| key.ends_with(*name) && names::label_key(name).is_ok()));
        });
    }
}

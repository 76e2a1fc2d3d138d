//! `slipway uninstall`.

use slipway_agent::kubernetes::Kube;
use slipway_core::text::printable;
use slipway_install::uninstall::Installation;

use super::output::{note, say};
use crate::args::Uninstall;
use crate::failure::{Exit, Failure, Result};

pub async fn uninstall(Uninstall { namespace, dry_run, force }: Uninstall) -> Result {
    let found = Installation::find(Kube::connect().await?, namespace).await?;
    let missing = "no chart has installed Slipway's agents here; to clean up after others, stop them and give --namespace";
    let installation = found.ok_or(Failure::new(Exit::NotFound, missing))?;
    let mut dependents = installation.dependents().await?;
    if !dependents.is_empty() && !force {
        dependents
            .push("those would be stranded, so nothing was changed; --force goes on all the same".into());
        return Err(Failure { exit: Exit::Conflict, lines: dependents });
    }
    for dependent in &dependents {
        note(format!("warning: {dependent}"));
    }
    let namespace = &installation.namespace;
    if dry_run {
        return say(format!(
            "The agents in {namespace} would be stopped, and their marks and state removed."
        ));
    }
    // A closed terminal must not stop the steps.
    installation.remove(force, |line| _ = say(printable(&line))).await?;
    // The chart's hook would refuse again what `--force` has let pass.
    let flags = if dependents.is_empty() { "" } else { " --no-hooks" };
    match installation.release() {
        Some(release) => say(printable(&format!(
            "All that is left is the chart's: helm uninstall {release} -n {namespace}{flags}"
        ))),
        None => Ok(()),
    }
}

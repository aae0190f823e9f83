//! Why a device node cannot be opened.

use surefoot_core::Problem;

use crate::probes::{Machine, process};

/// What is wrong with the first of these device nodes that is missing or may not be used.
pub(super) fn of_nodes(machine: &Machine, nodes: &[String], container_flags: &str) -> Option<Problem> {
    let node = nodes.iter().find(|node| !(machine.may_use)(&machine.path(node)))?;
    let problem = |why, fix| Some(Problem::new("the card cannot be reached", why, fix));
    let start = format!("Start the container with {container_flags}");
    let Some(number) = process::group_of(&machine.path(node)).map(|number| number.to_string()) else {
        if machine.is_container() {
            let fix = format!("{start}, and --group-add for the group that owns it (render or video).");
            return problem(format!("{node} is missing from this container"), fix);
        }
        let fix = "Load the card's kernel driver; `dmesg` tells why it did not start.";
        return problem(format!("{node} is missing"), fix.into());
    };
    let groups = machine.read("/etc/group").unwrap_or_default();
    let line = groups.lines().find(|line| line.split(':').nth(2) == Some(&number));
    let group = line.and_then(|line| line.split(':').next()).unwrap_or(&number);
    let fix = if machine.is_container() {
        format!("{start} --group-add {number}.")
    } else {
        format!("Run `sudo usermod -aG {group} $USER` and log in again. In a cluster's job, ask for a GPU.")
    };
    problem(format!("this user may not open {node}, which belongs to the group {group}"), fix)
}

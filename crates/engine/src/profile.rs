//! `PROFILE=1`: logs every dispatch, and then where the time went.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use surefoot_core::{Bytes, Dispatch, Graph, Node, Op, Plan, Rows, Step};

use crate::bench::traffic::node_bytes;
use crate::placement::Share;

const TARGET: &str = "surefoot::profile";

/// Whether the environment asks for a profile.
pub fn is_requested() -> bool {
    std::env::var("PROFILE").is_ok_and(|value| ["1", "true"].contains(&value.to_ascii_lowercase().as_str()))
}

#[derive(Default)]
struct Total {
    launches: u64,
    time: Duration,
    bytes: f64,
}

impl Total {
    fn add(&mut self, time: Duration, bytes: f64) {
        *self = Self { launches: self.launches + 1, time: self.time + time, bytes: self.bytes + bytes };
    }

    /// In GB/s, or nothing if it is not known.
    fn rate(&self) -> String {
        let seconds = self.time.as_secs_f64();
        if self.bytes > 0.0 && seconds > 0.0 {
            format!("{:.1}", self.bytes / seconds / 1e9)
        } else {
            String::new()
        }
    }
}

/// One for each device's part of a program, in the order of their nodes.
pub struct Profile(Vec<PartProfile>);

impl Profile {
    /// `plans` has the device of each.
    pub fn new(plans: Vec<(String, &Plan)>) -> Self {
        let mut nodes = 0;
        let part = |(device, plan): (String, &Plan)| {
            let first_node = nodes;
            nodes += plan.graph().nodes().len();
            PartProfile::new(device, plan, first_node)
        };
        Self(plans.into_iter().map(part).collect())
    }

    pub fn record(&mut self, step: &Step, dispatches: &[Dispatch]) {
        self.0.iter_mut().for_each(|part| part.record(step, dispatches));
    }
}

/// Logs where a model lies.
pub fn log_shares(shares: &[Share]) {
    for Share { id, holds, weights, memory, .. } in shares.iter().filter(|_| is_requested()) {
        tracing::info!(target: TARGET, "{id} holds {holds}: {} of weights, {} in all", Bytes(*weights), Bytes(*memory));
    }
}

/// Logs its summary when it is dropped.
struct PartProfile {
    device: String,
    /// The number that dispatches give its first node.
    first_node: usize,
    is_part: bool,
    /// The plan's, whose nodes the dispatches name.
    graph: Graph,
    steps: u64,
    /// By phase, then by op with its shapes, and kernel.
    totals: BTreeMap<&'static str, BTreeMap<(String, String), Total>>,
    /// By phase and op, for the ops that take several launches.
    wholes: BTreeMap<(&'static str, String), Total>,
}

impl PartProfile {
    /// Logs the ops that were rewritten for the device.
    fn new(device: String, plan: &Plan, first_node: usize) -> Self {
        for op in plan.rewritten() {
            tracing::info!(target: TARGET, "rewritten into simpler ops for {device}: {op}");
        }
        Self {
            device,
            first_node,
            is_part: plan.legs() > 1,
            graph: plan.graph().clone(),
            steps: 0,
            totals: BTreeMap::new(),
            wholes: BTreeMap::new(),
        }
    }

    fn record(&mut self, step: &Step, dispatches: &[Dispatch]) {
        self.steps += 1;
        let (tokens, sequences) = (step.tokens().len(), step.sequences().len());
        let phase = if tokens == sequences { "decode" } else { "prefill" };
        for Dispatch { node: index, kernel, seconds } in dispatches {
            let Some(node) = index.checked_sub(self.first_node).and_then(|it| self.graph.nodes().get(it))
            else {
                continue;
            };
            let time = Duration::try_from_secs_f64(*seconds).unwrap_or_default();
            tracing::info!(
                target: TARGET,
                "step {} ({phase}, {tokens} tokens) {}: {kernel} on {}, {:.1} µs",
                self.steps,
                self.graph.describe(node),
                self.device,
                seconds * 1e6,
            );
            let matrices: Vec<_> = node.op.matrices().into_iter().map(|id| self.graph.weight(id)).collect();
            let shapes = matrices.iter().map(|it| format!(" [{}×{} {}]", it.rows, it.cols, it.format));
            let op = node.op.name().to_owned() + &shapes.collect::<String>();
            let launches = dispatches.iter().filter(|it| it.node == *index).count();
            let mut bytes = node_bytes(&self.graph, node, self.experts_reached(node, step), sequences);
            // Beside a cache of experts, the CPU reads only those that miss.
            if matches!(node.op, Op::Experts(_)) && self.is_part {
                bytes = 0.0;
            }
            // Which launch moves the bytes is known only when an op has just one.
            if launches > 1 && bytes > 0.0 {
                let share = std::mem::take(&mut bytes) / launches as f64;
                self.wholes.entry((phase, op.clone())).or_default().add(time, share);
            }
            self.totals.entry(phase).or_default().entry((op, kernel.clone())).or_default().add(time, bytes);
        }
    }

    /// Exact for one row. The choices stay on the device, so more rows are taken to choose evenly.
    fn experts_reached(&self, node: &Node, step: &Step) -> f64 {
        let (count, chosen) = match node.op {
            Op::Experts(op) => (op.stack.count, self.graph.shape(op.choices).width / 2),
            Op::Mixture(op) => (op.stack.count, op.routing.chosen),
            _ => return 0.0,
        };
        let rows = match self.graph.shape(node.outputs[0]).rows {
            Rows::Tokens => step.tokens().len(),
            Rows::Outputs => step.wanted().len(),
        };
        count as f64 * (1.0 - (1.0 - chosen as f64 / count as f64).powf(rows as f64))
    }
}

impl Drop for PartProfile {
    fn drop(&mut self) {
        for (phase, totals) in &self.totals {
            let whole = totals.values().map(|total| total.time).sum::<Duration>().as_secs_f64();
            tracing::info!(target: TARGET, "summary of {phase} on {}: {:.3} ms", self.device, whole * 1e3);
            tracing::info!(target: TARGET, " share         ms  launches    µs each     GB/s  op: kernel");
            let mut rows: Vec<_> = totals.iter().collect();
            rows.sort_by_key(|(_, total)| Reverse(total.time));
            for ((op, kernel), total) in rows {
                let seconds = total.time.as_secs_f64();
                tracing::info!(
                    target: TARGET,
                    "{:5.1}% {:10.3} {:9} {:10.1} {:>8}  {op}: {kernel}",
                    100.0 * seconds / whole.max(f64::MIN_POSITIVE),
                    seconds * 1e3,
                    total.launches,
                    seconds * 1e6 / total.launches as f64,
                    total.rate(),
                );
            }
            for ((_, op), total) in self.wholes.iter().filter(|((own, _), _)| own == phase) {
                tracing::info!(target: TARGET, "{:>47}  {op}: its launches together", total.rate());
            }
        }
    }
}

//! Runs a step across devices, leg by leg. The host takes part all along, so a step ends inside [`Program::run`].

use std::mem::take;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError};

use surefoot_core::split::Action;
use surefoot_core::swap::Host;
use surefoot_core::{
    Buffer, CachePart, Dispatch, Error, InFlight, Output, Plan, Program, Result, STEPS_IN_FLIGHT, Step,
    SwapLayout,
};

use super::backend::Shared;
use super::hosting::{Hosting, not_hosted};
use super::stages::{Stage, Stages};

struct Part {
    program: Box<dyn Program>,
    plan: Plan,
    device: String,
    /// The number that its first node has among those of all parts.
    first_node: usize,
    step: Step,
}

impl Part {
    /// Makes a call whose error names the device, as only Surefoot's own back ends are sure to.
    fn call(&mut self, call: impl FnOnce(&mut dyn Program, &Step) -> Result<()>) -> Result<()> {
        call(&mut *self.program, &self.step).map_err(|error| match error.problem() {
            problem if problem.what().contains(&self.device) => error,
            it => Error::new(error.kind(), format!("on {}, {}", self.device, it.what()), it.why(), it.fix()),
        })
    }
}

/// A compiled [`Stage`].
struct Runner {
    /// The last has the output.
    parts: Vec<Part>,
    actions: Vec<Action>,
    boxes: Vec<Vec<f32>>,
    /// What a leg sends, on its way to the boxes.
    sending: Vec<Vec<f32>>,
}

impl Runner {
    fn run(&mut self, step: &Step, sampled: &[u32], shared: &Shared, output: &mut Output) -> Result<()> {
        let mut hosting = shared.hosting.lock().unwrap_or_else(PoisonError::into_inner);
        let last = self.parts.len() - 1;
        for (at, part) in self.parts.iter_mut().enumerate() {
            part.step.take_share(step, part.plan.graph(), sampled, at == last);
            part.call(|program, step| program.run(step))?;
        }
        (0..self.actions.len()).try_for_each(|at| self.act(at, hosting.as_mut(), shared))?;
        let (unread, mut dispatches) = (vec![0.0; step.wanted().len()], vec![]);
        self.parts[..last]
            .iter_mut()
            .try_for_each(|it| it.call(|program, step| program.resume(step, &[&unread])))?;
        for part in &mut self.parts {
            part.call(|program, _| program.wait(output))?;
            dispatches.extend(
                output.dispatches.drain(..).map(|it| Dispatch { node: part.first_node + it.node, ..it }),
            );
        }
        output.dispatches = dispatches;
        Ok(())
    }

    fn act(&mut self, at: usize, hosting: Option<&mut Hosting>, shared: &Shared) -> Result<()> {
        let Self { parts, actions, boxes, sending } = self;
        match actions[at] {
            Action::Leg { part, ref received, ref sent } => {
                let (part, received) =
                    (&mut parts[part], Vec::from_iter(received.iter().map(|&at| &boxes[at][..])));
                part.call(|program, step| program.resume(step, &received))?;
                // The host would only wait now.
                if let Some(&Action::LookUp { layer, .. }) = actions.get(at + 1) {
                    part.call(|_, _| hosting.ok_or_else(not_hosted)?.refill(layer))?;
                }
                if !sent.is_empty() {
                    sending.extend(sent.iter().map(|&at| take(&mut boxes[at])));
                    let waited = part.call(|program, step| program.sent(step, sending));
                    sent.iter().zip(sending.drain(..)).for_each(|(&at, values)| boxes[at] = values);
                    waited?;
                }
            }
            Action::LookUp { layer, chosen, choices, hits, misses } => {
                let [choices, hits, misses] =
                    boxes.get_disjoint_mut([choices, hits, misses]).map_err(|_| not_hosted())?;
                let counts =
                    hosting.ok_or_else(not_hosted)?.look_up((layer, chosen), choices, [hits, misses])?;
                shared.hits.fetch_add(counts.hits, Relaxed);
                shared.misses.fetch_add(counts.misses, Relaxed);
            }
            Action::Stream { layer, part } => {
                parts[part].call(|program, _| hosting.ok_or_else(not_hosted)?.stream(layer, program))?;
            }
        }
        Ok(())
    }
}

pub struct SplitProgram {
    plan: Plan,
    /// By rising limits.
    runners: Vec<Runner>,
    /// The one that ran the last step.
    last: usize,
    /// The token of each output, as last sampled.
    sampled: Vec<u32>,
    outputs: [Output; STEPS_IN_FLIGHT],
    in_flight: InFlight,
    shared: Arc<Shared>,
}

impl SplitProgram {
    /// There is a program for each of [`Stages::parts`], and an id for each device.
    pub(super) fn new(
        plan: Plan,
        Stages { small, large }: Stages,
        programs: Vec<Box<dyn Program>>,
        ids: Vec<String>,
        shared: Arc<Shared>,
    ) -> Self {
        let (mut programs, mut nodes) = (programs.into_iter(), 0);
        let runner = |Stage { cut, plans }| {
            let parts = cut.parts.iter().zip(plans).zip(&mut programs).map(|((part, plan), program)| {
                let (plan, first_node): (Plan, _) = (plan, nodes);
                nodes += plan.graph().nodes().len();
                Part { program, plan, device: ids[part.device].clone(), first_node, step: Step::default() }
            });
            Runner {
                parts: parts.collect(),
                actions: cut.actions,
                boxes: vec![vec![]; cut.boxes],
                sending: vec![],
            }
        };
        let runners = [small].into_iter().chain(large).map(runner).collect();
        let (sampled, outputs, in_flight) =
            (vec![0; plan.limits().outputs], Default::default(), InFlight::default());
        Self { plan, runners, last: 0, sampled, outputs, in_flight, shared }
    }

    /// Gives each device that has state its share of every one of `parts`. On the host, those lie end to end.
    fn swap<H: Host>(
        &mut self,
        mut parts: Vec<(CachePart, H)>,
        copy: impl Fn(&mut dyn Program, Vec<(CachePart, H)>) -> Result<()>,
    ) -> Result<()> {
        let whole = self.swap_layout();
        if parts
            .iter()
            .any(|(part, host)| whole.as_ref().and_then(|it| it.bytes(*part)) != Some(host.as_ref().len()))
        {
            return Err(Error::internal(
                "cannot copy a part of the cache",
                "its bytes on the host have another length",
            ));
        }
        for Part { program, .. } in &mut self.runners[0].parts {
            let Some(layout) = program.swap_layout() else { continue };
            let shares = parts.iter_mut().filter_map(|(part, host)| {
                Some((*part, host.split_front(layout.bytes(*part).filter(|&bytes| bytes > 0)?)))
            });
            let shares: Vec<_> = shares.collect();
            if !shares.is_empty() {
                copy(&mut **program, shares)?;
            }
        }
        Ok(())
    }
}

impl Program for SplitProgram {
    fn run(&mut self, step: &Step) -> Result<()> {
        self.plan.check(step)?;
        self.shared.failure.get().cloned().map_or(Ok(()), Err)?;
        let output = &mut self.outputs[self.in_flight.vacant()?];
        self.last = usize::from(step.tokens().len() > self.runners[0].parts[0].plan.limits().tokens);
        let ran = self.runners[self.last].run(step, &self.sampled, &self.shared, output);
        ran.map_err(|error| self.shared.failure.get_or_init(|| error).clone())?;
        self.sampled.iter_mut().zip(&output.tokens).for_each(|(kept, &token)| *kept = token);
        self.in_flight.start();
        Ok(())
    }

    fn parts(&self) -> Vec<(String, &Plan)> {
        self.runners
            .iter()
            .flat_map(|runner| &runner.parts)
            .map(|part| (part.device.clone(), &part.plan))
            .collect()
    }

    fn is_ready(&mut self) -> Result<bool> {
        self.in_flight.oldest().map(|_| true)
    }

    fn wait(&mut self, output: &mut Output) -> Result<()> {
        std::mem::swap(output, &mut self.outputs[self.in_flight.finish()?]);
        Ok(())
    }

    fn copy_output(&mut self, values: Range<usize>, array: &Buffer, first: usize) -> Result<()> {
        let parts = &mut self.runners[self.last].parts;
        parts.last_mut().map_or(Ok(()), |part| part.program.copy_output(values, array, first))
    }

    /// Its name has each device's layout and the sizes there, so it changes with the shares.
    fn swap_layout(&self) -> Option<SwapLayout> {
        let mut whole = SwapLayout::new("split", vec![0; self.plan.limits().pages.len()], 0);
        let has_state =
            |part: &&Part| !(part.plan.graph().caches().is_empty() && part.plan.graph().states().is_empty());
        for part in self.runners[0].parts.iter().filter(has_state) {
            let SwapLayout { name, page_bytes, slot_bytes, .. } = part.program.swap_layout()?;
            whole.name += &format!(", {name} {page_bytes:?} {slot_bytes}");
            whole.page_bytes.iter_mut().zip(page_bytes).for_each(|(sum, bytes)| *sum += bytes);
            whole.slot_bytes += slot_bytes;
        }
        Some(whole)
    }

    fn save(&mut self, parts: &mut [(CachePart, &mut [u8])]) -> Result<()> {
        self.swap(surefoot_core::swap::targets(parts), |program, mut shares| program.save(&mut shares))
    }

    fn restore(&mut self, parts: &[(CachePart, &[u8])]) -> Result<()> {
        self.swap(parts.to_vec(), |program, shares| program.restore(&shares))
    }
}

//! The pinned memory through which a paused step sends values to the host, and receives others.

use std::sync::{Arc, Mutex};
use std::{iter, thread};

use surefoot_core::{Plan, Result, Rows, Step, Value};
use surefoot_gpu::lock;

use crate::copy::{self, CopiedRun, VECTOR_BYTES};
use crate::device::Device;
use crate::kernels::Launch;
use crate::lower::BoundPlan;
use crate::lower::shape::StepShape;
use crate::memory::Pinned;
use crate::queue::{Event, Queue};

const PIECE_VALUES: usize = 1 << 19;
const MOST_THREADS: usize = 8;

/// Each of `values` with its place in a port and its length there, in numbers, if it has so many `rows`.
fn places<'a>(
    plan: &'a Plan,
    values: &'a [Value],
    rows: impl Fn(Rows) -> usize + 'a,
) -> impl Iterator<Item = (Value, usize, usize)> + 'a {
    values.iter().scan(0, move |end: &mut usize, &value| {
        let (shape, start) = (plan.graph().shape(value), *end);
        let len = rows(shape.rows) * shape.width;
        *end += len.next_multiple_of(VECTOR_BYTES / 4);
        Some((value, start, len))
    })
}

/// The card idles meanwhile, and one core would take 10 ms for a prompt's rows of Gemma 4's table.
fn copy_in_threads(to: &mut [f32], from: &[f32]) {
    let threads = (from.len() / PIECE_VALUES).min(MOST_THREADS);
    if threads < 2 {
        return to.copy_from_slice(from);
    }
    let pieces = Mutex::new(to.chunks_mut(PIECE_VALUES).zip(from.chunks(PIECE_VALUES)));
    let work = || iter::from_fn(|| lock(&pieces).next()).for_each(|(to, from)| to.copy_from_slice(from));
    thread::scope(|scope| {
        for _ in 1..threads {
            // If the system has no thread to give, the others do its part.
            let _ = thread::Builder::new().spawn_scoped(scope, work);
        }
        work();
    });
}

/// Makes `list` a copy of `values`.
pub fn replace(list: &mut Vec<f32>, values: &[f32]) {
    if list.capacity() < values.len() {
        // Its new pages are then first touched by all the threads.
        *list = vec![0.0; values.len()];
    }
    list.resize(values.len(), 0.0);
    copy_in_threads(list, values);
}

pub struct Exchanger {
    /// Legs use them in turn, so that one can be filled while the leg before has yet to read the other.
    inboxes: [Pinned; 2],
    outbox: Pinned,
    /// The ends of the last even leg and the last odd one.
    ends: [Event; 2],
}

impl Exchanger {
    pub fn new(device: &Arc<Device>, plan: &Plan) -> Result<Self> {
        let limits = plan.limits();
        let most_rows = |rows| if rows == Rows::Tokens { limits.tokens } else { limits.outputs };
        let bytes =
            |values| places(plan, values, most_rows).last().map_or(0, |(_, start, len)| 4 * (start + len));
        let port = |sizes: &mut dyn Iterator<Item = usize>| Pinned::new(device, sizes.max().unwrap_or(0));
        let inbox =
            |first| port(&mut (first..plan.legs()).step_by(2).map(|leg| bytes(plan.leg(leg).received)));
        Ok(Self {
            inboxes: [inbox(0)?, inbox(1)?],
            outbox: port(&mut (0..plan.legs()).filter_map(|leg| plan.leg(leg).sent).map(bytes))?,
            ends: [Event::new(device, false)?, Event::new(device, false)?],
        })
    }

    /// The launches that come before the nodes of a leg, and those that come after.
    pub fn launches(&self, bound: &BoundPlan, shape: &StepShape, number: usize) -> [Vec<Launch>; 2] {
        let leg = bound.plan.leg(number);
        let copies = |values, port: &Pinned, is_in: bool| {
            let each = places(&bound.plan, values, |rows| shape.rows(rows)).map(|(value, start, len)| {
                let (host, card) = (port.address + 4 * start as u64, bound.value(value));
                if is_in { CopiedRun::new(host, card, 4 * len) } else { CopiedRun::new(card, host, 4 * len) }
            });
            copy::launches(&Vec::from_iter(each))
        };
        [
            copies(leg.received, &self.inboxes[number % 2], true),
            copies(leg.sent.unwrap_or(&[]), &self.outbox, false),
        ]
    }

    /// Puts what a leg receives where it will look. A row of padding repeats the last, as it does in every kernel.
    pub fn post(&mut self, plan: &Plan, shape: &StepShape, number: usize, received: &[&[f32]]) -> Result<()> {
        if !received.is_empty() {
            self.ends[number % 2].wait()?;
        }
        let inbox = self.inboxes[number % 2].contents::<f32>();
        for ((value, start, len), given) in
            places(plan, plan.leg(number).received, |rows| shape.rows(rows)).zip(received)
        {
            let (width, (rows, padding)) =
                (plan.graph().shape(value).width, inbox[start..][..len].split_at_mut(given.len()));
            copy_in_threads(rows, given);
            padding.chunks_mut(width).for_each(|row| row.copy_from_slice(&given[given.len() - width..]));
        }
        Ok(())
    }

    pub fn mark_end(&self, queue: &Queue, number: usize) -> Result<()> {
        queue.mark(&self.ends[number % 2])
    }

    /// Waits for the leg before that at which a step is `paused`, and gives what it sends.
    pub fn collect(
        &mut self,
        plan: &Plan,
        (step, shape): (&Step, &StepShape),
        paused: Option<usize>,
        lists: &mut [Vec<f32>],
    ) -> Result<()> {
        let sent = plan.sent_before(paused)?;
        self.ends[paused.map_or(0, |next| (next - 1) % 2)].wait()?;
        for ((value, start, _), list) in places(plan, sent, |rows| shape.rows(rows)).zip(lists) {
            replace(list, &self.outbox.contents()[start..][..plan.len(value, step)]);
        }
        Ok(())
    }
}

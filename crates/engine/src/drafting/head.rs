//! Drafts from a model's prediction head.
//!
//! The head sees only the reply: each token with the hidden row that it was drawn from. So a prompt costs it nothing, and a
//! prefix needs nothing of it. Each sequence has a *lane* of the head's cache, which starts over when it is full.

use surefoot_core::{Backend, Buffer, FileTable, Graph, Limits, Op, PAGE_TOKENS, Plan, Result, Sampling};
use surefoot_models::PredictionHead;

use crate::driver::Driver;
use crate::scheduler::{Drafter, Job, MOST_ROWS, RequestId};
use crate::sizing::{Layout, Sizing};

pub fn lay_out(
    head: &PredictionHead,
    backend: &dyn Backend,
    sizing: &Sizing,
    lanes: usize,
    model: &Layout,
) -> Result<Layout> {
    let ((graph, weights, _), context) = (head.build(sizing.quant)?, head.context());
    let shared = shared_output(&graph, &model.graph).map_or(0, |[own, _]| graph.weights()[own].bytes());
    let limits =
        Limits::new(lanes * MOST_ROWS, lanes, lanes, context, vec![lanes * context.div_ceil(PAGE_TOKENS)]);
    let mut layout = Layout::new(graph, weights, backend, limits)?;
    layout.footprint.weights = layout.footprint.weights.saturating_sub(shared);
    Ok(layout)
}

/// The index of the output matrix among the head's weights and among the model's, if it is the same in both.
pub fn shared_output(head: &Graph, model: &Graph) -> Option<[usize; 2]> {
    let last = head.nodes().iter().rfind(|node| matches!(node.op, Op::Linear(_)))?;
    let own = *last.op.matrices().first()?;
    Some([own.index(), model.weights().iter().position(|info| info == head.weight(own))?])
}

struct Lane {
    owner: Option<RequestId>,
    pages: Vec<u32>,
    /// The positions that have the model's own hidden rows.
    len: usize,
}

/// What a sequence feeds in one pass.
struct Feed {
    job: usize,
    lane: usize,
    start: usize,
    tokens: Vec<u32>,
    sampling: Sampling,
}

pub struct HeadDrafter {
    driver: Driver,
    embeddings: FileTable,
    context: usize,
    vocabulary: usize,
    width: usize,
    /// The least recently used comes first.
    lanes: Vec<Lane>,
    /// The embeddings and the hidden rows of the next pass.
    embedded: Vec<f32>,
    hidden: Vec<f32>,
}

impl HeadDrafter {
    pub fn new(
        backend: &dyn Backend,
        plan: Plan,
        weights: Vec<Buffer>,
        embeddings: FileTable,
    ) -> Result<Self> {
        let (graph, &Limits { context, sequences, .. }) = (plan.graph(), plan.limits());
        let pages = context.div_ceil(PAGE_TOKENS) as u32;
        let lane =
            |lane: u32| Lane { owner: None, pages: (lane * pages..(lane + 1) * pages).collect(), len: 0 };
        Ok(Self {
            embeddings,
            context,
            vocabulary: graph.shape(graph.output()).width,
            width: graph.hidden().map_or(0, |hidden| graph.shape(hidden).width),
            lanes: (0..sequences as u32).map(lane).collect(),
            embedded: vec![],
            hidden: vec![],
            driver: Driver::compile(backend, plan, weights)?,
        })
    }

    /// Moves the lane of `id` to the end, or makes the least recently used its own.
    fn take_lane(&mut self, id: RequestId) {
        let mut lane = self.lanes.remove(self.lanes.iter().position(|it| it.owner == Some(id)).unwrap_or(0));
        if lane.owner.replace(id) != Some(id) {
            lane.len = 0;
        }
        self.lanes.push(lane);
    }

    /// What a job feeds first: its tokens since the last, whose rows join `hidden`.
    fn open(&mut self, number: usize, (id, job): &(RequestId, Job)) -> Option<Feed> {
        let lane = self.lanes.iter().position(|it| it.owner == Some(*id))?;
        let (rows, len) = ((job.hidden.len() / self.width).min(self.context), &mut self.lanes[lane].len);
        let start = if *len + rows + job.count > self.context { 0 } else { *len };
        *len = start + rows;
        self.hidden.extend_from_slice(&job.hidden[job.hidden.len() - rows * self.width..]);
        let sampling = job.sampling?.ahead_by((job.tokens.len() - *len) as u64);
        Some(Feed {
            job: number,
            lane,
            start,
            tokens: job.tokens[job.tokens.len() - rows..].to_vec(),
            sampling,
        })
    }

    /// Draws a token for each of `feeds`, and unless this `is_last`, reads their hidden rows.
    fn pass(&mut self, feeds: &[Feed], is_last: bool) -> Result<()> {
        let step = &mut self.driver.step;
        step.clear();
        for feed in feeds {
            let rows = step.push_sequence(&feed.tokens, feed.start, &[&self.lanes[feed.lane].pages], None);
            step.want(rows.end - 1, feed.sampling, &[], &[]);
        }
        if !is_last {
            step.read_hidden();
        }
        self.embedded.resize(step.tokens().len() * self.embeddings.0.width(), 0.0);
        self.driver.start()?;
        self.embeddings.0.read(self.driver.step.tokens(), &mut self.embedded)?;
        self.driver.program.resume(&self.driver.step, &[&self.embedded, &self.hidden])?;
        self.hidden.clear();
        self.driver.wait()
    }
}

impl Drafter for HeadDrafter {
    fn hidden_width(&self) -> Option<usize> {
        Some(self.width)
    }

    fn context(&self) -> usize {
        usize::MAX
    }

    fn draft(&mut self, jobs: &mut [(RequestId, Job)]) -> Result<()> {
        // Those who have a lane go first, so that none loses it to another of these jobs.
        jobs.sort_by_key(|job| self.lanes.iter().all(|lane| lane.owner != Some(job.0)));
        jobs.iter().for_each(|job| self.take_lane(job.0));
        let mut feeds = Vec::from_iter(jobs.iter().enumerate().filter_map(|(at, job)| self.open(at, job)));
        while !feeds.is_empty() {
            let is_last =
                feeds.iter().map(|feed| &jobs[feed.job].1).all(|job| job.drafts.len() + 1 >= job.count);
            self.pass(&feeds, is_last)?;
            let (output, mut place) = (&self.driver.output, 0..);
            feeds.retain_mut(|feed| {
                let (at, job) = (place.next().unwrap_or(0), &mut jobs[feed.job].1);
                let Some(&token) = output.tokens.get(at).filter(|&&it| (it as usize) < self.vocabulary)
                else {
                    return false;
                };
                job.drafts.push(token);
                (feed.start, feed.tokens) = (feed.start + feed.tokens.len(), vec![token]);
                let row = output.values.get(at * self.width..(at + 1) * self.width);
                let row = row.filter(|_| job.drafts.len() < job.count && feed.start < self.context);
                row.inspect(|row| self.hidden.extend_from_slice(row)).is_some()
            });
        }
        Ok(())
    }
}

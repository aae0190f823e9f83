//! Drafts from a small model. It has an engine of its own, and so keeps its own prefixes from turn to turn.

use surefoot_core::{Backend, Buffer, Plan, Result, Sampling};

use crate::engine::Engine;
use crate::scheduler::{Drafter, Event, Job, Partings, Request, RequestId, Steering, Task};

/// A request that follows one of the large model's.
struct Follower {
    leader: RequestId,
    id: RequestId,
    /// The leader's, with 0 for any that this model lacks.
    tokens: Vec<u32>,
    has_failed: bool,
}

pub struct SmallModel {
    engine: Engine,
    context: usize,
    vocabulary: usize,
    followers: Vec<Follower>,
}

impl SmallModel {
    pub fn new(backend: &dyn Backend, plan: Plan, weights: Vec<Buffer>) -> Result<Self> {
        let (context, vocabulary) = (plan.limits().context, plan.graph().vocabulary());
        Ok(Self { engine: Engine::compile(backend, plan, weights)?, context, vocabulary, followers: vec![] })
    }

    /// Brings the job's follower up to date, or starts one.
    fn follow(&mut self, leader: RequestId, job: &Job) -> Result<()> {
        let known = |&token: &u32| if (token as usize) < self.vocabulary { token } else { 0 };
        if let Some(at) = self.followers.iter().position(|it| it.leader == leader) {
            let Follower { id, tokens, has_failed, .. } = &mut self.followers[at];
            tokens.extend(job.tokens[tokens.len()..].iter().map(known));
            if *has_failed || self.engine.lock().work.redraw(*id, tokens, job.count) {
                return Ok(());
            }
            self.engine.release(self.followers.remove(at).id);
        }
        let task = Task::Generate {
            sampling: Sampling { repeat_penalty: 1.0, ..job.sampling.unwrap_or(Sampling::GREEDY) },
            max_tokens: usize::MAX,
            end_tokens: vec![],
            steering: Steering::default(),
            logprobs: None,
            salt: job.salt,
            partings: Partings::default(),
        };
        let tokens = Vec::from_iter(job.tokens.iter().map(known));
        let id = self.engine.submit(Request {
            tokens: tokens.clone(),
            adapter: None,
            images: Default::default(),
            task,
        })?;
        self.engine.lock().work.redraw(id, &tokens, job.count);
        self.followers.push(Follower { leader, id, tokens, has_failed: false });
        Ok(())
    }
}

impl Drafter for SmallModel {
    fn hidden_width(&self) -> Option<usize> {
        None
    }

    fn context(&self) -> usize {
        self.context
    }

    fn draft(&mut self, jobs: &mut [(RequestId, Job)]) -> Result<()> {
        // One that is needed again finds its prefix.
        let unneeded =
            self.followers.extract_if(.., |follower| jobs.iter().all(|job| job.0 != follower.leader));
        unneeded.for_each(|follower| self.engine.release(follower.id));
        jobs.iter().try_for_each(|(leader, job)| self.follow(*leader, job))?;
        let (steps, mut before) = (|| self.engine.lock().work.steps(), None);
        while before.replace(steps()) != Some(steps()) {
            self.engine.advance(&[]);
        }
        for follower in &mut self.followers {
            let Some((_, job)) = jobs.iter_mut().find(|job| job.0 == follower.leader) else { continue };
            loop {
                match self.engine.poll(follower.id) {
                    Some(Event::Token(token)) => job.drafts.push(token),
                    other => break follower.has_failed = other.is_some(),
                }
            }
        }
        self.engine.failure().map_or(Ok(()), Err)
    }
}

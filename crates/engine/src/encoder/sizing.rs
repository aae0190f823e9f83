//! Chooses the length limit and the size of a step, and says whether they fit a device.

use surefoot_core::{Backend, Bytes, Error, ErrorKind, Graph, Limits, PAGE_TOKENS, Problem, Result, setting};
use surefoot_devices::Opened;
use surefoot_models::{Embedding, Recipe};

use crate::names;
use crate::sizing::{HEADROOM, Layout, is_host, last_remedy, per_token, with_passing_slots};

/// A GPU's usual step is sized for a model with about this many weights. A smaller one gets a
/// step that is as much longer, or the launches would outlast the arithmetic.
const USUAL_WEIGHTS: usize = 1_000_000_000;

/// Past this a longer step gains under 2% on an H100.
const LONGEST_STEP: usize = 16_384;

/// A step has room for texts that are this short on average.
const SHORT_TEXT: usize = 8;

/// A default length limit is not made shorter than this to fit a device.
const SHORTEST_DEFAULT: usize = 2_048;

/// The settings that decide how much memory an encoder takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct EncoderSizing {
    /// Quantizes the weights while they load.
    pub quant: Option<Recipe>,
    /// The most tokens of a text. By default the model's own limit.
    pub max_tokens: Option<usize>,
    /// The most tokens that are computed at once. By default what suits the device.
    pub batch_tokens: Option<usize>,
}

impl EncoderSizing {
    /// The layout that takes no more than `free`, or else the smallest that would be accepted.
    pub(crate) fn choose(&self, model: &Embedding, backend: &dyn Backend, free: u64) -> Result<Layout> {
        let wanted = self.max_tokens.unwrap_or(model.conventions().max_tokens);
        if !(1..=model.context()).contains(&wanted) {
            let what = format!("cannot take texts of up to {wanted} tokens");
            let why = format!("this model has positions for {}", model.context());
            return Err(Error::new(ErrorKind::Usage, what, why, format!("Give 1 to {}.", model.context())));
        }
        let graph = model.build(wanted, self.quant)?.0;
        let (mut context, mut tokens) = (wanted, self.step_tokens(backend, &graph, wanted)?);
        loop {
            let layout = self.lay_out(model, backend, context, tokens)?;
            if layout.needed <= free.saturating_sub(HEADROOM) {
                return Ok(layout);
            } else if self.batch_tokens.is_none() && tokens > backend.step_tokens() {
                tokens /= 2;
            } else if self.max_tokens.is_none() && context > SHORTEST_DEFAULT {
                context = (context / 2).max(SHORTEST_DEFAULT);
            } else {
                return Ok(layout);
            }
        }
    }

    /// The first device, from `opened` on, that takes the model, and what [`fit`](Self::fit) gives for it.
    pub(crate) fn settle(
        &self,
        model: &Embedding,
        opened: Opened,
    ) -> Result<(Opened, (Layout, Option<Problem>))> {
        opened.require_single("a model that embeds or ranks")?;
        opened.settle(|opened| self.fit(model, opened))
    }

    /// The layout for `opened`, with a warning if texts had to be limited further to make it fit.
    pub(crate) fn fit(&self, model: &Embedding, opened: &Opened) -> Result<(Layout, Option<Problem>)> {
        let (backend, free) =
            (opened.backend().as_ref(), opened.memory().map_or(u64::MAX, |memory| memory.free));
        let layout = self.choose(model, backend, free)?;
        let (context, wanted) =
            (layout.plan.limits().context, self.max_tokens.unwrap_or(model.conventions().max_tokens));
        let device = backend.describe();
        if layout.needed > free {
            let (quant, length) = (setting("quant"), setting(names::max_tokens()));
            let fix = format!("Try {quant}, a lower {length}, or {}.", last_remedy(device.kind));
            return Err(layout.too_large(&device.id, &format!("for texts of {context} tokens"), free, fix));
        }
        let warning = (context < wanted).then(|| {
            Problem::new(
                format!("texts are limited to {context} tokens, not {wanted}"),
                format!("{} has only {} free", device.id, Bytes(free)),
                format!("Free some memory or use {} for longer ones.", setting("quant")),
            )
        });
        Ok((layout, warning))
    }

    fn step_tokens(&self, backend: &dyn Backend, graph: &Graph, context: usize) -> Result<usize> {
        if let Some(tokens) = self.batch_tokens {
            let range = if graph.looks_ahead() { context } else { 1 }..=context.max(16 * LONGEST_STEP);
            let (why, fix) =
                ("a batch must hold a whole text, and fit in memory", range.clone().into_inner());
            return Some(tokens).filter(|tokens| range.contains(tokens)).ok_or_else(|| {
                let what = format!("cannot use batches of {tokens} tokens");
                Error::new(ErrorKind::Usage, what, why, format!("Give {} to {}.", fix.0, fix.1))
            });
        }
        if is_host(backend) {
            return Ok(backend.step_tokens());
        }
        let weights = per_token(graph, |matrix| matrix.rows.saturating_mul(matrix.cols) as u64);
        let weights = usize::try_from(weights).unwrap_or(usize::MAX).max(1);
        Ok(backend.step_tokens().saturating_mul((USUAL_WEIGHTS / weights).max(1)).min(LONGEST_STEP))
    }

    fn lay_out(
        &self,
        model: &Embedding,
        backend: &dyn Backend,
        context: usize,
        tokens: usize,
    ) -> Result<Layout> {
        let (graph, weights) = model.build(context, self.quant)?;
        // A decoder can take a long text a part at a time, and an encoder cannot.
        let tokens = if graph.looks_ahead() { tokens.max(context) } else { tokens };
        let sequences = tokens.div_ceil(SHORT_TEXT);
        let pages = vec![context.max(2 * tokens).div_ceil(PAGE_TOKENS); graph.windows().len()];
        let limits = with_passing_slots(Limits::new(tokens, sequences, sequences, context, pages), &graph);
        let layout = Layout::new(graph, weights, backend, limits)?;
        backend.check(layout.plan.graph())?;
        Ok(layout)
    }
}

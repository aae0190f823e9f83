//! Chooses the context and the limits of a program, and says whether they fit a device.

use surefoot_core::{
    Backend, Bytes, CacheFormat, DeviceKind, Error, ErrorKind, Footprint, Graph, Limits, Node, Op,
    PAGE_TOKENS, Plan, Result, StateInfo, WeightInfo, setting,
};
use surefoot_devices::Room;
use surefoot_models::{Checkpoint, Recipe, Spec, Weights};

use crate::load_options::Speculate;
use crate::names;
use crate::scheduler::{MOST_ROWS, window_pages};

/// The default context is no longer than this, however long the model's is, unless the cache is larger.
const LONGEST_DEFAULT_CONTEXT: usize = 32_768;

/// The default context is not made shorter than this to fit a device.
const SHORTEST_DEFAULT_CONTEXT: usize = 4_096;

/// A default context leaves this much memory to the driver and to other programs.
pub(crate) const HEADROOM: u64 = 256 << 20;

/// Fewer rows are scored in a step if their logits would take more than this.
const MOST_LOGIT_BYTES: usize = 320 << 20;

/// The most sequences in a step.
const MOST_SEQUENCES: usize = 1024;

/// Page numbers must fit in 31 bits. No device holds a cache of this length.
const MOST_CACHE_TOKENS: usize = u32::MAX as usize;

/// What recipes are suggested to a model that does not fit, best first.
const SMALLER_RECIPES: [&str; 6] = ["f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"];

/// A roomy cache has no more than this many tokens for each sequence.
const ROOMY_TOKENS: usize = 4_096;

/// Room for so many checkpoints comes before any other use of spare memory: a system message, the user's last turn,
/// a prompt's end and a reply's.
const FEW_CHECKPOINTS: usize = 4;

/// A sole model's context grows only into memory that so many more slots have left.
const SLOTS_BEFORE_CONTEXT: usize = 16;

/// With [`HEADROOM`], what a sole model's long context leaves of a card, which may also drive a desktop.
const CARD_MARGIN: u64 = 768 << 20;

/// What slots and checkpoints may take of a device that does not tell how much is free.
const UNKNOWN_SPARE: u64 = 256 << 20;

/// The texts of one step of embeddings or of `forward` have at most this much recurrent state, or are one.
const PASSING_SLOT_BYTES: u64 = 512 << 20;

/// How many tokens the cache holds, for all sequences together. It always holds one whole context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheSize {
    /// At least so many.
    Tokens(usize),
    /// Up to 4,096 for each sequence, in half of a card's spare memory or an eighth of the host's. A default context
    /// grows towards the model's own in that memory too.
    Roomy,
}

/// The settings that decide how much memory a model takes.
#[derive(Clone, Debug)]
pub struct Sizing {
    /// Quantizes the weights while they load.
    pub quant: Option<Recipe>,
    /// How keys and values are stored.
    pub kv_cache: CacheFormat,
    /// Positions in a sequence. By default the least of the model's, `longest_context` and what fits.
    pub context: Option<usize>,
    /// Bounds the default context, unless the `cache` is roomy or holds more tokens.
    pub longest_context: usize,
    /// Whether no other model will be loaded beside it. With a roomy cache, its default context may then take nearly
    /// all of a card's spare memory, or half of the host's.
    pub is_sole_model: bool,
    /// Sequences in a step. They share a cache that is as long as the context, or longer by `reserve`.
    pub sequences: usize,
    /// Tokens that every one of the sequences must be able to hold at the same time.
    pub reserve: usize,
    /// How far the cache goes beyond that.
    pub cache: CacheSize,
    /// Rows of logits that a step should be able to give, if that is more than one a sequence.
    pub scored_rows: usize,
    /// Whether later prompts may start as earlier ones did, so that checkpoints are worth their memory and time.
    pub checkpoints: bool,
    /// Where drafts come from. Verifying them takes rows of logits, and a second slot for each sequence that has any.
    pub speculate: Speculate,
    /// The rows of an image that cannot be cut, which the pages of each window must have room for.
    pub image_rows: usize,
}

impl Default for Sizing {
    fn default() -> Self {
        Self {
            quant: None,
            kv_cache: CacheFormat::F16,
            context: None,
            longest_context: LONGEST_DEFAULT_CONTEXT,
            is_sole_model: false,
            sequences: 1,
            reserve: 0,
            cache: CacheSize::Tokens(0),
            scored_rows: 0,
            checkpoints: true,
            speculate: Speculate::Off,
            image_rows: 0,
        }
    }
}

impl Sizing {
    /// The context that a model whose own is `own` gets on a device with ample memory.
    pub fn ample_context(&self, own: usize) -> usize {
        match self.cache {
            CacheSize::Roomy if self.context.is_none() => own.max(self.reserve),
            _ => self.usual_context(own),
        }
    }

    fn usual_context(&self, own: usize) -> usize {
        let cached = if let CacheSize::Tokens(tokens) = self.cache { tokens } else { 0 };
        self.context.unwrap_or(own.min(self.longest_context.max(cached)).max(self.reserve))
    }

    /// The context that it gets if it fits at all. Only spare memory makes it longer.
    pub(crate) fn wanted_context(&self, spec: &Spec) -> Result<usize> {
        let Sizing { context, sequences, reserve, .. } = *self;
        let usage =
            |why: String, fix: &str| Err(Error::new(ErrorKind::Usage, "cannot load the model", why, fix));
        if !(1..=MOST_SEQUENCES).contains(&sequences) {
            return usage(
                format!("a batch of {sequences} is out of range"),
                &format!("Give from 1 to {MOST_SEQUENCES}."),
            );
        }
        if context == Some(0) {
            return usage("the context is 0".into(), "Give a context of 1 or more.");
        }
        let most = spec.longest_context();
        let wanted = self.usual_context(spec.default_context());
        let (needed, limit, whose) =
            if wanted > most { (wanted, most, "this model's") } else { (reserve, wanted, "the") };
        if needed > limit {
            let (what, why) = (format!("cannot hold {needed} tokens"), format!("{whose} context is {limit}"));
            let fix = format!("Use {limit} tokens or fewer.");
            return Err(Error::new(ErrorKind::ContextLength, what, why, fix));
        }
        Ok(wanted)
    }
}

/// A model laid out for one back end. No weight has been read.
pub struct Layout {
    /// Not fused.
    pub graph: Graph,
    pub weights: Weights,
    pub plan: Plan,
    pub footprint: Footprint,
    /// The footprint, and what else a run takes from the same memory.
    pub needed: u64,
    /// The back end that it is laid out for, if that is several devices.
    #[cfg(not(target_family = "wasm"))]
    pub split: Option<std::sync::Arc<crate::split::Split>>,
}

impl Layout {
    pub fn new(graph: Graph, weights: Weights, backend: &dyn Backend, limits: Limits) -> Result<Self> {
        let plan = Plan::for_backend(&graph, backend, limits)?;
        let footprint = backend.footprint(&plan);
        let needed =
            footprint.total().saturating_add(if is_host(backend) { process_bytes(&graph) } else { 0 });
        Ok(Self {
            graph,
            weights,
            plan,
            footprint,
            needed,
            #[cfg(not(target_family = "wasm"))]
            split: None,
        })
    }

    /// The error for a device that has only `free`. `size` says in words what this layout is for.
    pub fn too_large(&self, device: &str, size: &str, free: u64, fix: String) -> Error {
        let why = format!("it needs {} {size}, and {} is free", Bytes(self.needed), Bytes(free));
        Error::new(ErrorKind::OutOfMemory, format!("{device} cannot hold this model"), why, fix)
    }
}

/// Sizes one model for one device.
pub struct Sizer<'a> {
    pub checkpoint: &'a Checkpoint,
    pub sizing: &'a Sizing,
    pub backend: &'a dyn Backend,
    /// `None` where the device does not tell, and then anything is taken to fit.
    pub free: Option<u64>,
    /// What a limit leaves to other programs already.
    pub unclaimed: u64,
    /// The most tokens in a step.
    pub step_tokens: usize,
}

impl<'a> Sizer<'a> {
    pub fn new(checkpoint: &'a Checkpoint, sizing: &'a Sizing, room: &'a Room) -> Self {
        Self { unclaimed: room.unclaimed, ..Self::on(checkpoint, sizing, room.backend.as_ref(), room.free) }
    }

    pub fn on(
        checkpoint: &'a Checkpoint,
        sizing: &'a Sizing,
        backend: &'a dyn Backend,
        free: Option<u64>,
    ) -> Self {
        Self { checkpoint, sizing, backend, free, unclaimed: 0, step_tokens: backend.step_tokens() }
    }

    /// How much of what is free must be left, for `bytes` to stay free in all.
    fn leaving(&self, bytes: u64) -> u64 {
        bytes.saturating_sub(self.unclaimed)
    }

    /// The layout with the context that was asked for, or the default one. Refused if it cannot fit.
    pub fn fit(&self) -> Result<Layout> {
        self.fit_or(&|| None)
    }

    /// The same, where a refusal also names the other device that `elsewhere` gives.
    pub fn fit_or(&self, elsewhere: &dyn Fn() -> Option<String>) -> Result<Layout> {
        let layout = self.choose()?;
        match self.free {
            Some(free) if layout.needed > free => return Err(self.too_small(&layout, free, elsewhere())?),
            _ => self.backend.check_limits(&layout.plan)?,
        }
        let (layout, extra) = self.with_extra_state(layout)?;
        if self.sizing.cache != CacheSize::Roomy {
            return Ok(layout);
        }
        let ceiling = layout.needed.saturating_add(self.spare(&layout).unwrap_or(0) / self.share());
        let (layout, extra) = self.with_longer_context(layout, extra, ceiling)?;
        let (context, spare) = (layout.plan.limits().context, ceiling.saturating_sub(layout.needed));
        let page_bytes: u64 = layout.graph.caches().iter().map(|cache| cache.page_bytes()).sum();
        let affordable =
            usize::try_from(spare / page_bytes.max(1) * PAGE_TOKENS as u64).unwrap_or(usize::MAX);
        let most = context.saturating_add(affordable).min(self.sizing.sequences * context.min(ROOMY_TOKENS));
        let with_cache = |tokens| {
            let sizing = Sizing { cache: CacheSize::Tokens(tokens), ..self.sizing.clone() };
            Sizer { sizing: &sizing, ..*self }.lay_out_with(context, sizing.quant, extra)
        };
        with_cache(self.most_tokens_within(self.free.unwrap_or(u64::MAX), most, with_cache)?)
    }

    /// `usual`, which has `extra` slots, with a default context that is as near the model's own as memory allows.
    /// Beside other models it needs no more than `ceiling`. A context that would change the results is never chosen:
    /// see [`Spec::default_context`].
    fn with_longer_context(&self, usual: Layout, extra: usize, ceiling: u64) -> Result<(Layout, usize)> {
        let (spec, Sizing { is_sole_model, quant, .. }) = (self.checkpoint.spec(), self.sizing);
        let (shortest, own) =
            (usual.plan.limits().context, self.sizing.ample_context(spec.default_context()));
        if shortest >= own || shortest < self.sizing.wanted_context(spec)? {
            return Ok((usual, extra));
        }
        let (budget, kept) = match self.free {
            None => (usual.needed.saturating_add(UNKNOWN_SPARE), extra),
            Some(_) if !is_sole_model => (ceiling, extra),
            Some(free) if self.is_card() => (
                free.saturating_sub(self.leaving(HEADROOM + CARD_MARGIN)).max(ceiling),
                extra.min(SLOTS_BEFORE_CONTEXT),
            ),
            // The host commits a page when it is first used, but a server uses them all in the end.
            Some(_) => (usual.needed + self.spare(&usual).unwrap_or(0) / 2, extra.min(SLOTS_BEFORE_CONTEXT)),
        };
        let context =
            self.most_tokens_within(budget, own, |context| self.lay_out_with(context, *quant, kept))?;
        if context <= shortest {
            return Ok((usual, extra));
        }
        // More slots may still fit, and a window that hid nothing of the shorter context now needs checkpoints.
        let (_, more) = self.with_extra_state(self.lay_out(context, *quant)?)?;
        let more = largest(more, |more| Ok(self.fits(&self.lay_out_with(context, *quant, more)?, budget)))?;
        Ok((self.lay_out_with(context, *quant, more.max(kept))?, more.max(kept)))
    }

    fn is_card(&self) -> bool {
        self.backend.describe().kind == DeviceKind::Discrete
    }

    fn fits(&self, layout: &Layout, budget: u64) -> bool {
        layout.needed <= budget && self.backend.check_limits(&layout.plan).is_ok()
    }

    fn spare(&self, layout: &Layout) -> Option<u64> {
        self.free.map(|free| free.saturating_sub(layout.needed).saturating_sub(self.leaving(HEADROOM)))
    }

    /// One part in so many of the spare memory may go to each thing that is merely good to have.
    fn share(&self) -> u64 {
        if self.is_card() { 2 } else { 8 }
    }

    /// `least` with room for the slots of a whole batch and for checkpoints, as far as memory is spare.
    /// Also gives how many more sequences' state that is.
    fn with_extra_state(&self, least: Layout) -> Result<(Layout, usize)> {
        let Sizing { sequences, checkpoints, cache, quant, .. } = *self.sizing;
        let (limits, has_windows) = (least.plan.limits(), least.graph.windows().iter().any(Option::is_some));
        let few = if checkpoints { FEW_CHECKPOINTS } else { 0 };
        let wanted = match limits.state_slots {
            0 if has_windows => few,
            0 => 0,
            // A server's clients come back to their conversations while others' replies run.
            slots if checkpoints && cache == CacheSize::Roomy => 2 * sequences - slots + few,
            slots => sequences - slots + few + usize::from(self.sizing.speculate != Speculate::Off),
        };
        if wanted == 0 {
            return Ok((least, 0));
        }
        let spare = self.spare(&least);
        let lay_out = |extra| self.lay_out_with(limits.context, quant, extra);
        let is_affordable = |extra, layout: &Layout| {
            let share = if extra <= FEW_CHECKPOINTS { 1 } else { self.share() };
            self.fits(layout, least.needed.saturating_add(spare.map_or(UNKNOWN_SPARE, |spare| spare / share)))
        };
        let extra = largest(wanted, |extra| Ok(is_affordable(extra, &lay_out(extra)?)))?;
        Ok((lay_out(extra)?, extra))
    }

    /// As [`Sizer::fit`], but gives the smallest layout that would be accepted if none fits.
    pub fn choose(&self) -> Result<Layout> {
        let wanted = self.sizing.wanted_context(self.checkpoint.spec())?;
        let layout = self.lay_out(wanted, self.sizing.quant)?;
        self.backend.check(layout.plan.graph())?;
        // Without checkpoints, every turn of a chat with a recurrent model would compute the whole context again.
        let checkpoints = if self.sizing.checkpoints { FEW_CHECKPOINTS as u64 } else { 0 };
        let set_aside =
            self.leaving(HEADROOM).saturating_add(checkpoints.saturating_mul(slot_bytes(&layout.graph)));
        let budget = self.free.map_or(u64::MAX, |free| free.saturating_sub(set_aside));
        if self.sizing.context.is_some() || self.fits(&layout, budget) {
            return Ok(layout);
        }
        let shortest = wanted.min(SHORTEST_DEFAULT_CONTEXT.max(self.sizing.reserve));
        self.lay_out(self.longest_within(budget, wanted)?.max(shortest), self.sizing.quant)
    }

    /// The longest context up to `most` that needs no more than `budget`; 0 if there is none.
    pub fn longest_within(&self, budget: u64, most: usize) -> Result<usize> {
        self.most_tokens_within(budget, most, |context| self.lay_out(context, self.sizing.quant))
    }

    /// `most`, or else the most tokens in whole pages, whose layout fits `budget`; 0 if there are none.
    fn most_tokens_within(
        &self,
        budget: u64,
        most: usize,
        lay_out: impl Fn(usize) -> Result<Layout>,
    ) -> Result<usize> {
        let tokens = |pages: usize| most.min(pages * PAGE_TOKENS);
        largest(most.div_ceil(PAGE_TOKENS), |pages| Ok(self.fits(&lay_out(tokens(pages))?, budget)))
            .map(tokens)
    }

    /// The layout of a model that drafts, whose sequences each keep a second slot to go back to.
    #[cfg(not(target_family = "wasm"))]
    pub fn for_drafting(&self) -> Result<Layout> {
        let extra = 2 * self.sizing.sequences - 1 + if self.sizing.checkpoints { FEW_CHECKPOINTS } else { 0 };
        self.lay_out_with(self.sizing.wanted_context(self.checkpoint.spec())?, self.sizing.quant, extra)
    }

    fn lay_out(&self, context: usize, quant: Option<Recipe>) -> Result<Layout> {
        self.lay_out_with(context, quant, 0)
    }

    /// With `extra` slots beyond those that a run cannot do without, and room for as many windows.
    fn lay_out_with(&self, context: usize, quant: Option<Recipe>, extra: usize) -> Result<Layout> {
        let (graph, weights) = self.checkpoint.build(context, quant)?;
        let limits = self.limits(&graph, context, extra);
        Layout::new(graph.with_cache_format(self.sizing.kv_cache), weights, self.backend, limits)
    }

    fn limits(&self, graph: &Graph, context: usize, extra: usize) -> Limits {
        let Sizing { sequences, reserve, cache, scored_rows, .. } = *self.sizing;
        let tokens = self.step_tokens.min(context * sequences).max(sequences);
        let scored_rows = scored_rows.min(MOST_LOGIT_BYTES / (4 * graph.shape(graph.output()).width));
        let scored_rows =
            scored_rows.max(if self.sizing.speculate == Speculate::Off { 0 } else { MOST_ROWS });
        // The scheduler admits a sequence only if each of the others has a page to grow into.
        let reserved = sequences * reserve.div_ceil(PAGE_TOKENS) + sequences - 1;
        let cached = if let CacheSize::Tokens(tokens) = cache { tokens.min(MOST_CACHE_TOKENS) } else { 0 };
        let whole = context.max(cached).div_ceil(PAGE_TOKENS).max(reserved);
        let written = tokens.max(self.sizing.image_rows).div_ceil(PAGE_TOKENS);
        let windowed = |window| (sequences + extra) * (window_pages(window) + 1) + written;
        let slots = extra + if reserve > 0 { sequences } else { 1 };
        Limits::new(
            tokens,
            sequences,
            scored_rows.clamp(sequences, tokens),
            context,
            graph.windows().iter().map(|window| window.map_or(whole, windowed).min(whole)).collect(),
        )
        .with_state_slots(if graph.states().is_empty() { 0 } else { slots })
    }

    fn too_small(&self, layout: &Layout, free: u64, elsewhere: Option<String>) -> Result<Error> {
        let context = layout.plan.limits().context;
        let device = self.backend.describe();
        let mut remedies = vec![];
        for recipe in smaller_recipes() {
            // A file that cannot be quantized this way simply gets no such advice.
            if let Some(smaller) = self.lay_out(context, Some(recipe)).ok().filter(|it| it.needed <= free) {
                remedies.push(format!("{} ({})", setting("quant").to(recipe), Bytes(smaller.needed)));
                break;
            }
        }
        let shorter = self.longest_within(free, context)?;
        if shorter >= self.sizing.reserve.max(1) {
            remedies.push(setting("context").to(shorter));
        }
        if matches!(self.sizing.cache, CacheSize::Tokens(tokens) if tokens > context) {
            remedies.push(format!("a smaller {}", setting(names::cache_tokens())));
        }
        remedies.push(elsewhere.unwrap_or_else(|| usable_room(layout, free)));
        let fix = format!("Try {}.", remedies.join(", or "));
        Ok(layout.too_large(&device.id, &format!("with a context of {context}"), free, fix))
    }
}

pub(crate) fn smaller_recipes() -> impl Iterator<Item = Recipe> {
    SMALLER_RECIPES.iter().filter_map(|name| name.parse().ok())
}

/// In words, a model that would fit in `free` bytes if it needed as much beside its weights as `layout` does.
pub(crate) fn usable_room(layout: &Layout, free: u64) -> String {
    match free.saturating_sub(layout.needed.saturating_sub(layout.footprint.weights)) {
        room if room > 0 && room < layout.footprint.weights => {
            format!("a smaller model (up to {})", Bytes(room))
        }
        _ => "a smaller model".into(),
    }
}

/// The largest number up to `most` that `fits`, where all below one that fits do too; 0 if none does.
pub(crate) fn largest(most: usize, fits: impl Fn(usize) -> Result<bool>) -> Result<usize> {
    // Usually it does, which spares the search.
    if most > 0 && fits(most)? {
        return Ok(most);
    }
    let (mut low, mut high) = (0, most);
    while high - low > 1 {
        let middle = low.midpoint(high);
        *(if fits(middle)? { &mut low } else { &mut high }) = middle;
    }
    Ok(low)
}

/// The sum of `size` over the matrices that one token is multiplied by. Of a mixture, only the chosen experts count.
pub(crate) fn per_token(graph: &Graph, size: impl Fn(&WeightInfo) -> u64) -> u64 {
    let mut chosen = 0;
    let of_node = |node: &Node| {
        let matrices = node.op.matrices().into_iter().map(|id| size(graph.weight(id)));
        let whole = matrices.fold(0, u64::saturating_add);
        match node.op {
            Op::Embed { .. } => return 0,
            Op::Route { routing, .. } => chosen = routing.chosen as u64,
            Op::Experts(experts) => return whole / experts.stack.count as u64 * chosen,
            _ => {}
        }
        whole
    };
    graph.nodes().iter().map(of_node).fold(0, u64::saturating_add)
}

/// The bytes of one sequence's recurrent state, over all layers.
pub(crate) fn slot_bytes(graph: &Graph) -> u64 {
    graph.states().iter().map(StateInfo::slot_bytes).fold(0, u64::saturating_add)
}

/// `limits` for work that keeps no state beyond a call: a slot for each sequence of a step, and fewer sequences if
/// their slots would be large.
pub(crate) fn with_passing_slots(mut limits: Limits, graph: &Graph) -> Limits {
    let Some(most) = PASSING_SLOT_BYTES.checked_div(slot_bytes(graph)) else { return limits };
    limits.sequences = limits.sequences.min(most.max(1) as usize);
    limits.state_slots = limits.sequences;
    limits
}

/// Whether the device computes with the host's own cores and memory.
pub(crate) fn is_host(backend: &dyn Backend) -> bool {
    matches!(backend.describe().kind, DeviceKind::Cpu | DeviceKind::Software)
}

/// What helps any model that does not fit a device of this kind.
pub(crate) fn last_remedy(kind: DeviceKind) -> String {
    if kind == DeviceKind::Cpu { "a smaller model".into() } else { setting("device").to("cpu") }
}

/// What a run holds in the host's memory beside the device's buffers: the program itself, pieces of
/// weights on their way, and the tokenizer. Fitted to SmolLM2, Qwen2 and Llama 3 on Linux.
pub(crate) fn process_bytes(graph: &Graph) -> u64 {
    (10 << 20) + 220 * graph.vocabulary() as u64
}

#[cfg(test)]
mod tests;

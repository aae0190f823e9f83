//! Cases for routing, for experts, and for a layer's whole mixture.

use super::Suite;
use super::case::{Case, Draft, EXACT, tolerance};
use crate::{
    Activation, ExpertStack, Format, Gating, Index, NormKind, Op, Projection, Result, Routing,
    SigmoidRouting, Step, Value, WeightId,
};

/// One token, a few, and enough that most experts get several.
const COUNTS: &[usize] = &[1, 2, 1, 3, 8, 37];

/// Enough that one expert's rows fill several tiles.
const MANY: &[usize] = &[1, 32, 300];

#[derive(Clone, Copy, Debug)]
struct Block {
    width: usize,
    inner: usize,
    count: usize,
    chosen: usize,
    /// Those of gate and up, and of down.
    formats: [Format; 2],
    /// The shared expert's inner width.
    shared: Option<usize>,
    /// Its formats, if they are not those of the others.
    shared_formats: Option<[Format; 2]>,
    activation: Activation,
    /// With a clamped one come biases.
    gating: Gating,
    /// Whether its router has a bias, a sigmoid and factors.
    is_sigmoid: bool,
    /// Whether, as a layer, it lacks the residual.
    is_bare: bool,
}

impl Block {
    fn new(width: usize, inner: usize, count: usize, chosen: usize, format: Format) -> Self {
        let activation = Activation::Silu;
        Self {
            width,
            inner,
            count,
            chosen,
            formats: [format; 2],
            shared: None,
            shared_formats: None,
            activation,
            gating: Gating::Plain,
            is_sigmoid: false,
            is_bare: false,
        }
    }

    fn name(&self) -> String {
        let Self { width, inner, count, chosen, formats: [first, second], .. } = self;
        let shared = self.shared.map_or(String::new(), |inner| format!(", shared {inner}"));
        format!("{first} {second} [{chosen} of {count}, {width}×{inner}{shared}]")
    }

    /// Rounding in a graph's first experts flips near ties in all later routers. So experts in F32 may not be rounded
    /// to F16, nor the inputs of block formats to 8 bits.
    fn tolerance(&self) -> f64 {
        match self.formats {
            [Format::F32, Format::F32] => EXACT,
            // Errors of two products in a row, the first of which is used twice.
            [first, second] if first.is_float() => 1.5 * tolerance(first).max(tolerance(second)),
            _ => tolerance(Format::BF16),
        }
    }

    fn stacked(&self, draft: &mut Draft, format: Format, rows: usize, cols: usize) -> Result<WeightId> {
        let (stride, mut bytes) = (ExpertStack::stride(rows), vec![]);
        for expert in 1..=self.count {
            let own = draft.random.encoded(format, rows * cols, (cols as f32).sqrt().recip())?;
            bytes.extend(&own);
            bytes.resize(expert * stride * own.len() / rows, 0);
        }
        draft.matrix_of(format, self.count * stride, cols, bytes)
    }

    fn mix(&self, draft: &mut Draft, x: Value, scores: Value) -> Result<Value> {
        let Self { width, inner, formats: [first, second], .. } = *self;
        let mut routing = Routing::new(self.chosen, self.count != 5);
        if self.is_sigmoid {
            routing.sigmoid = Some(SigmoidRouting { bias: None, epsilon: 0.1 });
            routing.factors = Some(draft.vector(self.count, 2.0)?);
        }
        let choices = draft.graph.route(scores, routing)?;
        let matrices = [
            self.stacked(draft, first, inner, width)?,
            self.stacked(draft, first, inner, width)?,
            self.stacked(draft, second, width, inner)?,
        ];
        let mut shared = None;
        if let Some(inner) = self.shared {
            let [first, second] = self.shared_formats.unwrap_or(self.formats);
            let gate = draft.linear(x, first, inner, false)?;
            let (gate, up) =
                (draft.graph.activation(gate, self.activation), draft.linear(x, first, inner, false)?);
            let between = draft.graph.multiply(gate, up)?;
            shared =
                Some([draft.linear(between, second, width, false)?, draft.linear(x, Format::F32, 1, false)?]);
        }
        let mut table = |cols: usize| {
            let values = draft.random.values(self.count * cols, 0.0, 0.5);
            draft.table(cols, &values)
        };
        let biases = match self.gating {
            Gating::Clamped { .. } => Some([table(inner)?, table(inner)?, table(width)?]),
            _ => None,
        };
        let stack =
            ExpertStack { gating: self.gating, ..ExpertStack::new(self.count, matrices, self.activation) };
        draft.graph.biased_experts(x, choices, stack, shared, biases)
    }

    /// The scores are looked up, so every back end makes the same choices.
    fn alone(self, spread: f32, counts: &[usize]) -> Result<Case> {
        let mut draft = Draft::default();
        let (x, scores) = (draft.input(self.width, spread)?, draft.input(self.count, 1.0)?);
        let output = self.mix(&mut draft, x, scores)?;
        draft.with_counts(output, self.tolerance(), counts)
    }

    /// Its biases go by the choices of another router, as in a cache of experts.
    fn with_other_biases(self) -> Result<Case> {
        let mut draft = Draft::default();
        let scores = draft.input(self.count, 1.0)?;
        let other = draft.graph.route(scores, Routing::new(self.chosen, true))?;
        let (x, scores) = (draft.input(self.width, 1.0)?, draft.input(self.count, 1.0)?);
        let output = self.mix(&mut draft, x, scores)?;
        let mut case = draft.with_counts(output, self.tolerance(), COUNTS)?;
        for node in &mut case.graph.nodes {
            if let Op::Experts(op) = &mut node.op {
                op.biases.iter_mut().for_each(|biases| biases.choices = other);
            }
        }
        Ok(case)
    }

    /// The second experts of a graph, whose inputs may be rounded as a lone product's are.
    fn twice(self) -> Result<Case> {
        let mut draft = Draft::default();
        let (x, scores) = (draft.input(self.width, 1.0)?, draft.input(self.count, 1.0)?);
        let (first, second) = (self.mix(&mut draft, x, scores)?, self.mix(&mut draft, x, scores)?);
        let output = draft.graph.add(first, second)?;
        draft.with_counts(output, tolerance(self.formats[0]), COUNTS)
    }

    /// Starts with steps whose scores are not finite, as a failed request's would be. They must stay within the
    /// stack, and leave nothing behind.
    fn after_failures(self) -> Result<Case> {
        let mut draft = Draft::default();
        let mut rows = draft.input_rows(self.count, 1.0);
        rows[..self.count].fill(f32::NAN);
        rows[1] = f32::INFINITY;
        let (x, scores) = (draft.input(self.width, 1.0)?, draft.input_of(self.count, &rows)?);
        let output = self.mix(&mut draft, x, scores)?;
        let mut case = draft.with_counts(output, self.tolerance(), COUNTS)?;
        let failures = [1, 30].map(|count| {
            let mut step = Step::default();
            step.push_sequence::<&[u32]>(&vec![0; count], 0, &[], None);
            step
        });
        case.steps.splice(0..0, failures);
        Ok(case)
    }

    /// A norm, a router, the experts and the residual. Each expert's score is one column of the input, where the
    /// chosen ones stand well above the rest, so that rounding cannot change the choice.
    fn layer(self, wanted_only: bool, counts: &[usize]) -> Result<Case> {
        let (mut draft, Self { width, count, chosen, .. }) = (Draft::default(), self);
        let mut rows = draft.input_rows(width, 0.05);
        for row in rows.chunks_mut(width) {
            let mut experts: Vec<usize> = (0..count).collect();
            row[..count].iter_mut().for_each(|x| *x = -x.abs());
            for _ in 0..chosen {
                let x = &mut row[experts.swap_remove(draft.random.below(experts.len()))];
                *x = 0.04 - *x;
            }
        }
        let mut input = draft.input_of(width, &rows)?;
        if wanted_only {
            input = draft.graph.select(input)?;
        }
        let x = draft.norm(input, NormKind::Rms, width)?;
        let picks: Vec<f32> = (0..count * width).map(|at| f32::from(at / width == at % width)).collect();
        let weight = draft.matrix_of(Format::F32, count, width, bytemuck::pod_collect_to_vec(&picks))?;
        let bias = self.is_sigmoid.then(|| draft.table(count, &vec![-1.0; count])).transpose()?;
        let scores = draft.graph.linear(x, Projection { weight, bias })?;
        let update = self.mix(&mut draft, x, scores)?;
        let output = if self.is_bare { update } else { draft.graph.add(input, update)? };
        if !wanted_only {
            return draft.with_counts(output, self.tolerance(), counts);
        }
        let turns: Vec<_> = counts.iter().copied().enumerate().map(|turn| [turn]).collect();
        draft.with_wanted(output, self.tolerance(), &turns, |row| row % 3 == 1)
    }
}

/// Some rows have ties, large scores or an expert that is ruled out.
fn routing(count: usize, routing: Routing) -> Result<Case> {
    let mut draft = Draft::default();
    let mut rows = draft.input_rows(count, 2.0);
    for (at, row) in rows.chunks_mut(count).enumerate() {
        match at % 4 {
            1 => row.iter_mut().for_each(|score| *score = score.round()),
            2 => row.iter_mut().for_each(|score| *score = (*score * 256.0).round() / 256.0 + 128.0),
            3 => row[0] = -1000.0,
            _ => {}
        }
    }
    let weight =
        draft.matrix_of(Format::F32, rows.len() / count, count, bytemuck::pod_collect_to_vec(&rows))?;
    let scores = draft.graph.embed(weight, Index::Token, 1.0)?;
    let choices = draft.graph.route(scores, routing)?;
    draft.with_counts(choices, EXACT, COUNTS)
}

/// With factors, and with a sigmoid if that has an `epsilon`.
fn extended_routing(count: usize, mut routing: Routing, epsilon: Option<f32>) -> Result<Case> {
    let mut draft = Draft::default();
    let scores = draft.input(count, 1.5)?;
    let bias = routing.normalized.then(|| draft.vector(count, 0.0)).transpose()?;
    routing.sigmoid = epsilon.map(|epsilon| SigmoidRouting { bias, epsilon });
    routing.factors = routing.normalized.then(|| draft.vector(count, 8.0)).transpose()?;
    let choices = draft.graph.route(scores, routing)?;
    draft.with_counts(choices, EXACT, COUNTS)
}

fn add_extended(suite: &mut Suite) {
    for (count, chosen, normalized, epsilon) in [
        (128, 8, true, None),
        (32, 4, true, Some(0.1)),
        (37, 5, false, Some(0.0)),
        (300, 8, true, Some(1e-20)),
    ] {
        suite.add(format!("route with factors or a sigmoid [{chosen} of {count}]"), move || {
            extended_routing(count, Routing::new(chosen, normalized), epsilon)
        });
    }
    let (clamped, capped) =
        (Gating::Clamped { limit: 1.5, alpha: 1.702 }, Gating::SoftCapped { gate: 1.0, up: 2.0 });
    let awkward = Block { gating: clamped, ..Block::new(72, 40, 5, 3, Format::F16) };
    for (name, block, counts) in [
        ("biases", awkward, COUNTS),
        ("biases", Block { formats: [Format::F32; 2], ..awkward }, COUNTS),
        ("biases", Block { gating: clamped, ..Block::new(352, 352, 6, 4, Format::Q4_0) }, MANY),
        ("soft caps", Block { gating: capped, ..awkward }, COUNTS),
        ("soft caps", Block { gating: capped, ..Block::new(256, 256, 4, 2, Format::Q4_K) }, COUNTS),
    ] {
        suite.add(format!("experts with {name} {}", block.name()), move || block.alone(1.0, counts));
    }
    let bare = Block { shared: Some(64), is_bare: true, ..Block::new(256, 96, 16, 2, Format::Q8_0) };
    suite.add("experts with their router and no residual", move || bare.layer(false, COUNTS));
    suite.add("experts with their router, a sigmoid and biases", move || {
        Block { is_sigmoid: true, count: 16, ..awkward }.layer(false, COUNTS)
    });
    suite.add("experts with the biases of others", move || awkward.with_other_biases());
    suite.add("experts with biases after scores that are not finite", move || awkward.after_failures());
}

pub(super) fn add(suite: &mut Suite) {
    use Format::{BF16, F16, F32, Q4_K, Q6_K, Q8_0};
    for (count, chosen, normalized) in [
        (1, 1, true),
        (8, 2, true),
        (37, 5, false),
        (40, 8, true),
        (128, 8, false),
        (256, 8, true),
        (512, 10, true),
    ] {
        suite.add(format!("route [{chosen} of {count}]"), move || {
            routing(count, Routing::new(chosen, normalized))
        });
    }
    for format in Format::ALL {
        let block = Block::new(256, 256, 4, 2, format);
        suite.add(format!("experts {}", block.name()), move || block.alone(1.0, &[1, 3, 21]));
    }
    let awkward =
        Block { activation: Activation::GeluTanh, shared: Some(24), ..Block::new(72, 40, 5, 3, F16) };
    let (exact, half_exact) =
        (Block { formats: [F32; 2], ..awkward }, Block { formats: [F32, F16], ..awkward });
    let published = Block { formats: [Q4_K, Q6_K], shared: Some(512), ..Block::new(512, 512, 12, 8, Q4_K) };
    let numerous = Block::new(320, 32, 256, 8, Q8_0);
    let narrow = Block { shared: Some(160), ..Block::new(96, 64, 3, 2, BF16) };
    let long = Block::new(1024, 768, 3, 1, Q4_K);
    let few = [awkward, exact, half_exact, published, long].map(|block| (block, COUNTS));
    for (block, counts) in few.into_iter().chain([(numerous, MANY), (narrow, MANY)]) {
        suite.add(format!("experts {}", block.name()), move || block.alone(1.0, counts));
        suite.add(format!("mixture {}", block.name()), move || block.layer(false, counts));
    }
    // Files in the smallest formats keep their shared experts in larger ones.
    #[cfg(not(target_family = "wasm"))]
    for (formats, shared) in
        [([Format::IQ2_XXS, Format::IQ3_S], [Q6_K, Q8_0]), ([Q4_K, Format::MXFP4], [Format::IQ3_XXS; 2])]
    {
        let (shared_formats, plain) = (Some(shared), Block::new(256, 256, 6, 2, Q4_K));
        let block = Block { formats, shared: Some(512), shared_formats, ..plain };
        suite.add(format!("mixture of four formats {}", block.name()), move || block.layer(false, &[1, 21]));
    }
    add_extended(suite);
    suite.add("experts twice", || Block::new(288, 544, 4, 3, Format::Q4_0).twice());
    suite.add("mixture of the wanted rows", move || awkward.layer(true, COUNTS));
    suite.add("experts after scores that are not finite", move || awkward.after_failures());
    suite.add("experts with large values", || Block::new(64, 64, 4, 2, F16).alone(1e4, COUNTS));
}

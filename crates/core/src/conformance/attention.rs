//! Cases for attention over the paged cache.

use super::Suite;
use super::case::{Case, Draft, Turn};
use crate::{
    AttentionExtras, CacheFormat, NormKind, PAGE_TOKENS, Pairing, RelativeBias, Result, Sinks, Step,
};

/// Leaves room for queries and softmax weights in F16.
pub(super) const TOLERANCE: f64 = 3e-3;

/// With an 8-bit cache, also leaves room for a few values that round to the neighbouring level.
pub(super) fn tolerance(format: CacheFormat) -> f64 {
    if format == CacheFormat::F16 { TOLERANCE } else { 2.0 * TOLERANCE }
}

/// Prefill that ends on and off a page's edge, decode across one, and both in one step.
pub(super) const MIXED: &[&[Turn]] = &[
    &[(0, 63), (1, 1)],
    &[(0, 1)],
    &[(0, 1)],
    &[(1, 2), (2, 70), (0, 1)],
    &[(2, 1), (0, 1), (1, 1)],
    &[(0, 75), (2, 5)],
    &[(0, 1)],
    &[(1, 1), (0, 1)],
];

/// Long enough for decode to be split over the cache.
pub(super) const LONG: &[&[Turn]] =
    &[&[(0, 500)], &[(0, 1)], &[(0, 500)], &[(0, 340), (1, 9)], &[(0, 1)], &[(1, 1), (0, 1)]];

/// Blocks of rows of each size that has kernels of its own, which cross pages and outgrow a window.
const BLOCKS: &[&[Turn]] = &[
    &[(0, 61), (1, 1)],
    &[(0, 5)],
    &[(0, 1)],
    &[(1, 2), (0, 3)],
    &[(0, 16)],
    &[(0, 190), (1, 17)],
    &[(1, 1), (0, 1)],
];

/// Changes the random head that has this number.
type Edit = fn(usize, &mut [f32]);
const KEEP: Edit = |_, _| ();

/// What a layer has beyond queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Extra {
    None,
    Gate,
    /// Fixed ones.
    Sinks,
    /// One with this reach and width, beside a gate and a sink for each token.
    Bias(usize, usize),
    /// A second layer, with its own queries and the same cache.
    Sharer,
    /// A norm of the values.
    ValueNorm,
    /// Rope offsets, beside a gate.
    RopeOffsets,
    /// It sees ahead, and so does a sharer of its cache. Its values are normed.
    SeesAhead,
}

#[derive(Clone, Copy, Debug)]
struct Layer {
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    window: Option<usize>,
    /// The pairing and how many values turn.
    rope: Option<(Pairing, usize)>,
    normed: bool,
}

impl Layer {
    fn new(heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        Self { heads, kv_heads, head_dim, window: None, rope: None, normed: false }
    }

    /// With a window, a second layer without one follows, so that there are two page tables.
    fn case<T: AsRef<[Turn]>>(self, turns: &[T]) -> Result<Case> {
        self.case_in(CacheFormat::F16, Extra::None, [KEEP; 2], turns)
    }

    /// `edits` change the keys and the values.
    fn case_in<T: AsRef<[Turn]>>(
        self,
        format: CacheFormat,
        extra: Extra,
        edits: [Edit; 2],
        turns: &[T],
    ) -> Result<Case> {
        let mut draft = Draft::default();
        draft.has_rope_offsets = extra == Extra::RopeOffsets;
        let mut input = |heads: usize, edit: Edit| {
            let mut rows = draft.input_rows(heads * self.head_dim, 1.0);
            rows.chunks_mut(self.head_dim).enumerate().for_each(|(number, head)| edit(number, head));
            // Token 0 overflows the cache's F16, be that a value or a scale.
            rows[..heads * self.head_dim].fill(1e9);
            draft.input_of(heads * self.head_dim, &rows)
        };
        let mut inputs =
            [input(self.heads, KEEP)?, input(self.kv_heads, edits[0])?, input(self.kv_heads, edits[1])?];
        let plain = inputs;
        let positions = turns.iter().flat_map(|turns| turns.as_ref()).map(|&(_, count)| count).sum();
        let rope = self.rope.map(|(pairing, turned)| draft.rope(positions, [self.head_dim, turned], pairing));
        let rope = rope.transpose()?;
        for value in &mut inputs[..2] {
            if self.normed {
                *value = draft.norm(*value, NormKind::Rms, self.head_dim)?;
            }
            if let Some(rope) = rope {
                *value = draft.graph.rope(*value, rope)?;
            }
        }
        if matches!(extra, Extra::ValueNorm | Extra::SeesAhead) {
            inputs[2] = draft.norm(inputs[2], NormKind::Rms, self.head_dim)?;
        }
        let scale = 1.5 / (self.head_dim as f32).sqrt();
        let mut extras = AttentionExtras { sees_ahead: extra == Extra::SeesAhead, ..Default::default() };
        if matches!(extra, Extra::Gate | Extra::Bias(..) | Extra::RopeOffsets) {
            extras.gate = Some(draft.input(self.heads * self.head_dim, 3.0)?);
        }
        if extra == Extra::Sinks {
            // From one that is as nothing to one that takes nearly all.
            let sinks = Vec::from_iter((0..self.heads).map(|head| [2.0, -200.0, 4.5, 12.0][head % 4]));
            extras.sinks = Some(Sinks::Fixed(draft.table(self.heads, &sinks)?));
        }
        if let Extra::Bias(reach, width) = extra {
            let rows = draft.random.values(reach * width, 0.0, 1.5 / (width as f32).sqrt());
            let (query, table) = (draft.input(self.heads * width, 1.0)?, draft.table(width, &rows)?);
            extras.bias = Some(RelativeBias { query, table });
            extras.sinks = Some(Sinks::Given(draft.input(self.heads, 3.0)?));
        }
        let mut output = draft.graph.attention_with(inputs, extras, self.head_dim, self.window, scale)?;
        if matches!(extra, Extra::Sharer | Extra::SeesAhead) {
            let normed = draft.norm(output, NormKind::Rms, self.head_dim)?;
            let query = rope.map_or(Ok(normed), |rope| draft.graph.rope(normed, rope))?;
            output = draft.graph.attention_with(
                [query, inputs[1], inputs[2]],
                extras,
                self.head_dim,
                self.window,
                0.3 * scale,
            )?;
        }
        if self.window.is_some() {
            let unlimited = draft.graph.attention(plain, self.head_dim, None, scale)?;
            output = draft.graph.add(output, unlimited)?;
        }
        let mut case = draft.with_turns(output, tolerance(format), turns)?;
        case.graph = case.graph.with_cache_format(format);
        poison(&mut case);
        Ok(case)
    }
}

/// Starts the case with steps that fill every page with infinities, as a failed request would.
pub(super) fn poison(case: &mut Case) {
    let limits = case.limits();
    let steps = (0..limits.pages[0] as u32).map(|page| {
        let mut step = Step::default();
        let tokens = vec![0; PAGE_TOKENS.min(limits.context)];
        step.push_sequence(&tokens, 0, &vec![[page]; limits.pages.len()], None);
        step
    });
    case.steps.splice(0..0, steps);
}

pub(super) fn add(suite: &mut Suite) {
    let (halves, adjacent) = (Pairing::Halves, Pairing::Adjacent);
    let layers = [
        Layer::new(2, 2, 8),
        Layer { rope: Some((adjacent, 16)), ..Layer::new(17, 1, 16) },
        Layer { rope: Some((halves, 32)), window: Some(5), ..Layer::new(4, 2, 32) },
        Layer::new(3, 3, 64),
        Layer { rope: Some((adjacent, 64)), ..Layer::new(9, 3, 64) },
        Layer { rope: Some((halves, 64)), window: Some(64), ..Layer::new(7, 1, 64) },
        Layer { rope: Some((halves, 20)), ..Layer::new(2, 1, 80) },
        Layer { rope: Some((halves, 96)), window: Some(1), ..Layer::new(2, 2, 96) },
        Layer { rope: Some((halves, 128)), normed: true, ..Layer::new(8, 2, 128) },
        Layer { normed: true, ..Layer::new(8, 1, 128) },
        Layer { rope: Some((halves, 256)), normed: true, window: Some(70), ..Layer::new(4, 1, 256) },
    ];
    for layer in layers {
        suite.add(format!("attention {layer:?}"), move || layer.case(MIXED));
    }
    let long = [
        Layer { rope: Some((halves, 64)), ..Layer::new(2, 1, 64) },
        Layer { rope: Some((adjacent, 32)), window: Some(700), ..Layer::new(1, 1, 32) },
    ];
    for layer in long {
        suite.add(format!("attention long {layer:?}"), move || layer.case(LONG));
    }
    for (layer, turns) in [
        (Layer { rope: Some((halves, 64)), normed: true, ..Layer::new(8, 1, 256) }, MIXED),
        (Layer { rope: Some((halves, 20)), ..Layer::new(6, 2, 40) }, MIXED),
        (Layer::new(2, 1, 32), LONG),
    ] {
        suite.add(format!("attention with a gate {layer:?}"), move || {
            layer.case_in(CacheFormat::F16, Extra::Gate, [KEEP; 2], turns)
        });
    }
    suite.add("attention of many sequences", move || {
        let turns = |count: fn(usize) -> usize| {
            (0..37).map(|sequence| (sequence, count(sequence))).collect::<Vec<_>>()
        };
        let layer = Layer { rope: Some((halves, 32)), ..Layer::new(4, 2, 32) };
        layer.case(&[turns(|sequence| 1 + sequence % 5), turns(|_| 1), turns(|_| 1)])
    });
    if cfg!(not(target_family = "wasm")) {
        add_quantized(suite);
        add_extras(suite);
    }
}

fn add_extras(suite: &mut Suite) {
    use CacheFormat::{F16, Q8_0};
    let turned = |layer: Layer| Layer { rope: Some((Pairing::Halves, layer.head_dim)), ..layer };
    let wide = Layer { normed: true, ..turned(Layer::new(8, 1, 512)) };
    let windowed = Layer { window: Some(20), ..turned(Layer::new(8, 1, 64)) };
    let partly_turned = Layer { rope: Some((Pairing::Halves, 64)), normed: true, ..Layer::new(4, 1, 256) };
    let gemma = Layer { normed: true, ..turned(Layer::new(2, 1, 256)) };
    for (name, format, layer, extra, turns) in [
        ("wide heads", F16, wide, Extra::None, MIXED),
        ("wide heads", F16, Layer::new(4, 2, 320), Extra::None, MIXED),
        ("wide heads", F16, Layer::new(1, 1, 512), Extra::None, LONG),
        ("wide heads", Q8_0, Layer { heads: 4, ..wide }, Extra::None, MIXED),
        ("sinks", F16, windowed, Extra::Sinks, MIXED),
        ("sinks", F16, Layer::new(3, 1, 32), Extra::Sinks, LONG),
        ("sinks", Q8_0, turned(Layer::new(4, 2, 64)), Extra::Sinks, MIXED),
        ("a bias", F16, Layer { window: Some(20), ..Layer::new(6, 2, 128) }, Extra::Bias(20, 16), MIXED),
        ("a bias", F16, Layer::new(2, 1, 32), Extra::Bias(300, 5), LONG),
        ("a bias", Q8_0, Layer::new(3, 1, 64), Extra::Bias(33, 16), MIXED),
        (
            "normed values",
            F16,
            Layer { normed: true, ..turned(Layer::new(4, 2, 80)) },
            Extra::ValueNorm,
            MIXED,
        ),
        ("normed values", Q8_0, turned(Layer::new(2, 1, 256)), Extra::ValueNorm, MIXED),
        ("a shared cache", F16, Layer { normed: true, ..windowed }, Extra::Sharer, MIXED),
        ("rope offsets", F16, partly_turned, Extra::RopeOffsets, BLOCKS),
        ("rope offsets", Q8_0, partly_turned, Extra::RopeOffsets, MIXED),
        ("rope offsets", F16, Layer { heads: 2, ..windowed }, Extra::RopeOffsets, MIXED),
        ("rope offsets", F16, turned(Layer::new(2, 1, 128)), Extra::RopeOffsets, BLOCKS),
        ("two ways", F16, Layer { window: Some(70), ..gemma }, Extra::SeesAhead, BLOCKS),
        ("two ways", Q8_0, gemma, Extra::SeesAhead, BLOCKS),
        ("two ways", F16, Layer { heads: 2, ..wide }, Extra::SeesAhead, BLOCKS),
        ("two ways", Q8_0, Layer { heads: 1, ..wide }, Extra::SeesAhead, MIXED),
        ("two ways", Q8_0, Layer { window: Some(3), ..Layer::new(6, 2, 40) }, Extra::SeesAhead, BLOCKS),
        ("two ways", F16, Layer::new(3, 1, 128), Extra::SeesAhead, BLOCKS),
        ("two ways", F16, Layer::new(1, 1, 32), Extra::SeesAhead, LONG),
    ] {
        let name = format!(
            "attention with {name}, {format} [{}:{} of {}]",
            layer.heads, layer.kv_heads, layer.head_dim
        );
        suite.add(name, move || layer.case_in(format, extra, [KEEP; 2], turns));
    }
}

/// Gives neighbouring groups, and neighbouring heads, scales that are far apart.
fn uneven(number: usize, head: &mut [f32]) {
    for (index, group) in head.chunks_mut(CacheFormat::GROUP).enumerate() {
        group.iter_mut().for_each(|x| *x *= [1.0, 0.3, 0.6][(number + index) % 3]);
    }
}

fn add_quantized(suite: &mut Suite) {
    let (halves, adjacent) = (Pairing::Halves, Pairing::Adjacent);
    let mut add = |name: &str, layer: Layer, is_gated: bool, edits: [Edit; 2], turns: &'static [&[Turn]]| {
        let name = format!("attention q8_0 {name}{layer:?}");
        let extra = if is_gated { Extra::Gate } else { Extra::None };
        suite.add(name, move || layer.case_in(CacheFormat::Q8_0, extra, edits, turns));
    };
    for layer in [
        Layer { rope: Some((halves, 26)), window: Some(5), ..Layer::new(4, 2, 26) },
        Layer { rope: Some((adjacent, 64)), ..Layer::new(9, 3, 64) },
        Layer { rope: Some((halves, 20)), ..Layer::new(2, 2, 80) },
        Layer { rope: Some((halves, 128)), normed: true, ..Layer::new(8, 2, 128) },
        Layer { rope: Some((halves, 256)), normed: true, window: Some(70), ..Layer::new(2, 1, 256) },
    ] {
        add("", layer, false, [uneven; 2], MIXED);
    }
    add("long ", Layer { rope: Some((halves, 64)), ..Layer::new(2, 1, 64) }, false, [uneven; 2], LONG);
    let gated = Layer { rope: Some((halves, 64)), normed: true, ..Layer::new(8, 1, 256) };
    add("with a gate ", gated, true, [uneven; 2], MIXED);

    let plain = Layer::new(4, 2, 64);
    let zeros: Edit = |number, head| head[[0..32, 32..64, 0..64, 0..0, 0..0][number % 5].clone()].fill(0.0);
    add("with groups of zeros ", plain, false, [zeros; 2], MIXED);
    // The outlier makes its group's scale a power of two, so that every back end finds the same coarse levels.
    let outliers: [Edit; 2] = [|_, head| head[37] = 31.75, |number, head| head[number % 64] = -63.5];
    add("with an outlier ", plain, false, outliers, MIXED);
    // Such a scale is a subnormal F16. It may round so far down that the largest value is past the last level.
    let small: Edit = |_, head| head.iter_mut().for_each(|x| *x *= 1e-4);
    add("with small values ", plain, false, [KEEP, small], MIXED);
}

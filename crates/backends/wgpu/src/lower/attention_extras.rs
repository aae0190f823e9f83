//! What some families add to attention: sinks, a relative bias, an indexer's choice and a shared cache.

use surefoot_core::{Attention, Graph, Node, Op, Result, Sinks};
use surefoot_gpu::{AttentionOp, refusal};

use super::{IS_NATIVE, Launch, Lowering, Resource, Span, table};

/// A thread keeps the bias's query in registers.
const WIDEST_BIAS: usize = 64;

#[derive(Clone, Copy)]
struct Bias {
    queries: Resource,
    table: Resource,
    heads: usize,
    width: usize,
    reach: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Chosen {
    groups: Resource,
    pub group: usize,
    count: usize,
}

impl Chosen {
    /// The most positions that a query sees. In a sequence that is no longer, none is left out.
    pub fn budget(self) -> usize {
        (self.count + 1) * self.group - 1
    }

    /// What `selection.wgsl` needs.
    pub fn define(self, launch: &mut Launch) {
        launch
            .bind("groups", self.groups)
            .set("SELECTS", true)
            .set("GROUP", self.group)
            .set("CHOSEN", self.count);
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Extras {
    /// With the distance from one token's to the next one's.
    sinks: Option<(Resource, usize)>,
    bias: Option<Bias>,
    /// The table of attention without a cache, and its columns.
    distance_bias: Option<(Resource, usize)>,
    chosen: Option<Chosen>,
    /// Whether an earlier op has written the step's keys and values.
    is_cached: bool,
}

impl Extras {
    pub fn chosen(&self) -> Option<Chosen> {
        self.chosen.filter(|_| IS_NATIVE)
    }

    pub fn is_cached(&self) -> bool {
        IS_NATIVE && self.is_cached
    }

    pub fn has_bias(&self) -> bool {
        IS_NATIVE && (self.bias.is_some() || self.distance_bias.is_some())
    }

    /// The buffers that they add to a launch.
    pub fn buffers(&self) -> usize {
        usize::from(self.sinks.is_some())
            + 2 * usize::from(self.bias.is_some())
            + usize::from(self.distance_bias.is_some())
            + usize::from(self.chosen.is_some())
    }

    /// What `bias.wgsl` or `distance_bias.wgsl` needs, for a launch that scores keys.
    pub fn add_bias(&self, launch: &mut Launch) {
        if let Some(Bias { queries, table, heads, width, reach }) = self.bias.filter(|_| IS_NATIVE) {
            launch.inputs(width, &[("bias_queries", queries), ("bias_table", table)]);
            launch.set("BIAS_HEADS", heads).set("BIAS_QUADS", width.div_ceil(4)).set("REACH", reach);
        }
        if let Some((table, cols)) = self.distance_bias.filter(|_| IS_NATIVE) {
            launch.bind("bias_table", table).set("DISTANCES", cols);
        }
    }

    /// What `sinks.wgsl` needs, for a launch that divides by the total weight.
    pub fn add_sinks(&self, launch: &mut Launch) {
        if let Some((sinks, pitch)) = self.sinks.filter(|_| IS_NATIVE) {
            launch.bind("sinks", sinks).set("SINKS", true).set("SINK_PITCH", pitch);
        }
    }
}

fn attention_of(node: &Node) -> Option<&Attention> {
    if let Op::Attention(op) = &node.op { Some(op) } else { None }
}

pub(super) fn check(graph: &Graph) -> Result<()> {
    let biases = graph.nodes().iter().filter_map(|node| attention_of(node)?.bias);
    let Some(width) = biases.map(|bias| graph.weight(bias.table).cols).find(|&width| width > WIDEST_BIAS)
    else {
        return Ok(());
    };
    let why = format!(
        "its position bias has rows of {width} values, and the wgpu back end takes {WIDEST_BIAS} at most"
    );
    Err(refusal("cannot run attention", why))
}

impl Lowering<'_> {
    /// Those of the node that is being lowered.
    pub(super) fn extras(&mut self, op: &AttentionOp) -> Extras {
        let graph = self.graph();
        let Some(op) = attention_of(&graph.nodes()[self.node]).filter(|_| IS_NATIVE) else {
            let distance_bias = op.distance_bias.map(|id| (table(id), graph.weight(id).cols));
            return Extras { distance_bias, ..Extras::default() };
        };
        Extras {
            sinks: op.sinks.map(|sinks| match sinks {
                Sinks::Fixed(id) => (table(id), 0),
                Sinks::Given(value) => (self.value(value, Span::Tokens), op.heads),
            }),
            bias: op.bias.map(|bias| Bias {
                queries: self.value(bias.query, Span::Tokens),
                table: table(bias.table),
                heads: op.heads,
                width: graph.weight(bias.table).cols,
                reach: graph.weight(bias.table).rows,
            }),
            distance_bias: None,
            chosen: op.selection.map(|selection| Chosen {
                groups: self.value(selection.groups, Span::Tokens),
                group: selection.group,
                count: self.width(selection.groups),
            }),
            is_cached: graph.nodes()[..self.node]
                .iter()
                .filter_map(attention_of)
                .any(|it| it.cache == op.cache),
        }
    }
}

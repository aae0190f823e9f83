//! The ops that the browser's module leaves out, together in one graph.

use surefoot_core::{
    Activation, AttentionExtras, Columns, ExpertStack, Expression, Function, Gating, Graph, RelativeBias,
    Result, SigmoidRouting, Sinks,
};

use super::*;

/// Its indexer chooses groups of `group` positions, about 70 positions in all.
fn graph(group: usize) -> Result<Graph> {
    const HEAD_DIM: usize = 40;
    const WIDTH: usize = 6 * HEAD_DIM;
    const EXPERTS: usize = 5;
    let mut g = GraphBuilder::new();
    let [query, key, value, index_query, index_key, bias, sinks, dynamic, scores] =
        [WIDTH, 2 * HEAD_DIM, 2 * HEAD_DIM, 24 * group, 8 * group, 6 * 3, 6, 5 * 4, EXPERTS].map(|width| {
            let table = g.matrix("in", Format::F32, TINY.vocabulary, width).unwrap();
            g.embed(table, Index::Token, 20.0).unwrap()
        });
    let selection = Some(g.indexer([index_query, index_key], group, 70 / group)?);
    let extras = AttentionExtras { selection, sinks: Some(Sinks::Given(sinks)), ..Default::default() };
    let selected = g.attention_with([query, key, value], extras, HEAD_DIM, None, 1.0)?;
    let bias = Some(RelativeBias { query: bias, table: g.table("distances", 50, 3)? });
    let extras = AttentionExtras { bias, ..Default::default() };
    let biased = g.attention_with([query, key, value], extras, HEAD_DIM, None, 1.0)?;
    let taps = g.table("taps", 4, WIDTH)?;
    let convolved = g.convolution(biased, taps, 3, Some(dynamic))?;

    let [selected, convolved] = [selected, convolved].map(|x| {
        let squares = g.sum(6, HEAD_DIM, Expression::from(x) * x).unwrap();
        Expression::from(x)
            * Expression::Columns(squares, Columns::stretched(6, HEAD_DIM)).apply(Function::InverseRoot)
    });
    let x = g.map(selected + convolved)?;

    let mut routing = Routing::new(2, true);
    routing.sigmoid = Some(SigmoidRouting { bias: None, epsilon: 1e-6 });
    let choices = g.route(scores, routing)?;
    let shapes = [[32, WIDTH], [32, WIDTH], [WIDTH, 32]];
    let matrices = shapes.map(|[rows, cols]| {
        g.matrix("experts", Format::F32, EXPERTS * ExpertStack::stride(rows), cols).unwrap()
    });
    let biases = shapes.map(|[rows, _]| g.table("biases", EXPERTS, rows).unwrap());
    let mut stack = ExpertStack::new(EXPERTS, matrices, Activation::Silu);
    stack.gating = Gating::Clamped { limit: 0.8, alpha: 1.702 };
    let mixed = g.biased_experts(x, choices, stack, None, Some(biases))?;
    let output = g.map(Expression::from(mixed) * 0.05 + x)?;
    let wanted = g.select(output)?;
    g.finish_sampling(wanted)
}

fn program(backend: &dyn Backend, group: usize, cache: CacheFormat) -> Box<dyn Program> {
    let limits = Limits::new(CONTEXT, 1, CONTEXT, CONTEXT, vec![PAGES.len()]).with_state_slots(1);
    compile(
        backend,
        Plan::for_backend(&graph(group).unwrap().with_cache_format(cache), backend, limits).unwrap(),
    )
}

/// The conformance suite has only groups of 2 and 4. Others are stored and gathered in other ways.
#[test]
fn groups_of_any_size_are_right_whatever_the_threads_and_the_size_of_steps() {
    use CacheFormat::{F16, Q8_0};
    for (group, cache) in [(1, Q8_0), (4, F16), (8, F16), (32, Q8_0)] {
        let values = |backend: &dyn Backend, ends: &[usize]| {
            let mut program = program(backend, group, cache);
            Vec::from_iter(
                ends.windows(2).flat_map(|ends| run(&mut *program, &feed(&HYBRID, ends[0]..ends[1])).values),
            )
        };
        let expected = values(&Reference, &[0, CONTEXT]);
        for set in instruction_sets() {
            let whole = values(&*open_with(1, set).unwrap(), &[0, CONTEXT]);
            let close = whole.iter().zip(&expected).all(|(got, expected)| (got - expected).abs() < 1e-3);
            assert!(close && whole.len() == expected.len(), "{set}, {group}, {cache}");
            let ends = [0, 1, 3, 6, 14, 37, 250, 259, 260, 261, CONTEXT];
            assert!(whole == values(&*open_with(3, set).unwrap(), &ends), "{set}, {group}, {cache}");
        }
    }
}

#[test]
fn they_too_decode_without_allocating() {
    assert_decodes_without_allocating(program(&*open(1).unwrap(), 4, CacheFormat::F16));
}

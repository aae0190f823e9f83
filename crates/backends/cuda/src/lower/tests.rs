//! Which kernels take which nodes. Conformance judges what they compute, and would not notice a slower way.

use surefoot_core::{
    Columns, Expression, Format, Fusion, GraphBuilder, Index, Limits, Norm, NormKind, Plan, Projection,
    Result, Sampling, Step, StreamReader, Streams, Value,
};

use super::shape::StepShape;
use super::{BoundPlan, Folding, Ports, Workspace};
use crate::target::{Generation, Target};

const WIDTH: usize = 512;

fn input(graph: &mut GraphBuilder, width: usize) -> Result<Value> {
    let table = graph.matrix("", Format::F16, 9, width)?;
    graph.embed(table, Index::Token, 1.0)
}

/// The kernels between the embeddings and the selection of `output`, in a step of so many tokens.
fn kernels(mut graph: GraphBuilder, output: Value, tokens: usize) -> Result<String> {
    let output = graph.select(output)?;
    let plan = Plan::new(&graph.finish(output)?, &Fusion::ALL, Limits::new(tokens, 1, 1, tokens, vec![]))?;
    let (target, mut step) =
        (Target { multiprocessors: 132, generation: Generation::Hopper }, Step::default());
    step.push_sequence::<[u32; 0]>(&vec![0; tokens], 0, &[], None);
    step.want(0, Sampling::GREEDY, &[], &[]);
    let bound = BoundPlan {
        folding: Folding::new(plan.graph()),
        target,
        workspace: Workspace::new(&plan, target, 0),
        weights: vec![0; plan.graph().weights().len()],
        caches: vec![],
        states: vec![],
        plan,
    };
    let launches = bound.lower(&StepShape::of(&bound.plan, &step), Ports { step: 0, tokens: 0 }, 0)?;
    let names = launches.iter().map(|launch| launch.kernel.to_string());
    Ok(Vec::from_iter(names.filter(|name| name != "embed" && name != "pool")).join(" "))
}

#[test]
fn a_few_tokens_update_and_read_streams_in_two_launches() -> Result<()> {
    let lowered = |tokens| {
        let (mut graph, streams) = (GraphBuilder::new(), Streams { count: 4, width: WIDTH });
        let mut x = input(&mut graph, 4 * WIDTH)?;
        let mut matrix = |rows, cols| graph.matrix("", Format::Q8_0, rows, cols);
        let (down, up, inject) = (matrix(64, 4 * WIDTH)?, matrix(4 * WIDTH, 64)?, matrix(4, 4 * WIDTH)?);
        let reader = StreamReader { gain: graph.table("", 1, 4 * WIDTH)?, epsilon: 1e-6, down, up };
        let [update, normed] = streams.read(&mut graph, x, reader)?;
        let shares = graph.linear(normed, Projection { weight: inject, bias: None })?;
        x = graph.map(streams.updated(x, update, shares))?;
        let [output, _] = streams.read(&mut graph, x, reader)?;
        kernels(graph, output, tokens)
    };
    for tokens in [1, 8] {
        assert_eq!(lowered(tokens)?, "narrow_streams mix_streams narrow_streams mix_streams");
    }
    assert!(!lowered(9)?.contains("streams"));
    Ok(())
}

#[test]
fn the_norms_and_sums_that_end_a_layer_of_gemma_4_are_one_launch() -> Result<()> {
    let mut graph = GraphBuilder::new();
    let (x, dense, experts) =
        (input(&mut graph, WIDTH)?, input(&mut graph, WIDTH)?, input(&mut graph, WIDTH)?);
    let norm = Norm { kind: NormKind::Rms, gain: graph.table("", 1, WIDTH)?, bias: None, epsilon: 1e-6 };
    let (dense, experts) = (graph.norm(dense, norm)?, graph.norm(experts, norm)?);
    let both = graph.add(dense, experts)?;
    let (update, factor) = (graph.norm(both, norm)?, graph.table("", 1, 1)?);
    let x = graph.map((Expression::from(x) + update) * Expression::Table(factor, Columns::tiled(0, 1)))?;
    let output = graph.norm(x, norm)?;
    assert_eq!(kernels(graph, output, 1)?, "chain_norms");
    Ok(())
}

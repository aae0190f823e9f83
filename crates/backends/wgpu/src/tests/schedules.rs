//! What is launched for models of real size under the lowest limits. No device is needed.

use std::collections::HashSet;

use surefoot_core::batch::Counts;
use surefoot_core::{
    Columns, ErrorKind, Expression, Format, Fusion, Graph, HeadOrder, Plan, Result, StateInfo, setting,
};

use super::extended::{Extra, attention, graph, input};
use super::model::{Design, Experts, limits, step};
use super::{baseline, offers, target};
use crate::Switches;
use crate::layout::{cache_parts, state_parts, weight_parts};
use crate::lower::{Resource, Schedule, TILE_TOKENS};
use crate::target::Target;

const LLAMA_8B: Design = Design {
    format: Format::Q4_K,
    layers: 32,
    vocabulary: 128_256,
    positions: 1 << 17,
    hidden: 14336,
    heads: 32,
    kv_heads: 8,
    head_dim: 128,
    ..Design::SMALL
};

/// The recurrent layers of Qwen 3.5 35B-A3B.
fn hybrid(layers: usize) -> Design {
    Design {
        format: Format::Q4_K,
        layers,
        width: Some(2048),
        recurrent: Some((StateInfo::new([16, 128], [32, 128], 4), HeadOrder::Tiled)),
        experts: Some(Experts { count: 256, chosen: 8, has_shared: true }),
        ..Design::SMALL
    }
}

fn schedule(target: &Target, design: Design, outputs: usize) -> Result<(Plan, Schedule)> {
    let graph = design.graph()?;
    let plan = Plan::new(&graph, &Fusion::ALL, limits(&graph, 512, outputs, design.positions))?;
    Schedule::new(target, &plan, &|_| true).map(|schedule| (plan, schedule))
}

#[test]
fn no_buffer_of_a_large_model_passes_the_binding_limit() {
    let target = target(&baseline());
    let (plan, schedule) = schedule(&target, LLAMA_8B, 512).unwrap();
    let (graph, limit) = (plan.graph(), 128 << 20);
    let weights = graph.weights().iter().map(|info| weight_parts(&target, info).unwrap());
    let cache = cache_parts(&target, &graph.caches()[0], plan.limits().pages[0]).unwrap();
    assert_eq!(weights.clone().map(|parts| parts.iter().count()).max(), Some(3));
    assert_eq!((cache.iter().count(), schedule.bands(Some(plan.graph().output())).len()), (4, 2));
    for parts in weights.chain([cache]) {
        assert!(parts.sizes().all(|bytes| bytes <= limit));
    }
    assert!(schedule.scratch.values().all(|&bytes| bytes <= limit));
}

#[test]
fn what_cannot_be_split_is_refused_with_a_remedy() {
    let target = target(&baseline());
    let error = schedule(&target, Design { positions: 1 << 19, rope: None, ..LLAMA_8B }, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert!(
        error.to_string().contains("KV cache") && error.to_string().contains(&setting("context").to_string()),
        "{error}"
    );
    let error = schedule(&target, Design { head_dim: 1024, ..Design::SMALL }, 1).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Device);
    assert!(error.to_string().contains("its heads have 1024 values"), "{error}");
}

#[test]
fn a_layer_decodes_in_five_launches() {
    for (offer, _) in offers() {
        let launches = |layers| {
            let (plan, schedule) = schedule(&target(&offer), Design { layers, ..Design::SMALL }, 1).unwrap();
            schedule.due(Counts::of(&step(plan.graph(), 100, 1, 1), TILE_TOKENS)).count()
        };
        assert_eq!(launches(3) - launches(2), 5, "{:x}", offer.vendor);
    }
}

#[test]
fn a_layer_with_delta_net_and_experts_decodes_in_seven_launches() {
    // The baseline has too few bindings for that.
    for (offer, _) in &offers()[1..] {
        let launches = |layers| {
            let (plan, schedule) = schedule(&target(offer), hybrid(layers), 1).unwrap();
            schedule.due(Counts::of(&step(plan.graph(), 100, 1, 1), TILE_TOKENS)).count()
        };
        assert_eq!(launches(3) - launches(2), 7, "{:x}", offer.vendor);
    }
}

#[test]
fn no_buffer_of_a_large_hybrid_passes_the_binding_limit() {
    let target = target(&baseline());
    let (plan, schedule) = schedule(&target, hybrid(1), 512).unwrap();
    let state = state_parts(&target, &plan.graph().states()[0], 130).unwrap();
    let stacks = plan.graph().weights().iter().filter(|info| info.name == "stack");
    let parts = Vec::from_iter(stacks.map(|info| weight_parts(&target, info).unwrap()).chain([state]));
    assert_eq!(Vec::from_iter(parts.iter().map(|parts| parts.iter().count())), [2, 2, 2, 3]);
    let sizes = parts.into_iter().flat_map(|parts| parts.sizes());
    assert!(sizes.chain(schedule.scratch.into_values()).all(|bytes| bytes <= 128 << 20));
}

#[test]
fn too_many_experts_and_too_large_a_state_are_refused_by_name() {
    let recurrent = |key_dim, taps| Some((StateInfo::new([1, key_dim], [1, 64], taps), HeadOrder::Tiled));
    let experts = |count, chosen| Some(Experts { count, chosen, has_shared: false });
    for (design, why) in [
        (Design { experts: experts(1025, 2), ..Design::SMALL }, "2 of 1025 experts"),
        (Design { experts: experts(100, 65), ..Design::SMALL }, "65 of 100 experts"),
        (Design { recurrent: recurrent(129, 4), ..Design::SMALL }, "129×64 with 4 taps"),
        (Design { recurrent: recurrent(64, 5), ..Design::SMALL }, "64×64 with 5 taps"),
    ] {
        let error = schedule(&target(&baseline()), design, 1).unwrap_err();
        assert!(error.to_string().contains(why), "{error}");
    }
}

#[test]
fn a_long_prefill_is_cut_into_bounded_submissions() {
    let target = target(&baseline());
    let (plan, schedule) = schedule(&target, LLAMA_8B, 1).unwrap();
    let counts = Counts::of(&step(plan.graph(), 4000, target.tuning.step_tokens, 1), TILE_TOKENS);
    let due: Vec<_> = schedule.due(counts).collect();
    let flops = |launches: &[(usize, usize)]| -> u64 {
        launches.iter().map(|&(at, _)| schedule.launches[at].flops(counts)).sum()
    };
    // Two for each weight of the layers and each token, and a little for attention and the head.
    assert!((2.0..2.4).contains(&(flops(&due) as f64 / (6.98e9 * counts.tokens as f64))));
    let budget = 1_000_000 * target.tuning.submission_megaflops as u64;
    let submissions: Vec<_> = schedule.submissions(&due, counts, || budget).collect();
    assert!(submissions.iter().all(|launches| flops(launches) <= budget || launches.len() == 1));
    assert_eq!(submissions.concat(), due);
}

#[test]
fn switches_only_turn_things_down() {
    let (offer, _) = &offers()[5];
    let with = |features, tuning| Target::new(offer, &Switches::parse(features, tuning)?);
    assert_eq!(with("all", "").unwrap().kernels(), "subgroup32+dot+matrix16");
    assert_eq!(with("dot, subgroups", "").unwrap().kernels(), "subgroup32+dot");
    let none = with("none", "grid=100").unwrap();
    assert_eq!((none.kernels().as_str(), none.grid), ("baseline", 100));
    assert_eq!((none.buffers, none.shared_bytes, none.most_threads()), (8, 16 << 10, 256));
    let wrong = [("fast", ""), ("", "grid"), ("", "grid=65536"), ("", "threads=100"), ("", "speed=1")];
    for (features, tuning) in wrong {
        assert_eq!(with(features, tuning).unwrap_err().kind(), ErrorKind::Usage, "{features}{tuning}");
    }
}

fn schedule_of(target: &Target, graph: &Graph, context: usize) -> Result<Schedule> {
    Schedule::new(target, &Plan::new(graph, &Fusion::ALL, limits(graph, 512, 1, context))?, &|_| true)
}

#[test]
fn maps_that_differ_in_an_offset_or_a_constant_share_a_shader() {
    let graph = graph(|graph| {
        let (x, embeddings) = (input(graph, 256)?, input(graph, 42 * 256)?);
        (0..42).try_fold(x, |x, layer| {
            let own = Expression::Columns(embeddings, Columns::tiled(256 * layer, 256));
            graph.map(Expression::from(x) * own * layer as f32)
        })
    });
    let launches = schedule_of(&target(&baseline()), &graph, 1024).unwrap().launches;
    let maps = Vec::from_iter(launches.iter().map(|it| &it.kernel).filter(|it| it.name == "expression_map"));
    assert_eq!((maps.len(), HashSet::<_>::from_iter(maps).len()), (42, 1));
}

#[test]
fn the_indexer_scores_only_past_its_budget_and_in_bounded_memory() {
    let graph = graph(|graph| attention(graph, [16, 2, 256], Extra::Indexer([16, 512])));
    let mut offer = offers().swap_remove(5).0;
    (offer.limits.max_storage_buffer_binding_size, offer.limits.max_buffer_size) = (1 << 30, 1 << 30);
    let schedule = schedule_of(&target(&offer), &graph, 1 << 18).unwrap();
    assert_eq!(schedule.scratch[&Resource::Workspace(0)], 64 << 20);
    let kernels = |depth: usize, tokens| {
        let due = schedule.due(Counts::of(&step(&graph, depth - tokens, tokens, 1), TILE_TOKENS));
        let names = due.map(|(at, _)| schedule.launches[at].kernel.name);
        Vec::from_iter(
            names.filter_map(|name| name.strip_prefix("indexer_").or(name.strip_prefix("attention_"))),
        )
    };
    assert_eq!(kernels(2051, 1), ["write", "decode", "merge"]);
    assert_eq!(kernels(2052, 1), ["write", "score", "choose", "decode", "merge"]);
    assert_eq!(kernels(2051, 512), ["write", "cooperative"]);
    assert_eq!(kernels(4096, 256), ["write", "cooperative", "choose", "cooperative"]);
    assert_eq!(kernels(1 << 18, 512), ["write", "cooperative", "choose", "cooperative", "choose", "grouped"]);
}

#[test]
fn too_wide_a_bias_is_refused_by_name() {
    let graph = graph(|graph| attention(graph, [2, 1, 64], Extra::Bias(65)));
    let error = schedule_of(&target(&baseline()), &graph, 1024).unwrap_err();
    assert!(error.to_string().contains("bias has rows of 65 values"), "{error}");
}

#[test]
fn heads_of_512_prefill_on_the_matrix_units_of_nvidia() {
    let design = Design { heads: 16, kv_heads: 2, head_dim: 512, ..Design::SMALL };
    let launches = schedule(&target(&offers()[5].0), design, 1).unwrap().1.launches;
    assert!(launches.iter().any(|launch| launch.kernel.name == "attention_cooperative"));
}

#[test]
fn a_tower_attends_on_the_matrix_units_with_joined_tiles_once_it_is_long() {
    for head_dim in [64, 72] {
        let graph = graph(|graph| {
            let x = input(graph, 12 * head_dim)?;
            graph.full_attention([x; 3], head_dim, 0.1)
        });
        let schedule = schedule_of(&target(&offers()[5].0), &graph, 1024).unwrap();
        let threads = |tokens| {
            let due = schedule.due(Counts::of(&step(&graph, 0, tokens, 1), TILE_TOKENS));
            let kernels = due.map(|(at, _)| &schedule.launches[at].kernel);
            let attending = kernels.filter(|kernel| kernel.name == "attention_cooperative");
            let sources = Vec::from_iter(attending.map(|kernel| kernel.source().unwrap().wgsl));
            assert_eq!(sources.len(), 1);
            [64, 128].into_iter().find(|threads| sources[0].contains(&format!("THREADS = {threads}u")))
        };
        assert_eq!([threads(255), threads(256)], [Some(64), Some(128)]);
    }
}

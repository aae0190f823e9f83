use surefoot_core::reference::Reference;
use surefoot_core::{Ability, Bindings, Buffer, CacheInfo, DeviceInfo, Program};
use surefoot_files::Location;

use super::*;

/// A card whose caches hold so many pages at most. It only sizes.
struct Card(usize);

impl Backend for Card {
    fn describe(&self) -> DeviceInfo {
        DeviceInfo { kind: DeviceKind::Discrete, ..Reference.describe() }
    }
    fn abilities(&self) -> &[Ability] {
        Reference.abilities()
    }
    fn check(&self, _: &Graph) -> Result<()> {
        Ok(())
    }
    fn check_limits(&self, plan: &Plan) -> Result<()> {
        let is_held = plan.limits().pages.iter().all(|&pages| pages <= self.0);
        if is_held { Ok(()) } else { Err(Error::internal("cannot hold the cache", "it is too long")) }
    }
    fn create_weight(&self, _: &WeightInfo) -> Result<Buffer> {
        unreachable!()
    }
    fn upload(&self, _: &Buffer, _: usize, _: &[u8]) -> Result<()> {
        unreachable!()
    }
    fn create_cache(&self, _: &CacheInfo, _: usize) -> Result<Buffer> {
        unreachable!()
    }
    fn compile(&self, _: Plan, _: Bindings) -> Result<Box<dyn Program>> {
        unreachable!()
    }
}

const CARD: Card = Card(usize::MAX);

fn fit(name: &str, model_context: usize, sizing: &Sizing, free: Option<u64>) -> Result<Layout> {
    fit_on(&Reference, name, model_context, sizing, free)
}

fn fit_on(
    backend: &dyn Backend,
    name: &str,
    model_context: usize,
    sizing: &Sizing,
    free: Option<u64>,
) -> Result<Layout> {
    let checkpoint = Checkpoint::open(&Location::Folder(format!("tests/models/fixtures/{name}").into()))?;
    let mut spec = checkpoint.spec().clone();
    spec.context = model_context;
    Sizer::on(&checkpoint.with_spec(spec)?, sizing, backend, free).fit()
}

fn needed(context: usize, quant: Option<&str>) -> u64 {
    let sizing = Sizing {
        context: Some(context),
        quant: quant.map(|name| name.parse().unwrap()),
        ..Sizing::default()
    };
    fit("llama_3", 131_072, &sizing, None).unwrap().needed
}

#[test]
fn the_default_context_is_the_least_of_the_models_the_cap_and_what_fits() {
    let context =
        |most, free| fit("llama_3", most, &Sizing::default(), free).map(|it| it.plan.limits().context);
    assert_eq!(context(1000, None), Ok(1000));
    assert_eq!(context(131_072, None), Ok(32_768));
    assert_eq!(context(131_072, Some(needed(6400, None) + HEADROOM)), Ok(6400));
    assert_eq!(context(131_072, Some(needed(4096, None))), Ok(4096));
    assert_eq!(context(131_072, Some(needed(4096, None) - 1)).unwrap_err().kind(), ErrorKind::OutOfMemory);
}

#[test]
fn a_model_that_does_not_fit_is_told_what_would() {
    let (sizing, free) = (Sizing { context: Some(8192), ..Sizing::default() }, needed(8192, Some("q8_0")));
    let error = fit("llama_3", 131_072, &sizing, Some(free)).err().unwrap();
    let why =
        format!("it needs {} with a context of 8192, and {} is free", Bytes(needed(8192, None)), Bytes(free));
    assert_eq!(error.problem().why(), why);
    assert!(
        error.problem().fix().contains(".quant(\"q8_0\")")
            && error.problem().fix().contains(".context(8128)")
    );
    assert!(needed(8128, None) <= free);
}

#[test]
fn a_roomy_cache_takes_a_share_of_what_is_spare() {
    let sizing = Sizing { context: Some(8192), sequences: 8, cache: CacheSize::Roomy, ..Sizing::default() };
    let layout = |free| fit("llama_3", 131_072, &sizing, free).unwrap();
    let least = layout(None);
    let with_spare = |pages: u64| Some(least.needed + HEADROOM + 8 * pages * least.footprint.cache / 128);
    let pages = [None, with_spare(0), with_spare(50), with_spare(5000)];
    assert_eq!(pages.map(|free| layout(free).plan.limits().pages[0]), [128, 128, 178, 512]);
}

#[test]
fn slots_follow_the_memory_that_is_left_and_one_is_enough() {
    let sizing = Sizing { context: Some(4096), sequences: 8, ..Sizing::default() };
    let layout = |sizing: &Sizing, free| fit("qwen3_5", 131_072, sizing, Some(free));
    let least = layout(&sizing, HEADROOM).unwrap();
    let slot = slot_bytes(&least.graph);
    let slots = |sizing: &Sizing, free| layout(sizing, free).unwrap().plan.limits().state_slots;
    let with_spare = |sizing, spare: u64| slots(sizing, least.needed + HEADROOM + spare * slot);
    assert_eq!(slots(&sizing, least.needed), 1);
    assert_eq!(layout(&sizing, least.needed - 1).err().unwrap().kind(), ErrorKind::OutOfMemory);
    assert_eq!([0, 2, 4, 39, 56, 5000].map(|spare| with_spare(&sizing, spare)), [1, 3, 5, 5, 8, 12]);
    let others = [
        Sizing { checkpoints: false, ..sizing.clone() },
        Sizing { cache: CacheSize::Roomy, ..sizing.clone() },
    ];
    assert_eq!(others.each_ref().map(|sizing| with_spare(sizing, 5000)), [8, 20]);
    assert_eq!(slots(&Sizing { reserve: 64, ..sizing.clone() }, least.needed + 7 * slot), 8);

    // A default context leaves room for checkpoints.
    let shortened = layout(&Sizing { context: None, ..sizing }, least.needed + HEADROOM + 20 * slot).unwrap();
    assert!(shortened.plan.limits().context < 32_768 && shortened.plan.limits().state_slots == 5);
}

#[test]
fn layers_with_a_window_get_a_small_pool() {
    let layout =
        |checkpoints| fit("gemma3", 131_072, &Sizing { checkpoints, ..Sizing::default() }, None).unwrap();
    assert_eq!(layout(false).graph.windows(), [Some(24), None]);
    let [least, whole] = layout(false).plan.limits().pages[..] else { panic!() };
    assert!(least < 16 && whole == 512);
    assert_eq!(layout(true).plan.limits().pages, [least + 16, 512]);
}

fn served(is_sole_model: bool) -> Sizing {
    Sizing { sequences: 64, cache: CacheSize::Roomy, is_sole_model, ..Sizing::default() }
}

#[test]
fn a_roomy_cache_gives_the_models_own_context_unless_that_changes_its_results() {
    let context =
        |name, sizing: &Sizing, free| fit(name, 1 << 20, sizing, free).unwrap().plan.limits().context;
    let ample = Some(1 << 40);
    for name in ["llama_3", "llama_yarn", "gemma3", "qwen3_5"] {
        assert_eq!(
            [true, false].map(|is_sole| context(name, &served(is_sole), ample)),
            [1 << 20; 2],
            "{name}"
        );
    }
    let original = context("phi3_longrope", &Sizing::default(), ample);
    assert!(original < 4096 && context("phi3_longrope", &served(true), ample) == original);
    assert_eq!(context("llama_3", &Sizing { context: Some(500), ..served(true) }, ample), 500);
    let cached =
        |tokens| context("llama_3", &Sizing { cache: CacheSize::Tokens(tokens), ..served(true) }, ample);
    assert_eq!([100, 50_000, 1 << 21].map(cached), [32_768, 50_000, 1 << 20]);
}

#[test]
fn a_long_context_leaves_room_for_what_else_needs_it() {
    const SPARE: u64 = 4 << 30;
    const OWN: usize = 1 << 24;
    let cases: [(&dyn Backend, _, _); 4] = [
        (&CARD, true, SPARE - CARD_MARGIN),
        (&CARD, false, SPARE / 2),
        (&Reference, true, SPARE / 2),
        (&Reference, false, SPARE / 8),
    ];
    for (backend, is_sole, share) in cases {
        let layout = |free| fit_on(backend, "llama_3", OWN, &served(is_sole), Some(free)).unwrap();
        let usual = Sizing { cache: CacheSize::Tokens(0), ..served(is_sole) };
        let usual = fit_on(backend, "llama_3", OWN, &usual, None).unwrap().needed;
        assert_eq!(layout(usual + HEADROOM).plan.limits().context, 32_768);
        let long = layout(usual + HEADROOM + SPARE);
        assert!((32_769..OWN).contains(&long.plan.limits().context));
        assert!((share - (1 << 20)..=share).contains(&(long.needed - usual)), "{is_sole}, {share}");
    }
}

#[test]
fn a_long_context_leaves_a_hybrid_its_slots() {
    let slots = |own, is_sole| {
        let layout = fit_on(&CARD, "qwen3_5", own, &served(is_sole), Some(1200 << 20)).unwrap();
        assert!(layout.plan.limits().context > 32_768);
        layout.plan.limits().state_slots
    };
    assert_eq!([slots(1 << 24, false), slots(65_536, true)], [132; 2]);
    assert!((1 + SLOTS_BEFORE_CONTEXT..132).contains(&slots(1 << 24, true)));
}

#[test]
fn defaults_stay_within_a_devices_largest_buffer() {
    let limits = |pages, sizing: &Sizing| {
        let layout = fit_on(&Card(pages), "llama_3", 1 << 20, sizing, Some(1 << 40));
        layout.map(|it| (it.plan.limits().context, it.plan.limits().pages[0]))
    };
    assert_eq!(limits(1000, &served(true)), Ok((64_000, 1000)));
    assert_eq!(limits(100, &Sizing::default()), Ok((6400, 100)));
    assert_eq!(limits(1000, &Sizing { context: Some(4096), ..served(true) }), Ok((4096, 1000)));
    assert!(limits(1000, &Sizing { context: Some(64_001), ..served(true) }).is_err());
}

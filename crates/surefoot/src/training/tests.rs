use std::sync::Arc;

use surefoot_core::reference::Reference;
use surefoot_engine::LoadOptions;
use surefoot_models::{Adapter, Adapters, ChatTemplate, Checkpoint, Location, Tokenizer};

use super::batches::pack;
use super::data::{Example, Reader};
use super::frozen::Frozen;
use super::pass::Network;
use super::schedule::{Schedule, Sizes};
use crate::{DType, Device, Tensor};

const MODELS: &str = "../engine/tests/models/fixtures";

fn network(checkpoint: &Checkpoint, device: &Device, sizes: Sizes) -> Network {
    let count = checkpoint.build(64, None).unwrap().0.weights().len();
    let adapter = Adapter::new(checkpoint, "", (2, 2.0), || 0.0);
    let (graph, weights) =
        checkpoint.clone().with_adapters(Adapters::Always(adapter)).build(64, None).unwrap();
    let schedule = Schedule::new(graph, count).unwrap();
    let frozen = Frozen::upload(
        device,
        (&schedule.graph, &weights),
        (count, schedule.head.0),
        &LoadOptions::default(),
    );
    Network { schedule, sizes, frozen: frozen.unwrap() }
}

/// On the reference against finite differences, and on each test device, cut up otherwise, against that.
fn check_gradients(checkpoint: &Checkpoint, length: usize) {
    let tokens = |first: u32, len| Vec::from_iter((first..).map(|it| it * it % 67).take(len));
    let examples = [
        Example { tokens: tokens(1, length), spans: vec![2..4, 5..length] },
        Example { tokens: tokens(9, 4), spans: std::iter::once(1..4).collect() },
    ];
    let evaluate = |network: &Network, values: &Tensor, wants| {
        network.evaluate(values, &pack(&examples, network.sizes.pack_tokens), wants, &|| Ok(())).unwrap()
    };
    let reference = Device::new(Arc::new(Reference), vec![]);
    let whole = Sizes { pack_tokens: 64, block_values: 1 << 20, slab_values: 1 << 20, recomputes: false };
    let exact = network(checkpoint, &reference, whole);
    let count = exact.schedule.trained().iter().map(|it| it.rows * it.cols).sum();
    let random = |seed| Tensor::random(&[count], seed, DType::F32, &reference).unwrap();
    let length = |it: &Tensor| it.to_vec::<f64>().unwrap().iter().map(|it| it * it).sum::<f64>().sqrt();
    let values = random(0).mul(0.1).unwrap();
    let gradient = evaluate(&exact, &values, true).1.unwrap();
    for direction in [gradient.clone(), random(1), random(2)] {
        let nudge = direction.mul(0.01 / length(&direction)).unwrap();
        let [up, down] =
            [values.add(&nudge), values.sub(&nudge)].map(|it| evaluate(&exact, &it.unwrap(), false).0);
        let expected = gradient.matmul(&nudge).unwrap().to_vec::<f64>().unwrap()[0];
        let error = ((up - down) / 2.0 - expected).abs();
        assert!(error < 0.01 * expected.abs() + 1e-6, "{expected} is off by {error}");
    }
    for backend in surefoot_devices::test_devices() {
        let device = Device::new(backend, vec![]);
        let pieces = Sizes { pack_tokens: 8, block_values: 1, slab_values: 1 << 11, recomputes: true };
        let found =
            evaluate(&network(checkpoint, &device, pieces), &values.to_device(&device).unwrap(), true).1;
        let error = length(&found.unwrap().to_device(&reference).unwrap().sub(&gradient).unwrap());
        assert!(error < 2e-3 * length(&gradient), "{device}: off by {error} of {}", length(&gradient));
    }
}

fn open(path: &str) -> Checkpoint {
    Checkpoint::open(&Location::of_path(format!("{MODELS}/{path}").as_ref()).unwrap()).unwrap()
}

#[test]
fn gradients_through_windows_and_extra_norms() {
    check_gradients(&open("gemma3"), 45);
}

#[test]
fn gradients_through_block_formats_and_interleaved_rope() {
    check_gradients(&open("blocks/model.gguf"), 7);
}

#[test]
fn gradients_through_layer_norm_and_exact_gelu() {
    let checkpoint = open("gpt2");
    let spec =
        surefoot_models::Spec { activation: surefoot_core::Activation::GeluErf, ..checkpoint.spec().clone() };
    check_gradients(&checkpoint.with_spec(spec).unwrap(), 9);
}

#[test]
fn the_loss_covers_the_assistants_tokens_alone() {
    let location = Location::Folder("tests/library/fixtures".into());
    let learnt = |turn: &str, line: &str| {
        let source = format!(
            "{{% for m in messages %}}{{{{ m.role[0] }}}}:{turn}</s>x{{% endfor %}}{{{{ 'a:' if add_generation_prompt }}}}"
        );
        let (tokenizer, template) =
            (Tokenizer::load(&location).unwrap(), ChatTemplate::from_source(&source, &location));
        let reader = Reader { tokenizer, template, end_tokens: vec![2], now: 0, context: 64, vocabulary: 67 };
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, line).unwrap();
        let spell = |Example { tokens, spans }: &Example| {
            let mark = |(at, &token): (usize, &u32)| match reader.tokenizer.name(token).unwrap() {
                name if spans.iter().any(|span| span.contains(&at)) => name.to_uppercase(),
                name => name,
            };
            tokens.iter().enumerate().map(mark).collect::<String>()
        };
        reader.read(file.path(), &|| Ok(())).unwrap().rows[0].iter().map(spell).collect::<Vec<_>>()
    };
    let turns = [("user", "b"), ("assistant", "cd"), ("user", "e"), ("assistant", "f"), ("user", "g")];
    let chat = serde_json::json!({ "messages": turns.map(|(role, it)| serde_json::json!({ "role": role, "content": it })) });
    let (plain, rewriting) =
        ("{{ m.content }}", "{{ 't' if loop.last and m.role == 'assistant' }}{{ m.content }}");
    assert_eq!(learnt(plain, &chat.to_string()), ["u:b</s>xa:CD</S>xu:e</s>xa:F</S>"]);
    assert_eq!(
        learnt(rewriting, &chat.to_string()),
        ["u:b</s>xa:TCD</S>", "u:b</s>xa:cd</s>xu:e</s>xa:TF</S>"]
    );
    assert_eq!(learnt(plain, r#"{"prompt": "b", "completion": "c"}"#), ["u:b</s>xa:C</S>"]);
    assert_eq!(learnt(plain, r#"{"text": "bcd"}"#), ["bCD</S>"]);
}

use std::sync::Arc;

use surefoot_core::reference::Reference;
use surefoot_engine::LoadOptions;
use surefoot_files::Location;
use surefoot_models::{Adapter, Adapters, Checkpoint, Dense, FeedForward};

use crate::batches::pack;
use crate::data::Example;
use crate::frozen::Frozen;
use crate::pass::Network;
use crate::schedule::{Schedule, Sizes};
use crate::{DType, Device, Tensor};

const MODELS: &str = "../engine/tests/models/fixtures";

fn network(checkpoint: &Checkpoint, rank: usize, device: &Device, sizes: Sizes) -> Network {
    let count = checkpoint.build(160, None).unwrap().0.weights().len();
    let adapter = Adapter::new(checkpoint, "", (rank, rank as f64), || 0.0).unwrap();
    let (graph, weights) =
        checkpoint.clone().with_adapters(Adapters::Always(adapter)).build(160, None).unwrap();
    let schedule = Schedule::new(graph, count).unwrap();
    let (offer, info) = (device.backend().training(&schedule.graph), device.backend().describe());
    let suits_tensor_cores = !info.kernels.ends_with("75")
        && checkpoint.spec().attention().all(|it| it.head_dim.is_multiple_of(8));
    assert_eq!(matches!(offer, Some(Err(_))), info.id.starts_with("cuda") && !suits_tensor_cores);
    let rules = offer.and_then(Result::ok);
    let frozen = Frozen::upload(
        (device, rules),
        (&schedule.graph, &weights),
        (count, schedule.head.0),
        &LoadOptions::default(),
    );
    Network { schedule, sizes, frozen: frozen.unwrap() }
}

/// On the reference against finite differences, and on each test device, whole and cut up, against that.
fn check_gradients(checkpoint: &Checkpoint, length: usize, rank: usize) {
    let tokens = |first: u32, len| Vec::from_iter((first..).map(|it| it * it % 67).take(len));
    let examples = [
        Example { tokens: tokens(1, length), spans: vec![2..4, 5..length] },
        Example { tokens: tokens(9, 4), spans: std::iter::once(1..4).collect() },
    ];
    let evaluate = |network: &Network, values: &Tensor, wants| {
        network.evaluate(values, &pack(&examples, network.sizes.pack_tokens), wants, &|| Ok(())).unwrap()
    };
    let reference = Device::new(Arc::new(Reference), vec![]);
    let whole = Sizes { pack_tokens: 256, block_values: 1 << 20, slab_values: 1 << 20, recomputes: false };
    let exact = network(checkpoint, rank, &reference, whole);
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
        for sizes in [whole, pieces] {
            let network = network(checkpoint, rank, &device, sizes);
            let found = evaluate(&network, &values.to_device(&device).unwrap(), true).1.unwrap();
            let error =
                length(&found.to_device(&reference).unwrap().sub(&gradient).unwrap()) / length(&gradient);
            println!("{device}: within {error:.1e}");
            assert!(error < 2e-3, "{device}, {sizes:?}: off by {error}");
        }
    }
}

fn open(path: &str) -> Checkpoint {
    Checkpoint::open(&Location::of_path(format!("{MODELS}/{path}").as_ref()).unwrap()).unwrap()
}

#[test]
fn gradients_through_windows_and_extra_norms() {
    check_gradients(&open("gemma3"), 45, 2);
}

#[test]
fn gradients_through_block_formats_and_interleaved_rope() {
    check_gradients(&open("blocks/model.gguf"), 7, 2);
}

#[test]
fn gradients_through_layer_norm_and_exact_gelu() {
    let checkpoint = open("gpt2");
    let mut spec = checkpoint.spec().clone();
    for layer in &mut spec.layers {
        let dense = Dense { activation: surefoot_core::Activation::GeluErf, ..*layer.dense().unwrap() };
        layer.feed_forward = FeedForward::Dense(dense);
    }
    check_gradients(&checkpoint.with_spec(spec).unwrap(), 9, 2);
}

#[test]
fn gradients_through_scaled_residuals_and_logits() {
    check_gradients(&open("granite"), 9, 2);
}

/// A Llama of two layers, whose residual stream has values of about `size`.
fn random_llama(head_dim: usize, size: f64) -> Checkpoint {
    let (device, width, inner) = (Device::new(Arc::new(Reference), vec![]), 16, 264);
    let mut shapes = vec![
        ("model.embed_tokens".into(), vec![67, width], 4.0 * size),
        ("lm_head".into(), vec![67, width], 2.0),
        ("model.norm".into(), vec![width], 4.0),
    ];
    for layer in 0..2 {
        let parts = [
            ("input_layernorm", vec![width], 4.0),
            ("self_attn.q_proj", vec![2 * head_dim, width], 1.0),
            ("self_attn.k_proj", vec![head_dim, width], 1.0),
            ("self_attn.v_proj", vec![head_dim, width], 1.0),
            ("self_attn.o_proj", vec![width, 2 * head_dim], size),
            ("post_attention_layernorm", vec![width], 4.0),
            ("mlp.gate_proj", vec![inner, width], 1.0),
            ("mlp.up_proj", vec![inner, width], 1.0),
            ("mlp.down_proj", vec![width, inner], size),
        ];
        shapes.extend(parts.map(|(name, shape, gain)| (format!("model.layers.{layer}.{name}"), shape, gain)));
    }
    let tensor = |(seed, (name, shape, gain)): (u64, (String, Vec<usize>, f64))| {
        let spread = gain / (shape[shape.len() - 1] as f64).sqrt();
        (
            format!("{name}.weight"),
            Tensor::random(&shape, seed, DType::F32, &device).unwrap().mul(spread).unwrap(),
        )
    };
    let tensors = Vec::from_iter((10..).zip(shapes).map(tensor));
    let config = serde_json::json!({
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 67, "hidden_size": width,
        "intermediate_size": inner, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": head_dim, "max_position_embeddings": 256, "rms_norm_eps": 1e-5, "tie_word_embeddings": false,
    });
    let weights = surefoot_tensor::serialize(tensors.iter().map(|(name, tensor)| (name, tensor))).unwrap();
    Checkpoint::from_bytes(config.to_string().as_bytes(), weights).unwrap()
}

#[test]
fn gradients_of_more_tokens_columns_and_ranks_than_a_tile_has() {
    check_gradients(&random_llama(8, 1.0), 135, 17);
}

#[test]
fn gradients_through_wide_heads_and_values_of_a_million() {
    check_gradients(&random_llama(72, 1e6), 40, 1);
    check_gradients(&random_llama(256, 1e6), 20, 3);
}

#[test]
fn gradients_through_heads_of_an_odd_size() {
    check_gradients(&random_llama(6, 1.0), 9, 2);
}

//! Quantized tensors, logits as tensors, hand-built transformers and sampling.

use surefoot::{
    DType, ErrorKind, Form, Format, Model, Quantized, Scheme, Strategy, Tensor, Transformer,
    TransformerConfig, sample,
};

use crate::tensors::{DEVICES, REFERENCE, assert_close, assert_refused};
use crate::tiny;

fn rows(tensor: &Tensor) -> Vec<Vec<f32>> {
    tensor.to_vec().unwrap().chunks(tiny::VOCABULARY).map(<[f32]>::to_vec).collect()
}

#[test]
fn integer_levels_are_those_worked_out_by_hand() {
    let x = Tensor::from_slice(&[-1.0_f32, 0.0, 0.26, 4.1, 2.0], &[5], &REFERENCE).unwrap();
    let check = |quantized: Quantized, scale: f32, zero_point, bytes: &[u8]| {
        assert!((quantized.scale().unwrap() / scale - 1.0).abs() < 1e-6);
        assert_eq!((quantized.zero_point(), quantized.as_bytes()), (Some(zero_point), bytes));
        quantized.dequantize(&REFERENCE).unwrap()
    };
    let symmetric = check(x.quantize(Scheme::Int8Symmetric).unwrap(), 4.1 / 127.0, 0, &[225, 0, 8, 127, 62]);
    let shifted = check(x.quantize(Scheme::Int8ZeroPoint).unwrap(), 0.02, -78, &[128, 178, 191, 127, 22]);
    let given = check(x.quantize_with(Scheme::Int4Packed, 0.25, -2).unwrap(), 0.25, -2, &[0xea, 0x7f, 0x06]);
    assert_close("symmetric", &symmetric, &x, 0.016);
    assert_close("shifted", &shifted, &x, 1e-6);
    assert_eq!(given.to_vec::<f32>().unwrap(), [-1.0, 0.0, 0.25, 2.25, 2.0]);

    let kind = ErrorKind::Quantization;
    assert_refused(x.quantize(Scheme::Blocks(Format::Q8_0)), kind, "rows of whole q8_0 blocks of 32", "5");
    assert_refused(x.quantize_with(Scheme::Int8Symmetric, 0.0, 0), kind, "a scale above 0", "0");
    assert_refused(x.quantize_with(Scheme::Int4Packed, 1.0, 8), kind, "a zero point in -8..=7", "8");
    assert_refused(x.log().unwrap().quantize(Scheme::Int4Packed), kind, "finite values", "NaN");
    assert_refused(Quantized::from_blocks(vec![0; 3], &[32], Format::Q4_1), kind, "20 bytes of q4_1", "3");
}

#[test]
fn quantized_products_are_those_of_the_dequantized_matrix() {
    let integers =
        [Scheme::Int8Symmetric, Scheme::Int8ZeroPoint, Scheme::Int4Packed].map(|scheme| (scheme, 45));
    for device in DEVICES.iter() {
        for (scheme, inputs) in integers.into_iter().chain([(Scheme::Blocks(Format::Q6_K), 256)]) {
            let weight = Tensor::random(&[259, inputs], 1, DType::F32, device).unwrap().add(0.7).unwrap();
            let quantized = weight.div((inputs as f64).sqrt()).unwrap().quantize(scheme).unwrap();
            let (matrix, plain) =
                (quantized.to_matrix(device).unwrap(), quantized.dequantize(device).unwrap());
            for shape in [&[inputs][..], &[2, 9, inputs]] {
                let x = Tensor::random(shape, 2, DType::F32, device).unwrap();
                let expected = x.matmul(&plain.transpose(0, 1).unwrap()).unwrap();
                assert_close(&format!("{scheme:?}"), &x.matmul_quantized(&matrix).unwrap(), &expected, 0.04);
            }
        }
    }
}

#[test]
fn forward_gives_the_logits_of_transformers_for_each_sequence() {
    let (prompt, expected) = (tiny::prompt(), tiny::logits("mistral"));
    for (device, dtype) in DEVICES.iter().flat_map(|device| [(device, DType::F32), (device, DType::F16)]) {
        let builder = Model::builder(tiny::fixture("mistral")).without_tokenizer();
        let model = builder.device(device.id()).dtype(dtype).load().unwrap();
        // Together they take several steps.
        let lengths = [prompt.len(), 3, prompt.len(), 65].repeat(3);
        let logits = model.forward(&Vec::from_iter(lengths.iter().map(|&len| &prompt[..len]))).unwrap();
        assert_eq!((logits.shape(), logits.device()), (&[12, prompt.len(), tiny::VOCABULARY][..], device));
        for (found, &len) in rows(&logits).chunks(prompt.len()).zip(&lengths) {
            tiny::assert_close(&found[..len], &expected[..len]);
            assert!(found[len..].iter().flatten().all(|&logit| logit == 0.0));
        }
        assert_refused(model.forward(&[[67]]), ErrorKind::Input, "ids below 67", "67");
        assert_refused(model.forward(&[[]]), ErrorKind::Input, "1 or more tokens", "0");
        assert_eq!(
            model.forward(&[vec![0; model.context() + 1]]).unwrap_err().kind(),
            ErrorKind::ContextLength
        );
    }
}

#[test]
fn a_rebuilt_checkpoint_has_the_logits_and_the_tensors_that_transformers_wrote() {
    for device in DEVICES.iter() {
        let loaded = Transformer::load(tiny::fixture("gpt2"), device).unwrap();
        let rebuilt = Transformer::new(loaded.config(), loaded.weights().unwrap(), device).unwrap();
        tiny::assert_close(&rows(&rebuilt.forward(&[tiny::prompt()]).unwrap()), &tiny::logits("gpt2"));

        let folder = tempfile::tempdir().unwrap();
        rebuilt.save(&folder).unwrap();
        let [ours, theirs] = [folder.path(), &tiny::fixture("gpt2")]
            .map(|folder| surefoot::load_safetensors(folder.join("model.safetensors"), &REFERENCE).unwrap());
        for (name, tensor) in &ours {
            let original = theirs.get(name).or(theirs.get(name.trim_start_matches("transformer.")));
            assert_close(name, tensor, original.unwrap(), 0.0);
        }
        assert_eq!(Transformer::load(tiny::fixture("gemma3"), device).unwrap_err().kind(), ErrorKind::Model);
    }
}

#[test]
fn layers_one_by_one_make_the_whole() {
    for (device, form) in DEVICES.iter().flat_map(|device| [(device, Form::Llama), (device, Form::Classic)]) {
        let mut config = TransformerConfig::tiny(form);
        (config.context, config.kv_heads) = (600, (form == Form::Llama).then_some(2));
        let model = Transformer::random(&config, 3, device).unwrap();
        let w = model.weights().unwrap();
        // One sequence is longer than a step on the CPU.
        for (sequences, len) in [(2, 9), (1, if device.id() == "cpu" { 600 } else { 70 })] {
            let tokens: Vec<u32> = (0..sequences * len).map(|at| at as u32 * 7 % 256).collect();
            let by_hand = || -> surefoot::Result<Tensor> {
                let rows = tokens.iter().map(|&id| w["token_embd.weight"].narrow(0, id as usize, 1));
                let rows = rows.collect::<Result<Vec<_>, _>>()?;
                let mut x = Tensor::concatenate(&Vec::from_iter(&rows), 0)?.reshape(&[sequences, len, 64])?;
                if form == Form::Classic {
                    x = x.add(&w["position_embd.weight"].narrow(0, 0, len)?)?;
                }
                x = model.forward_layer(1, &model.forward_layer(0, &x)?)?;
                x = match form {
                    Form::Llama => x.rms_norm(&w["output_norm.weight"], 1e-5)?,
                    _ => x.layer_norm(&w["output_norm.weight"], &w["output_norm.bias"], 1e-5)?,
                };
                x.matmul(&w["output.weight"].transpose(0, 1)?)
            };
            let whole = model.forward(&Vec::from_iter(tokens.chunks(len))).unwrap();
            assert_close("logits", &by_hand().unwrap(), &whole, 1e-2);
        }
    }
}

#[test]
fn wrong_weights_are_named_and_saving_spares_other_models() {
    let (config, device) = (TransformerConfig::tiny(Form::Llama), &DEVICES[0]);
    let model = Transformer::random(&config, 0, device).unwrap();
    let with = |name: &str, tensor: Option<Tensor>| {
        let mut weights = model.weights().unwrap();
        weights.remove(name);
        Transformer::new(&config, weights.into_iter().chain(tensor.map(|it| (name.into(), it))), device)
    };
    let small = Tensor::zeros(&[3], DType::F32, device).ok();
    assert_refused(with("blk.1.attn_k.weight", None), ErrorKind::Model, "[64, 64]", "none");
    assert_refused(with("output_norm.weight", small.clone()), ErrorKind::Shape, "[64]", "[3]");
    assert_refused(with("blk.0.attn_q.bias", small), ErrorKind::Model, "no such weight", "[3]");
    for change in
        [|it: &mut TransformerConfig| it.heads = 0, |it: &mut TransformerConfig| it.layers = usize::MAX]
    {
        let mut wrong = config.clone();
        change(&mut wrong);
        assert_eq!(wrong.weights().unwrap_err().kind(), ErrorKind::Shape);
    }

    let (folder, other) = (tempfile::tempdir().unwrap(), tiny::model("llama_3"));
    Transformer::random(&config, 1, device).unwrap().save(&folder).unwrap();
    model.save(&folder).unwrap();
    let opened = Model::builder(&folder).without_tokenizer().device(device.id()).load().unwrap();
    assert_close("saved", &opened.forward(&[[5, 6]]).unwrap(), &model.forward(&[[5, 6]]).unwrap(), 1e-5);
    assert_eq!(Transformer::load(&folder, device).unwrap().config(), &config);
    assert_eq!(model.save(&other).unwrap_err().kind(), ErrorKind::Io);
    let weights = |folder: &std::path::Path| std::fs::read(folder.join("model.safetensors")).unwrap();
    assert!(weights(other.path()) == weights(&tiny::fixture("llama_3")));
}

#[test]
fn samples_have_the_frequencies_of_their_strategy() {
    for device in DEVICES.iter() {
        let logits = Tensor::from_slice(&[0.1_f32, 0.0, 0.6, 0.3].map(f32::ln), &[4], device).unwrap();
        let shares = |strategy: Strategy, expected: [f64; 4]| {
            let tokens = sample(&logits.broadcast(&[2, 300, 4]).unwrap(), &strategy).unwrap();
            for (id, share) in (0..).zip(expected) {
                let found = tokens.iter().filter(|&&token| token == id).count() as f64 / 600.0;
                assert!(
                    (found - share).abs() <= 4.0 * (share * (1.0 - share) / 600.0).sqrt(),
                    "{strategy:?}: {found}"
                );
            }
        };
        shares(Strategy::greedy(), [0.0, 0.0, 1.0, 0.0]);
        shares(Strategy::random(1.0, 1), [0.1, 0.0, 0.6, 0.3]);
        shares(Strategy::random(0.5, 2).top_k(2), [0.0, 0.0, 0.8, 0.2]);
        shares(Strategy::random(1.0, 3).top_p(0.7), [0.0, 0.0, 2.0 / 3.0, 1.0 / 3.0]);
        let broken = Tensor::from_slice(&[0.0, f32::NAN], &[2], device).unwrap();
        assert_eq!(sample(&broken, &Strategy::greedy()).unwrap_err().kind(), ErrorKind::NotFinite);
        assert_eq!(sample(&logits, &Strategy::random(-1.0, 0)).unwrap_err().kind(), ErrorKind::Usage);
    }
}

//! Weights whose scales are in a tensor of their own: FP8 and MXFP4 in safetensors, and NVFP4 and FP8 in GGUF.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use surefoot_core::{Format, Result};
use surefoot_files::gguf::Gguf;
use surefoot_files::source::Source;
use surefoot_files::tensor::Extent;
use surefoot_files::{StoredTensor, safetensors, scaled};
use surefoot_models::{Checkpoint, Recipe};

use crate::editable::{GgufFile, Tensor};
use crate::export::exported;
use crate::fixture::{Fixture, assert_refused};
use crate::formats::{FILES, formats_of, random_blocks};
use crate::logits::{Model, assert_within};

pub const FP8: Fixture = Fixture("../format_fixtures/fp8");
/// It has 128 rows and 256 columns, and 4 × 2 scales.
const DOWN: &str = "model.layers.0.mlp.down_proj.weight";
const DOWN_SCALES: &str = "model.layers.0.mlp.down_proj.weight_scale_inv";

/// The type, the shape and the bytes of each tensor of a safetensors file.
#[derive(Clone)]
struct Tensors(BTreeMap<String, (String, Vec<usize>, Vec<u8>)>);

impl Tensors {
    fn parse(file: &[u8]) -> Self {
        let (len, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let header: BTreeMap<String, Value> = serde_json::from_slice(header).unwrap();
        let tensors = header.into_iter().filter_map(|(name, entry)| {
            let sizes = |key: &str| serde_json::from_value::<Vec<usize>>(entry[key].clone()).unwrap();
            let dtype = entry["dtype"].as_str()?.to_owned();
            Some((
                name,
                (dtype, sizes("shape"), data[sizes("data_offsets")[0]..sizes("data_offsets")[1]].to_vec()),
            ))
        });
        Self(tensors.collect())
    }

    fn of_fp8() -> Self {
        Self::parse(&FP8.bytes("model.safetensors"))
    }

    fn with(mut self, name: &str, dtype: &str, shape: &[usize], bytes: Vec<u8>) -> Self {
        self.0.insert(name.to_owned(), (dtype.to_owned(), shape.to_vec(), bytes));
        self
    }

    fn with_floats(self, name: &str, shape: &[usize], values: &[f32]) -> Self {
        self.with(name, "F32", shape, Tensor::of(shape, values).bytes)
    }

    fn bytes(&self) -> Vec<u8> {
        let (mut header, mut data) = (json!({}), vec![]);
        for (name, (dtype, shape, bytes)) in &self.0 {
            let offsets = [data.len(), data.len() + bytes.len()];
            header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": offsets});
            data.extend(bytes);
        }
        let header = header.to_string().into_bytes();
        [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()
    }

    fn open(&self) -> Result<Checkpoint> {
        Checkpoint::from_bytes(&FP8.bytes("config.json"), self.bytes())
    }

    fn joined(&self, name: &str) -> StoredTensor {
        let source = Source::from_bytes("edited", self.bytes()).unwrap();
        find(safetensors::parse(&source, Extent::Whole).unwrap(), name)
    }
}

fn find(tensors: Vec<StoredTensor>, name: &str) -> StoredTensor {
    scaled::join(tensors).into_iter().find(|tensor| tensor.name() == name).unwrap()
}

#[test]
fn an_fp8_checkpoint_runs_as_it_is() {
    let checkpoint = FP8.safetensors();
    let model = Model::of(&checkpoint);
    assert_eq!(checkpoint.warnings(), []);
    assert_eq!(formats_of(&model), [Format::F32, Format::BF16, Format::FP8].into());
    model.assert_gives_everywhere("fp8", &FP8.expected("logits"));
}

#[test]
fn an_fp8_checkpoint_is_quantized_and_exported_by_its_values() {
    let (checkpoint, expected) = (FP8.safetensors(), FP8.expected("logits"));
    Model::quantized(&checkpoint, Some(Recipe::F32)).assert_gives("--quant f32", &expected);
    let rounded = Model::quantized(&checkpoint, Some(Recipe::Q8_0));
    assert_eq!(formats_of(&rounded), [Format::F32, Format::Q8_0].into());
    assert_within("--quant q8_0", &expected, &rounded.reference(), 0.01);
    Model::of(&exported(&experts_only()).open().unwrap())
        .assert_gives("exported", &Model::of(&experts_only()).reference());
}

/// The fixture's layer of experts as a model, since GGUF cannot hold this family's dense layers.
fn experts_only() -> Checkpoint {
    let mut config = FP8.json("config");
    (config["num_hidden_layers"], config["mlp_only_layers"]) = (1.into(), json!([]));
    let kept = Tensors::of_fp8().0.into_iter().filter(|(name, _)| !name.contains("layers.0."));
    let tensors =
        Tensors(kept.map(|(name, tensor)| (name.replace("layers.1.", "layers.0."), tensor)).collect());
    Checkpoint::from_bytes(config.to_string().as_bytes(), tensors.bytes()).unwrap()
}

#[test]
fn fp8_experts_may_be_stacked_and_merged_and_have_scales_for_their_inputs() {
    let (mut tensors, experts) = (Tensors::of_fp8(), "model.layers.1.mlp.experts");
    for (stack, parts) in [("gate_up_proj", &["gate_proj", "up_proj"][..]), ("down_proj", &["down_proj"])] {
        for end in ["", "_scale_inv"] {
            let names = (0..3)
                .flat_map(|it| parts.iter().map(move |part| format!("{experts}.{it}.{part}.weight{end}")));
            let pieces = Vec::from_iter(names.map(|name| tensors.0.remove(&name).unwrap()));
            let ((dtype, sides, _), bytes) =
                (&pieces[0], pieces.iter().flat_map(|it| it.2.clone()).collect());
            let shape = [3, parts.len() * sides[0], sides[1]];
            tensors = tensors.with(&format!("{experts}.{stack}{end}"), dtype, &shape, bytes);
        }
        tensors = tensors.with_floats(&format!("{experts}.{stack}_activation_scale"), &[3], &[7.0; 3]);
    }
    let tensors = tensors.with_floats(&DOWN.replace("weight", "activation_scale"), &[], &[7.0]);
    let checkpoint = tensors.open().unwrap();
    assert_eq!(checkpoint.warnings(), []);
    assert_eq!(Model::of(&checkpoint).reference(), Model::of(&FP8.safetensors()).reference());
}

#[test]
fn fp8_scales_may_cover_any_block_and_have_any_type() {
    // The byte 0x38 is 1.
    let ones =
        |rows: usize| Tensors(BTreeMap::new()).with("w", "F8_E4M3", &[rows, 256], vec![0x38; rows * 256]);
    let bf16 = [2.0f32, 3.0].map(|scale| ((scale.to_bits() >> 16) as u16).to_le_bytes()).concat();
    for (tensors, by_half_row) in [
        (ones(2).with_floats("w_scale_inv", &[], &[5.0]), &[5.0; 4][..]),
        (ones(2).with("w_scale_inv", "BF16", &[2, 1], bf16), &[2.0, 2.0, 3.0, 3.0]),
        (ones(2).with("w_scale_inv", "U8", &[1, 2], vec![126, 129]), &[0.5, 4.0, 0.5, 4.0]),
        (ones(1).with("w_scale_inv", "F8_E8M0", &[1, 2], vec![127, 128]), &[1.0, 2.0]),
        // The last block has fewer rows.
        (ones(3).with_floats("w_scale_inv", &[2, 2], &[1.0, 2.0, 3.0, 4.0]), &[1.0, 2.0, 1.0, 2.0, 3.0, 4.0]),
    ] {
        let expected = Vec::from_iter(by_half_row.iter().flat_map(|&scale| [scale; 128]));
        assert_eq!(tensors.joined("w").values().unwrap(), expected);
    }
}

#[test]
fn fp8_that_does_not_fit_or_is_damaged_is_refused_by_name() {
    let mut unscaled = Tensors::of_fp8();
    unscaled.0.remove(DOWN_SCALES);
    assert_refused(unscaled.open(), &[DOWN, "F8_E4M3 with no scales"]);
    for shape in [&[4, 4][..], &[3, 2], &[0, 2], &[8], &[2, 4, 2]] {
        let scales = vec![1.0; shape.iter().product()];
        assert_refused(
            Tensors::of_fp8().with_floats(DOWN_SCALES, shape, &scales).open(),
            &[DOWN, &format!("{shape:?}")],
        );
    }
    assert_refused(Tensors::of_fp8().with(DOWN_SCALES, "I32", &[4, 2], vec![1; 32]).open(), &[DOWN, "I32"]);
    for dtype in ["F8_E5M2", "I8"] {
        assert_refused(
            Tensors::of_fp8().with(DOWN, dtype, &[128, 256], vec![1; 128 * 256]).open(),
            &[DOWN, dtype],
        );
    }
    assert_refused(
        Tensors::of_fp8().with_floats(DOWN, &[128, 256], &[1.0; 128 * 256]).open(),
        &[DOWN, "with scales"],
    );

    let mut damaged = Tensors::of_fp8();
    damaged.0.get_mut(DOWN).unwrap().2[777] = 0xff;
    assert_refused(damaged.joined(DOWN).values(), &[DOWN, "NaN"]);
    let infinite = Tensors::of_fp8().with_floats(DOWN_SCALES, &[], &[f32::INFINITY]);
    assert_refused(infinite.joined(DOWN).values(), &[DOWN_SCALES, "inf"]);

    for (key, value) in
        [("weight_block_size", json!([1, 32])), ("fmt", json!("e5m2")), ("expert_dtype", json!("fp4"))]
    {
        let mut config = FP8.json("config");
        config["quantization_config"][key] = value;
        assert_refused(FP8.with_config(&config), &[key]);
    }
}

#[test]
fn packed_experts_have_the_values_that_transformers_gives() {
    let tensors = Tensors::parse(&FILES.bytes("packed.safetensors"));
    let (joined, expected) = (tensors.joined("proj"), tensors.joined("values").values().unwrap());
    assert_eq!((joined.format(), joined.shape()), (Ok(Format::MXFP4), &[2, 5, 96][..]));
    assert_eq!(joined.values().unwrap(), expected);

    let (mut row, mut values) = ([0; 3 * 17], [0.0; 96]);
    joined.read(7 * row.len() as u64, &mut row).unwrap();
    Format::MXFP4.decode(&row, &mut values).unwrap();
    assert_eq!(values, expected[7 * 96..][..96]);
    assert_refused(
        tensors.with("proj_scales", "U8", &[2, 15], vec![1; 30]).joined("proj").format(),
        &["proj", "[2, 15]"],
    );
}

/// The unpacked form is the one that is held to transformers in `families`.
#[test]
fn gpt_oss_is_the_same_with_packed_experts() {
    let (fixture, mut seed) = (Fixture("gpt_oss"), 1_u32);
    let mut random = |len: usize| {
        Vec::from_iter((0..len).map(|_| {
            seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (seed >> 24) as u8
        }))
    };
    let mut packed = Tensors::parse(&fixture.bytes("model.safetensors"));
    let mut unpacked = packed.clone();
    for (layer, (stack, rows)) in
        [0, 1].into_iter().flat_map(|it| [(it, ("gate_up", 64)), (it, ("down", 32))])
    {
        let (name, bias) = (format!("model.layers.{layer}.mlp.experts.{stack}_proj"), random(5 * rows));
        let (scales, bias) = (
            Vec::from_iter(random(5 * rows).iter().map(|it| 122 + it % 3)),
            Vec::from_iter(bias.iter().map(|&it| f32::from(it) / 256.0 - 0.5)),
        );
        packed.0.remove(&name);
        packed = packed
            .with(&format!("{name}_blocks"), "U8", &[5, rows, 1, 16], random(5 * rows * 16))
            .with(&format!("{name}_scales"), "U8", &[5, rows, 1], scales)
            .with_floats(&format!("{name}_bias"), &[5, rows], &bias);
        let values = packed.joined(&name).values().unwrap();
        let at = |at: usize| values[at / (32 * rows) * 32 * rows + at % rows * 32 + at / rows % 32];
        unpacked = unpacked
            .with_floats(&name, &[5, 32, rows], &Vec::from_iter((0..values.len()).map(at)))
            .with_floats(&format!("{name}_bias"), &[5, rows], &bias);
    }
    let mut config = fixture.json("config");
    config["intermediate_size"] = 32.into();
    let unpacked = Checkpoint::from_bytes(config.to_string().as_bytes(), unpacked.bytes()).unwrap();
    config["quantization_config"] = json!({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]});
    let packed = Checkpoint::from_bytes(config.to_string().as_bytes(), packed.bytes()).unwrap();
    let (model, expected) = (Model::of(&packed), Model::of(&unpacked).reference());
    assert_eq!((packed.warnings(), formats_of(&model).last()), (&[][..], Some(&Format::MXFP4)));
    model.assert_gives_everywhere("packed gpt-oss", &expected);
    Model::of(&exported(&packed).open().unwrap()).assert_gives("exported", &expected);
}

#[test]
fn fp8_in_gguf_has_the_values_that_gguf_gives() {
    let tensors = Gguf::open(&FILES.folder().join("decoded.gguf")).unwrap().tensors;
    let [joined, expected] = ["weight", "values"].map(|end| find(tensors.clone(), &format!("f8_e4m3.{end}")));
    assert_eq!(joined.values().unwrap(), expected.values().unwrap());
}

/// The model of experts with its layer's matrices in NVFP4 and a scale for each; and the same in F32.
pub fn with_scaled_nvfp4() -> [GgufFile; 2] {
    let (mut stored, mut exact) = (exported(&experts_only()), exported(&experts_only()));
    let is_matrix =
        |name: &str, it: &Tensor| it.shape.len() > 1 && name.starts_with("blk") && !name.contains("inp");
    let blocks = random_blocks(Format::NVFP4);
    for (number, (name, tensor)) in
        exact.tensors.iter_mut().filter(|(name, it)| is_matrix(name, it)).enumerate()
    {
        let (shape, matrices) =
            (tensor.shape.clone(), if tensor.shape.len() == 3 { tensor.shape[0] } else { 1 });
        let (dealt, scales) = (blocks.dealt(&shape, number), &[0.7, 2.3, 1.1, 0.4][number % 2..][..matrices]);
        let values = dealt.values();
        let each = values.chunks(values.len() / matrices).zip(scales);
        *tensor = Tensor::of(
            &shape,
            &Vec::from_iter(each.flat_map(|(it, scale)| it.iter().map(move |it| it * scale))),
        );
        stored =
            stored.add(name, dealt).add(&name.replace("weight", "scale"), Tensor::of(&[matrices], scales));
        stored =
            stored.add(&name.replace("weight", "input_scale"), Tensor::of(&[matrices], &vec![9.0; matrices]));
    }
    [stored, exact]
}

#[test]
fn the_scales_of_nvfp4_matrices_and_experts_are_applied_or_refused() {
    let [stored, exact] = with_scaled_nvfp4();
    let model = Model::of(&stored.open().unwrap());
    assert_eq!(formats_of(&model), [Format::F32, Format::NVFP4_SCALED].into());
    model.assert_gives_everywhere("scaled nvfp4", &Model::of(&exact.open().unwrap()).reference());

    let too_few = stored.add("blk.0.ffn_up_exps.scale", Tensor::of(&[2], &[1.0; 2]));
    assert_refused(too_few.open(), &["blk.0.ffn_up_exps.weight", "[2]"]);
    assert_refused(exact.add("blk.0.attn_q.scale", Tensor::of(&[1], &[2.0])).open(), &["blk.0.attn_q.scale"]);
}

//! Model files taken apart, so that a test can change one thing and put them together again.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, json};
use surefoot_core::{Format, Result};
use surefoot_files::gguf::{Gguf, Metadata, Scalar, Value};
use surefoot_models::Checkpoint;

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub shape: Vec<usize>,
    /// GGML's number for its format.
    pub code: u32,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn of(shape: &[usize], values: &[f32]) -> Self {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        Self { shape: shape.to_vec(), code: Format::F32.ggml_type(), bytes }
    }

    pub fn values(&self) -> Vec<f32> {
        let format = Format::ALL.into_iter().find(|&format| format.ggml_type() == self.code).unwrap();
        let mut values = vec![0.0; self.shape.iter().product()];
        format.decode(&self.bytes, &mut values).unwrap();
        values
    }
}

/// A GGUF file.
#[derive(Clone, Debug, Default)]
pub struct GgufFile {
    pub keys: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, Tensor>,
}

impl GgufFile {
    /// No tensors yet.
    pub fn with_keys(metadata: &Metadata) -> Self {
        let keys = metadata.iter().filter(|(key, _)| !key.starts_with("split."));
        Self { keys: keys.map(|(key, value)| (key.to_owned(), value.clone())).collect(), ..Self::default() }
    }

    /// A file, or all the parts of one, merged.
    pub fn read(path: &Path) -> Self {
        let file = Gguf::open(path).unwrap();
        let mut copy = Self::with_keys(&file.metadata);
        for tensor in &file.tensors {
            let mut bytes = vec![0; tensor.bytes() as usize];
            tensor.read(0, &mut bytes).unwrap();
            let (shape, code) = (tensor.shape().to_vec(), tensor.format().unwrap().ggml_type());
            copy.tensors.insert(tensor.name().to_owned(), Tensor { shape, code, bytes });
        }
        copy
    }

    pub fn set(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.keys.insert(key.to_owned(), value.into());
        self
    }

    pub fn add(mut self, name: &str, tensor: Tensor) -> Self {
        self.tensors.insert(name.to_owned(), tensor);
        self
    }

    /// With the tensors whose names have `part` in them multiplied by `factor`.
    pub fn scaled(mut self, part: &str, factor: f32) -> Self {
        for (_, tensor) in self.tensors.iter_mut().filter(|(name, _)| name.contains(part)) {
            let values: Vec<_> = tensor.values().iter().map(|value| value * factor).collect();
            *tensor = Tensor::of(&tensor.shape, &values);
        }
        self
    }

    /// With the tensors that newer converters merge as older ones wrote them.
    pub fn parted(mut self) -> Self {
        for (name, merged) in self.tensors.clone() {
            let Some((layer, part)) = name.trim_end_matches(".weight").rsplit_once('.') else { continue };
            let side = merged.shape.len().saturating_sub(2);
            let (parts, first) = match part {
                "attn_qkv_gate" => {
                    (["attn_qkv", "attn_gate"], self.tensors[&format!("{layer}.ssm_conv1d.weight")].shape[0])
                }
                "ssm_beta_alpha" => (["ssm_beta", "ssm_alpha"], merged.shape[side] / 2),
                "hc_attn_down_inject" => {
                    (["hc_attn_down", "hc_attn_inject"], self.tensors["output_hc_down.weight"].shape[0])
                }
                "hc_ffn_down_inject" => {
                    (["hc_ffn_down", "hc_ffn_inject"], self.tensors["output_hc_down.weight"].shape[0])
                }
                "ffn_gate_up_exps" => (["ffn_gate_exps", "ffn_up_exps"], merged.shape[side] / 2),
                _ => continue,
            };
            let height = merged.shape[side];
            let row = merged.bytes.len() / merged.shape[..=side].iter().product::<usize>();
            for (part, rows) in parts.into_iter().zip([0..first, first..height]) {
                let mut own = merged.clone();
                own.shape[side] = rows.len();
                let matrices = merged.bytes.chunks(height * row);
                own.bytes = matrices.flat_map(|it| &it[rows.start * row..rows.end * row]).copied().collect();
                self.tensors.insert(format!("{layer}.{part}.weight"), own);
            }
            self.tensors.remove(&name);
        }
        self
    }

    /// As llama.cpp's converter writes it with `--fuse-qkv`.
    pub fn with_fused_qkv(mut self) -> Self {
        for query in self.tensors.clone().keys().filter(|tensor| tensor.contains(".attn_q.")) {
            let [mut fused, key, value] = ["attn_q", "attn_k", "attn_v"]
                .map(|part| self.tensors.remove(&query.replace("attn_q", part)).unwrap());
            fused.shape[0] += key.shape[0] + value.shape[0];
            fused.bytes.extend([key.bytes, value.bytes].concat());
            self = self.add(&query.replace("attn_q", "attn_qkv"), fused);
        }
        self
    }

    /// Without that key or tensor.
    pub fn without(mut self, name: &str) -> Self {
        assert!(self.keys.remove(name).is_some() || self.tensors.remove(name).is_some(), "no {name}");
        self
    }

    pub fn bytes(&self) -> Vec<u8> {
        let alignment = self.keys.get("general.alignment").map_or(32, |value| value.bytes()[0].max(1).into());
        let (mut file, mut data) = (start(self.tensors.len() as u64, self.keys.len() as u64), vec![]);
        for (key, value) in &self.keys {
            key.as_str().encode(&mut file);
            (value.kind() as u32).encode(&mut file);
            file.extend(value.bytes());
        }
        for (name, tensor) in &self.tensors {
            name.as_str().encode(&mut file);
            (tensor.shape.len() as u32).encode(&mut file);
            tensor.shape.iter().rev().for_each(|&side| (side as u64).encode(&mut file));
            tensor.code.encode(&mut file);
            data.resize(data.len().next_multiple_of(alignment), 0);
            (data.len() as u64).encode(&mut file);
            data.extend(&tensor.bytes);
        }
        file.resize(file.len().next_multiple_of(alignment), 0);
        [file, data].concat()
    }

    pub fn open(&self) -> Result<Checkpoint> {
        Checkpoint::from_gguf(Gguf::from_bytes("edited.gguf", self.bytes())?)
    }
}

/// The start of a GGUF file that claims these counts.
pub fn start(tensors: u64, keys: u64) -> Vec<u8> {
    [b"GGUF\x03\0\0\0", &tensors.to_le_bytes(), &keys.to_le_bytes()].map(|bytes| *bytes).concat()
}

/// A safetensors file. New entries may point at bytes that others already use.
pub struct SafetensorsFile {
    pub header: Map<String, serde_json::Value>,
    data: Vec<u8>,
}

impl SafetensorsFile {
    pub fn parse(file: &[u8]) -> Self {
        let (len, rest) = file.split_first_chunk().unwrap();
        let (header, data) = rest.split_at(u64::from_le_bytes(*len) as usize);
        let mut header: Map<_, _> = serde_json::from_slice(header).unwrap();
        header.remove("__metadata__");
        Self { header, data: data.to_vec() }
    }

    pub fn copy(mut self, from: &str, to: &str) -> Self {
        self.header.insert(to.to_owned(), self.header[from].clone());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.header.remove(name).unwrap();
        self
    }

    pub fn renamed(mut self, rename: impl Fn(&str) -> String) -> Self {
        self.header = self.header.into_iter().map(|(name, entry)| (rename(&name), entry)).collect();
        self
    }

    /// The file, with its data at an odd offset.
    pub fn bytes(&self) -> Vec<u8> {
        let (mut header, mut data) = (self.header.clone(), vec![]);
        for entry in header.values_mut() {
            let [start, end] = [0, 1].map(|i| entry["data_offsets"][i].as_u64().unwrap() as usize);
            entry["data_offsets"] = json!([data.len(), data.len() + end - start]);
            data.extend(&self.data[start..end]);
        }
        let mut header = serde_json::to_vec(&header).unwrap();
        header.resize(header.len() | 1, b' ');
        [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()
    }
}

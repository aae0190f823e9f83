//! The tensors of a model's modules, by name.

use std::collections::BTreeMap;

use surefoot_core::{Problem, Result};
use surefoot_files::StoredTensor;
use surefoot_files::message::unsupported;

use super::spec::NATIVE;
use crate::adapter::{Saved, Whole};
use crate::families::{ENCODERS, EncoderFamily};
use crate::view::{Edit, Factors, MISMATCH, View};

/// The tensors of a model or of one of its modules that have not been taken yet.
pub(super) struct Tensors {
    file: String,
    pub by_name: BTreeMap<String, StoredTensor>,
    /// Whose names they have. Without a family, a module's own name is theirs, as in GGUF.
    family: Option<&'static EncoderFamily>,
    adapter: Option<Saved>,
}

/// The weight and the bias of a projection or a norm.
#[derive(Clone, Debug)]
pub(super) struct Affine {
    /// GGUF's name for it.
    pub name: String,
    pub weight: View,
    pub bias: Option<View>,
}

impl Affine {
    /// Its name without its layer.
    pub fn part(&self) -> &str {
        self.name.rsplit('.').next().unwrap_or_default()
    }
}

/// Whether a model has a module, and then its name, its weight's shape, and whether it has a bias.
pub(super) type Wanted<'a> = (bool, &'a str, &'a [usize], bool);

fn gguf_name(layer: Option<usize>, part: &str) -> String {
    layer.map_or_else(|| part.to_owned(), |layer| format!("blk.{layer}.{part}"))
}

impl Tensors {
    /// Drops the name of the base model from each name, and renames TensorFlow's norm parameters.
    pub fn new(file: &str, tensors: Vec<StoredTensor>, family: Option<&'static EncoderFamily>) -> Self {
        let plain = |name: &str| {
            let name = ENCODERS.iter().find_map(|family| name.strip_prefix(family.prefix)).unwrap_or(name);
            name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        };
        let by_name = tensors.into_iter().map(|tensor| (plain(tensor.name()), tensor)).collect();
        Self { file: file.to_owned(), by_name, family, adapter: None }
    }

    /// What the files call a module, less `.weight`.
    pub fn stem(&self, layer: Option<usize>, part: &str) -> String {
        let (mut first, number) = (None, layer.unwrap_or(0).to_string());
        for &(name, stem) in self.family.map_or(&[][..], |family| family.modules).iter().copied().flatten() {
            if name == part {
                let stem = stem.replace('#', &number);
                if self.by_name.contains_key(&format!("{stem}.weight")) {
                    return stem;
                }
                first.get_or_insert(stem);
            }
        }
        first.unwrap_or_else(|| gguf_name(layer, part))
    }

    /// With an adapter, which is merged into each tensor that is taken.
    pub fn with_adapter(self, adapter: Option<Saved>) -> Self {
        Self { adapter, ..self }
    }

    /// Refuses an adapter that has more than was taken.
    pub fn finish_adapter(&self) -> Result<Option<Problem>> {
        self.adapter.as_ref().map_or(Ok(None), Saved::finish)
    }

    /// The sides of what the adapter has in place of `stem.weight`.
    pub fn replaced_shape(&self, stem: &str) -> Option<&[usize]> {
        self.adapter.as_ref().and_then(|adapter| adapter.shape(&module(adapter, stem)))
    }

    /// The sides of a module's weight, if it is there.
    pub fn shape(&self, layer: Option<usize>, part: &str) -> Option<&[usize]> {
        let stem = self.stem(layer, part);
        self.replaced_shape(&stem)
            .or_else(|| self.by_name.get(&format!("{stem}.weight")).map(StoredTensor::shape))
    }

    pub fn has(&self, layer: Option<usize>, part: &str) -> bool {
        self.shape(layer, part).is_some()
    }

    /// The names of those that are left.
    pub fn left(&self) -> impl Iterator<Item = &str> {
        self.by_name.keys().map(String::as_str)
    }

    /// A matrix, for a shape of two sides, or a vector.
    fn take(&mut self, name: &str, shape: &[usize]) -> Result<View> {
        let missing = || unsupported(&self.file, format!("it has no tensor {name}"), MISMATCH);
        let stored = self.by_name.remove(name);
        let Some((adapter, (stem, kind))) = self.adapter.as_mut().zip(name.rsplit_once('.')) else {
            return View::new(&stored.ok_or_else(missing)?, shape);
        };
        let module = module(adapter, stem);
        let Whole { copy, base } = adapter.whole(&module, kind)?;
        let mut view = View::new(&copy.or(base).or(stored).ok_or_else(missing)?, shape)?;
        let &[rows, cols] = shape else { return Ok(view) };
        let updates =
            [adapter.factors(&module, [rows, cols])?, adapter.embedding_factors(&module, [rows, cols])?];
        view = updates.into_iter().flatten().map(Factors::into_edit).fold(view, View::edited);
        match adapter.token_rows(&module, cols)? {
            Some(trained) if trained.keys().any(|&token| token >= rows) => {
                Err(adapter.misfit(format!("it has trained a token for which {module} has no row")))
            }
            trained => Ok(trained.into_iter().map(Edit::Replace).fold(view, View::edited)),
        }
    }

    /// Takes the weight of a module, and its bias if it is `biased`.
    pub fn module(
        &mut self,
        layer: Option<usize>,
        part: &str,
        shape: &[usize],
        biased: bool,
    ) -> Result<Affine> {
        let stem = self.stem(layer, part);
        let mut weight = self.take(&format!("{stem}.weight"), shape)?;
        if NATIVE && shape.len() == 1 && self.family.is_some_and(|family| family.gains_less_one) {
            weight = weight.restored(|gain| gain + 1.0);
        }
        let bias = biased.then(|| self.take(&format!("{stem}.bias"), &shape[..1])).transpose()?;
        Ok(Affine { name: gguf_name(layer, part), weight, bias })
    }

    /// The same for each that the model has.
    pub fn modules(&mut self, layer: Option<usize>, wanted: &[Wanted]) -> Result<Vec<Affine>> {
        let present = wanted.iter().filter(|(is_present, ..)| *is_present);
        present.map(|&(_, part, shape, biased)| self.module(layer, part, shape, biased)).collect()
    }
}

/// What an adapter calls the module `stem`.
fn module(adapter: &Saved, stem: &str) -> String {
    let prefixes = [""].into_iter().chain(ENCODERS.iter().map(|family| family.prefix));
    adapter.module(&Vec::from_iter(prefixes.map(|prefix| format!("{prefix}{stem}"))))
}

//! Models that embed and rank.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use surefoot::{EmbedOptions, TokenCount, given};

use crate::calls::interruptible;
use crate::devices::{Device, Share, shares};

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Keywords {
    prompt_name: Option<String>,
    prompt: Option<String>,
    input_type: Option<String>,
    max_tokens_per_doc: Option<usize>,
    dimensions: Option<usize>,
    truncate: bool,
    normalize: bool,
}

impl Keywords {
    fn options(self) -> (EmbedOptions, Arc<AtomicBool>) {
        let Self { prompt_name, prompt, input_type, max_tokens_per_doc, dimensions, truncate, normalize } =
            self;
        let cancel = Arc::default();
        let options =
            EmbedOptions::new().truncate(truncate).normalize(normalize).cancel_flag(Arc::clone(&cancel));
        let options = given!(options, prompt_name: prompt_name, prompt: prompt, input_type: input_type);
        (given!(options, max_tokens_per_doc: max_tokens_per_doc, dimensions: dimensions), cancel)
    }
}

fn cut(counts: impl Iterator<Item = TokenCount>) -> usize {
    counts.filter(|count| count.dropped() > 0).count()
}

#[pyclass(frozen, module = "surefoot._native")]
pub struct Embedder(pub surefoot::Embedder);

#[pymethods]
impl Embedder {
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    fn placement(&self) -> Vec<Share<'_>> {
        shares(self.0.placement())
    }

    /// The vectors as F32, their length, and how many texts were cut.
    fn embed<'py>(
        &self,
        py: Python<'py>,
        texts: Vec<String>,
        keywords: Keywords,
    ) -> PyResult<(Bound<'py, PyByteArray>, usize, usize)> {
        let (options, cancel) = keywords.options();
        let vectors = interruptible(py, &cancel, || self.0.embed(&texts, &options))?;
        let bytes = PyByteArray::new_with(py, 4 * vectors.as_flat().len(), |bytes| {
            for (to, value) in bytes.as_chunks_mut().0.iter_mut().zip(vectors.as_flat()) {
                *to = value.to_ne_bytes();
            }
            Ok(())
        })?;
        Ok((bytes, vectors.dimensions(), cut(vectors.token_counts())))
    }
}

#[pyclass(frozen, module = "surefoot._native")]
pub struct Reranker(pub surefoot::Reranker);

/// A text's index, its score and its logit.
type Ranked = (usize, f32, f32);

#[pymethods]
impl Reranker {
    fn device(&self) -> Device {
        Device(self.0.device().clone())
    }

    fn placement(&self) -> Vec<Share<'_>> {
        shares(self.0.placement())
    }

    /// The best first, and how many texts were cut.
    fn rerank(
        &self,
        py: Python<'_>,
        query: &str,
        texts: Vec<String>,
        keywords: Keywords,
    ) -> PyResult<(Vec<Ranked>, usize)> {
        let (options, cancel) = keywords.options();
        let ranked = interruptible(py, &cancel, || self.0.rerank(query, &texts, &options))?;
        let results = ranked.iter().map(|it| (it.index(), it.score(), it.logit())).collect();
        Ok((results, cut(ranked.iter().map(surefoot::Ranked::token_count))))
    }
}

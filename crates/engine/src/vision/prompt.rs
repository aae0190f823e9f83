//! From a prompt's images to what the scheduler needs of them, and from one of their steps to its rows.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use sha2::{Digest, Sha256};
use surefoot_core::{Error, ErrorKind, Result, Step};
use surefoot_images::Image;
use surefoot_models::Tiling;

use super::Vision;
use crate::model::Model;
use crate::scheduler::{ImageProgram, Images, PromptImage, Request, image_key};

/// Up to so much of the text before an image joins its steps, which often saves one of its own.
const LEADING_ROWS: usize = 256;

/// One image in one prompt.
struct Seen {
    vision: Arc<Vision>,
    image: Image,
    tiling: Tiling,
    /// The pixels of each tile. An image that the cache has is not decoded.
    tiles: OnceLock<Result<Vec<Vec<u8>>>>,
    /// Where each tile's rows start in the prompt.
    starts: Vec<usize>,
    /// What its tiles are remembered by.
    name: [u8; 32],
    /// That of the text before it.
    rope_offset: usize,
    context: usize,
}

impl Seen {
    fn tiles(&self) -> Result<&Vec<Vec<u8>>> {
        self.tiles
            .get_or_init(|| self.vision.tower.tiles(&self.image, &self.tiling))
            .as_ref()
            .map_err(Clone::clone)
    }

    fn rows(&self) -> Range<usize> {
        self.starts[0]..self.starts[self.starts.len() - 1] + self.tiling.tile_tokens()
    }
}

impl ImageProgram for Seen {
    fn run(&self, step: &Step) -> Result<()> {
        let (tower, programs) = (&self.vision.tower, &mut *self.vision.programs());
        let (first, len, width) = (step.sequences()[0].start, step.tokens().len(), tower.width());
        let given = programs.given.clone();
        let (mut is_text, mut embeddings) = (given.is_text.rows(), given.embeddings.rows());
        *is_text = vec![1.0; len];
        embeddings.clear();
        for (tile, &start) in self.starts.iter().enumerate() {
            let (from, to) = (start.max(first), (start + self.tiling.tile_tokens()).min(first + len));
            if from < to {
                if !programs.recent.find((self.name, tile)) {
                    programs.encode(tower, (&self.tiles()?[tile], &self.tiling), (self.name, tile))?;
                }
                embeddings.resize((from - first) * width, 0.0);
                embeddings.extend_from_slice(
                    &programs.recent.newest()[(from - start) * width..(to - start) * width],
                );
                is_text[from - first..to - first].fill(0.0);
            }
        }
        embeddings.resize(len * width, 0.0);
        drop((is_text, embeddings));
        if let Some(angles) = &given.angles {
            let (rows, start) =
                (first - self.rope_offset..first + len - self.rope_offset, self.starts[0] - self.rope_offset);
            *angles.rows() = tower.angles(&self.tiling, rows, [start, self.context])?;
        }
        programs.run(step)
    }
}

impl Model {
    /// `request` with keys for the tokens that stand for `images`. Those that the cache lacks are decoded now, so that a
    /// damaged file is this request's error.
    pub(crate) fn see(&self, images: &[Image], mut request: Request) -> Result<Request> {
        // The scheduler refuses one that is too long.
        if images.is_empty() || request.tokens.len() > self.context() {
            return Ok(request);
        }
        let (scope, tokens) = (request.scope().unwrap_or_default(), &mut request.tokens);
        let (vision, token) = self.vision()?;
        let (tower, mut programs) = (&vision.tower, vision.programs());
        let places = Vec::from_iter((0..tokens.len()).filter(|&at| tokens[at] == token));
        let (mut places, mut seen, mut rope_offset) = (&places[..], vec![], 0);
        for image in images {
            let tiling = vision.tiling(image)?;
            let own = places.split_off(..tiling.tiles() * tiling.tile_tokens()).ok_or_else(misplaced)?;
            let tiles = own.chunks(tiling.tile_tokens());
            if tiles.clone().any(|tile| tile[tile.len() - 1] - tile[0] >= tile.len()) {
                return Err(misplaced());
            }
            let weights = programs.prepare(tower, tiling.tile_tokens())?;
            let all = format!("{weights} {} {tiling:?}", tower.description());
            let hash = Sha256::new_with_prefix(image.digest()).chain_update(all).finalize();
            let words = hash.as_chunks().0.iter().cycle().copied().map(u32::from_le_bytes);
            for (row, (&at, bits)) in own.iter().zip(words).enumerate() {
                tokens[at] = image_key(bits, row);
            }
            let (name, saved) = (
                Sha256::new_with_prefix(hash).chain_update(scope.salt).finalize().into(),
                tower.saved_positions(&tiling),
            );
            let (vision, image, starts) =
                (Arc::clone(vision), image.clone(), tiles.map(|tile| tile[0]).collect());
            let (tiles, context) = (OnceLock::new(), self.context());
            seen.push(Arc::new(Seen { vision, image, tiling, tiles, starts, name, rope_offset, context }));
            rope_offset += saved;
        }
        if !places.is_empty() || seen.iter().any(|it| it.rows().end == tokens.len()) {
            return Err(misplaced());
        }
        let step_rows = programs.step_rows();
        drop(programs);
        let known = self.engine.lock().work.known(tokens, scope);
        let mut text_start = 0;
        let prompt_image = |seen: Arc<Seen>| {
            let (mut rows, stand_in) = (seen.rows(), tower.stand_in());
            (rows.start >= known).then(|| seen.tiles()).transpose()?;
            let text = std::mem::replace(&mut text_start, rows.end);
            if !tower.is_whole() {
                rows.start = text.max(rows.start.saturating_sub(LEADING_ROWS));
            }
            let rope_offset = seen.rope_offset + tower.saved_positions(&seen.tiling);
            Ok(PromptImage {
                rows,
                rope_offset,
                stand_in,
                step_rows,
                is_whole: tower.is_whole(),
                program: seen,
            })
        };
        Ok(Request { images: Images(seen.into_iter().map(prompt_image).collect::<Result<_>>()?), ..request })
    }
}

fn misplaced() -> Error {
    let why = "the prompt does not have the tokens of its images, with some text after the last";
    Error::new(
        ErrorKind::Input,
        "cannot use an image",
        why,
        "Use the model's own chat template and tokenizer.",
    )
}

//! The rows of the tiles that were encoded last.
//!
//! A tile may span several steps. And a recurrent model's next turn goes on from a checkpoint that often lies within the image.

use std::collections::VecDeque;
use std::sync::Arc;

/// The newest tile is kept whatever its size.
const MOST_BYTES: usize = 64 << 20;

/// The hash of an image and of its request's cache salt, and the number of a tile.
pub type TileName = ([u8; 32], usize);

/// The least recently used comes first.
#[derive(Default)]
pub struct Recent(VecDeque<(TileName, Arc<Vec<f32>>)>);

impl Recent {
    pub fn get(&mut self, name: TileName) -> Option<Arc<Vec<f32>>> {
        let found = self.0.remove(self.0.iter().position(|(known, _)| *known == name)?)?;
        Some(self.keep(name, found.1))
    }

    pub fn keep(&mut self, name: TileName, rows: Arc<Vec<f32>>) -> Arc<Vec<f32>> {
        let mut bytes = 4 * self.0.iter().fold(rows.len(), |sum, (_, kept)| sum + kept.len());
        while let Some((_, oldest)) = self.0.pop_front_if(|_| bytes > MOST_BYTES) {
            bytes -= 4 * oldest.len();
        }
        self.0.push_back((name, Arc::clone(&rows)));
        rows
    }
}

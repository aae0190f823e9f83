//! The rows of the tiles that were encoded last.
//!
//! A tile may span several steps. And a recurrent model's next turn goes on from a checkpoint that often lies within the image.

use std::collections::VecDeque;

/// The newest tile is kept whatever its size.
const MOST_BYTES: usize = 64 << 20;

/// The hash of an image and of its request's cache salt, and the number of a tile.
pub type TileName = ([u8; 32], usize);

/// The least recently used comes first.
#[derive(Default)]
pub struct Recent(VecDeque<(TileName, Vec<f32>)>);

impl Recent {
    /// Whether it has that tile, which is then the newest.
    pub fn find(&mut self, name: TileName) -> bool {
        let found = self.0.iter().position(|(known, _)| *known == name).and_then(|at| self.0.remove(at));
        found.map(|found| self.0.push_back(found)).is_some()
    }

    pub fn newest(&self) -> &[f32] {
        self.0.back().map_or(&[], |(_, rows)| rows)
    }

    /// Takes `rows`, and leaves there the memory of any tile that they push out.
    pub fn keep(&mut self, name: TileName, rows: &mut Vec<f32>) {
        let newest = std::mem::take(rows);
        let mut bytes = 4 * self.0.iter().fold(newest.capacity(), |sum, (_, kept)| sum + kept.capacity());
        while let Some((_, oldest)) = self.0.pop_front_if(|_| bytes > MOST_BYTES) {
            (bytes, *rows) = (bytes - 4 * oldest.capacity(), oldest);
        }
        self.0.push_back((name, newest));
    }
}

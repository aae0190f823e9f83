//! The size that an image is given, and the tiles that it is cut into. The arithmetic rounds as transformers' does, since
//! that decides the number of tokens.

use surefoot_core::{Error, ErrorKind, Result};
use surefoot_files::message::damaged;
use surefoot_images::{Filter, Pixels};

use crate::checks::{LONGEST_SIDE, check_size};

/// No image is made longer than this before it is cut into tiles.
const LONGEST_TILED: usize = 4096;

/// Where the size follows the area, an image's longer side is at most so many times its shorter one.
const LONGEST_RATIO: usize = 200;

/// No tower is given more tokens for an image, or more pixels along a tile of a fixed size.
pub const MOST_IMAGE_TOKENS: usize = 1 << 16;
const LONGEST_SQUARE: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Resizing {
    /// A square with this side.
    Square(usize),
    /// The nearest whole tokens, unless that is fewer or more pixels than these.
    Area { least: usize, most: usize },
    /// Its own shape, with as nearly so many tokens as fit.
    Budget(usize),
    /// First to a `longest` side, then up to whole squares. Unless one is enough, the tower sees each and then all of
    /// the image as one more. Without `splits` it sees only that.
    Tiles { side: usize, longest: usize, splits: bool },
}

/// What becomes of one image. Sizes are a width and a height.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// The size that it has on the way, if it is resized twice.
    first: Option<[usize; 2]>,
    /// The size that it has when it is cut.
    whole: [usize; 2],
    /// That of a tile, in pixels.
    tile: [usize; 2],
    token_side: usize,
}

impl Resizing {
    pub fn check(self, file: &str, token_side: usize) -> Result<()> {
        match self {
            Self::Square(side) | Self::Tiles { side, .. } => {
                check_size(file, "the side of an image", side, LONGEST_SQUARE)?;
                if !side.is_multiple_of(token_side) {
                    return Err(damaged(file, format!("{side} pixels are not whole tokens of {token_side}")));
                }
            }
            Self::Area { least, most } => check_size(file, "the least area of an image", least, most)?,
            Self::Budget(_) => (),
        }
        if let Self::Tiles { longest, .. } = self {
            check_size(file, "the longest side of an image", longest, LONGEST_SIDE)?;
        }
        check_size(file, "the number of an image's tokens", self.most_tokens(token_side), MOST_IMAGE_TOKENS)
    }

    /// The tokens of its largest tile.
    pub fn tile_tokens(self, token_side: usize) -> usize {
        match self {
            Self::Square(side) | Self::Tiles { side, .. } => (side / token_side).pow(2),
            Self::Area { most, .. } => most / token_side.pow(2),
            Self::Budget(tokens) => tokens,
        }
    }

    /// Those of its largest image.
    pub fn most_tokens(self, token_side: usize) -> usize {
        let tiles = match self {
            Self::Tiles { side, longest, splits: true } if longest > side => {
                longest.min(LONGEST_TILED).div_ceil(side).pow(2) + 1
            }
            _ => 1,
        };
        tiles * self.tile_tokens(token_side)
    }

    /// The same with at most so many tokens for an image, if it can do with so few.
    pub fn with_most_tokens(self, tokens: usize, token_side: usize) -> Option<Self> {
        let pixels = tokens * token_side.pow(2);
        let fewer = match self {
            Self::Square(_) => self,
            Self::Area { least, .. } => Self::Area { least: least.min(pixels), most: pixels },
            Self::Budget(_) => Self::Budget(tokens),
            Self::Tiles { side, longest, splits } => {
                let across = (tokens / self.tile_tokens(token_side)).saturating_sub(1).isqrt().max(1);
                Self::Tiles { side, longest: longest.min(across * side), splits }
            }
        };
        (1..=tokens).contains(&fewer.most_tokens(token_side)).then_some(fewer)
    }

    pub fn tiling(self, size: [usize; 2], token_side: usize) -> Result<Tiling> {
        let alone = |whole| Tiling { first: None, whole, tile: whole, token_side };
        Ok(match self {
            Self::Square(side) => alone([side; 2]),
            Self::Area { least, most } => alone(by_area(size, [least, most], token_side)?),
            Self::Budget(tokens) => alone(by_budget(size, tokens, token_side)),
            Self::Tiles { side, longest, splits } => {
                let mut first = stretched(size, longest, |shorter| shorter.next_multiple_of(2));
                if longest > LONGEST_TILED {
                    first = stretched(first, LONGEST_TILED, |shorter| shorter);
                }
                let longer = first[0].max(first[1]).next_multiple_of(side);
                let whole = stretched(first, longer, |shorter| shorter.max(1).next_multiple_of(side));
                Tiling {
                    first: Some(first),
                    whole: if splits { whole } else { [side; 2] },
                    ..alone([side; 2])
                }
            }
        })
    }
}

/// `size` with this `longer` side. The other is rounded down, and then goes through `round`.
fn stretched([width, height]: [usize; 2], longer: usize, round: impl Fn(usize) -> usize) -> [usize; 2] {
    let ratio = width as f64 / height as f64;
    let shorter = |exact: f64| round(exact as usize).max(1);
    if width >= height {
        [longer, shorter(longer as f64 / ratio)]
    } else {
        [shorter(longer as f64 * ratio), longer]
    }
}

fn by_area(size @ [width, height]: [usize; 2], [least, most]: [usize; 2], side: usize) -> Result<[usize; 2]> {
    if width.max(height) > LONGEST_RATIO * width.min(height) {
        let why =
            format!("it is {width}×{height}, and this model takes shapes of up to {LONGEST_RATIO} to 1");
        return Err(Error::new(ErrorKind::Input, "cannot use an image", why, "Cut it into several."));
    }
    let whole = |tokens: &dyn Fn(f64) -> f64| size.map(|pixels| tokens(pixels as f64) as usize * side);
    let (area, side) = ((width * height) as f64, side as f64);
    let nearest = whole(&|pixels| (pixels / side).round_ties_even());
    Ok(match nearest[0] * nearest[1] {
        own if own > most => whole(&|pixels| (pixels / (area / most as f64).sqrt() / side).floor().max(1.0)),
        own if own < least => whole(&|pixels| (pixels * (least as f64 / area).sqrt() / side).ceil()),
        _ => nearest,
    })
}

fn by_budget(size @ [width, height]: [usize; 2], tokens: usize, side: usize) -> [usize; 2] {
    let factor = ((tokens * side * side) as f64 / (width * height) as f64).sqrt();
    let along = match size.map(|pixels| (factor * pixels as f64 / side as f64) as usize) {
        [0, _] => [1, (height / width).clamp(1, tokens)],
        [_, 0] => [(width / height).clamp(1, tokens), 1],
        along => along,
    };
    along.map(|tokens| tokens * side)
}

impl Tiling {
    /// The columns and rows of tiles, if there are several. One more then follows them, with all of the image.
    pub(super) fn grid(&self) -> Option<[usize; 2]> {
        (self.whole != self.tile).then(|| [0, 1].map(|axis| self.whole[axis] / self.tile[axis]))
    }

    /// How many tiles the tower sees.
    pub fn tiles(&self) -> usize {
        self.grid().map_or(1, |[columns, rows]| columns * rows + 1)
    }

    /// The columns and rows of a tile's tokens.
    pub fn tile_grid(&self) -> [usize; 2] {
        self.tile.map(|pixels| pixels / self.token_side)
    }

    /// The tokens of each tile.
    pub fn tile_tokens(&self) -> usize {
        self.tile_grid().iter().product()
    }

    /// The red, green and blue of each tile.
    pub(super) fn cut(&self, mut pixels: Pixels, filter: Filter) -> Result<Vec<Vec<u8>>> {
        let resized = |pixels: &Pixels, [width, height]: [usize; 2]| pixels.resized(width, height, filter);
        for size in self.first.into_iter().chain([self.whole]) {
            if size != [pixels.width(), pixels.height()] {
                pixels = resized(&pixels, size)?;
            }
        }
        let Some([columns, _]) = self.grid() else { return Ok(vec![pixels.into_rgb()]) };
        let (line, mut tiles) = (3 * self.tile[0], vec![]);
        for band in pixels.rgb().chunks(columns * line * self.tile[1]) {
            let lines = |column| Vec::from_iter(band.chunks(line).skip(column).step_by(columns));
            tiles.extend((0..columns).map(|column| lines(column).concat()));
        }
        tiles.push(resized(&pixels, self.tile)?.into_rgb());
        Ok(tiles)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// The library's `make_vision_fixtures.py` recorded them.
    #[test]
    fn the_published_settings_give_transformers_numbers_of_tokens() {
        let counts = std::fs::read("../surefoot/tests/library/fixtures/vision/counts.json").unwrap();
        let counts: Vec<Value> = serde_json::from_slice(&counts).unwrap();
        assert!(counts.len() > 10);
        for case in counts {
            let size: [usize; 2] = serde_json::from_value(case["size"].clone()).unwrap();
            let area = Resizing::Area { least: 1 << 16, most: 1 << 24 }.tiling(size, 32).unwrap();
            let budget = Resizing::Budget(280).tiling(size, 48).unwrap();
            let tiles = Resizing::Tiles { side: 512, longest: 2048, splits: true }.tiling(size, 64).unwrap();
            let found = json!({"size": size, "area": area.tile_grid(), "budget": budget.tile_grid(), "tiles": tiles.grid()});
            assert_eq!(found, case);
        }
    }
}

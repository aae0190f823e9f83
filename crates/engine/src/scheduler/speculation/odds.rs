//! How often some kind of draft has been right lately.

/// A first guess counts for so many drafts, and the latest never for less than one in the second number.
const FIRST_WEIGHT: f32 = 3.0;
const MOST_WEIGHT: f32 = 16.0;

#[derive(Clone, Copy, Default)]
pub struct Odds {
    chance: f32,
    weight: f32,
}

impl Odds {
    pub fn new(chance: f32) -> Self {
        Self { chance, weight: FIRST_WEIGHT }
    }

    pub fn chance(self) -> f32 {
        self.chance
    }

    pub fn note(&mut self, is_right: bool) {
        self.weight = (self.weight + 1.0).min(MOST_WEIGHT);
        self.chance += (f32::from(is_right) - self.chance) / self.weight;
    }
}

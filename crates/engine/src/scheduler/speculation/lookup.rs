//! Drafts from a sequence's own text: what followed the last time that it ended as it does now.
//!
//! Each new token shows whether that would have been right, so the odds are known without any draft being tried.

use super::odds::Odds;

/// A match has at least two tokens, and is followed back no further than this.
const LONGEST_MATCH: usize = 32;

/// The earlier places that are compared, of those that end in the same two tokens.
const CANDIDATES: usize = 16;

/// The longest match of each class, and the chance that it goes on, before a reply has shown its own.
const CLASSES: [(usize, f32); 6] =
    [(2, 0.15), (3, 0.3), (5, 0.45), (9, 0.65), (19, 0.85), (usize::MAX, 0.95)];

#[derive(Default)]
pub struct Lookup {
    /// For the hash of two tokens, the position after their latest occurrence; and for each position, that of the one
    /// before. There is none at 0.
    latest: Vec<u32>,
    earlier: Vec<u32>,
    /// So many tokens before `next` are those that the sequence ends in.
    len: usize,
    next: usize,
    odds: [Odds; CLASSES.len()],
}

fn class_of(len: usize) -> usize {
    CLASSES.iter().take_while(|class| class.0 < len).count()
}

impl Lookup {
    /// For a sequence that has these tokens, and is likely to get `to_come` more.
    pub fn new(tokens: &[u32], to_come: usize) -> Self {
        let len = tokens.len() + to_come;
        let mut lookup = Self {
            latest: vec![0; len.next_power_of_two()],
            earlier: Vec::with_capacity(len + 1),
            odds: CLASSES.map(|(_, chance)| Odds::new(chance)),
            ..Self::default()
        };
        (0..=tokens.len()).for_each(|end| lookup.index(&tokens[..end]));
        lookup.search(tokens);
        lookup
    }

    /// Takes in the last of `tokens`, which is new.
    pub fn note(&mut self, tokens: &[u32]) {
        if self.len > 0 {
            let is_right = tokens.last() == Some(&tokens[self.next]);
            self.odds[class_of(self.len)].note(is_right);
            (self.len, self.next) = if is_right { (self.len + 1, self.next + 1) } else { (0, 0) };
        }
        self.index(tokens);
        self.search(tokens);
    }

    fn index(&mut self, tokens: &[u32]) {
        let earlier = tokens.last_chunk().map_or(0, |&[first, second]| {
            let hash = (u64::from(first) << 32 | u64::from(second)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
            let place = hash as usize % self.latest.len();
            std::mem::replace(&mut self.latest[place], tokens.len() as u32)
        });
        self.earlier.push(earlier);
    }

    fn search(&mut self, tokens: &[u32]) {
        let mut end = tokens.len();
        for _ in 0..CANDIDATES {
            end = self.earlier[end] as usize;
            if end == 0 || self.len >= LONGEST_MATCH {
                return;
            }
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            let len = pairs.take_while(|(a, b)| a == b).count();
            if len > self.len.max(1) {
                (self.len, self.next) = (len, end);
            }
        }
    }

    /// The chance that each draft is right, if those before it are. It never ends, unless there is no draft at all.
    pub fn chances(&self) -> impl Iterator<Item = f32> {
        (self.len..).take_while(|_| self.len > 0).map(|len| self.odds[class_of(len)].chance())
    }

    /// The drafts that follow `tokens`. A match that reaches their end repeats itself.
    pub fn drafts<'a>(&self, tokens: &'a [u32]) -> impl Iterator<Item = u32> + use<'a> {
        tokens[if self.len > 0 { self.next } else { tokens.len() }..].iter().copied().cycle()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drafts(prompt: &[u32], reply: &[u32]) -> Vec<u32> {
        let (mut tokens, mut lookup) = (prompt.to_vec(), Lookup::new(prompt, 0));
        for &token in reply {
            tokens.push(token);
            lookup.note(&tokens);
        }
        lookup.drafts(&tokens).take(4).collect()
    }

    #[test]
    fn the_longest_match_goes_before_the_latest() {
        assert_eq!(drafts(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7], &[1, 2, 3]), [4, 5, 9, 2]);
        assert_eq!(drafts(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7], &[8, 2, 3]), [6, 7, 8, 2]);
    }

    #[test]
    fn one_token_is_no_match_and_a_short_period_repeats() {
        assert_eq!(drafts(&[1, 2, 3], &[2]), [0; 0]);
        assert_eq!(drafts(&[7], &[1, 2, 1, 2]), [1, 2, 1, 2]);
    }
}

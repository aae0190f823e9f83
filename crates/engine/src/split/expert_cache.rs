//! Which of a layer's experts a card holds, and which it should hold next. Nothing here touches a device.
//!
//! Each expert has a *heat*: how often it was chosen, where older choices count for less. The hottest expert that is
//! missing replaces the coldest that is held, if it is clearly hotter.

/// After so many tokens, a choice counts half.
const HALF_LIFE: f32 = 48.0;

/// An expert replaces another if its heat is more than this many times the other's, plus [`LEAST_GAIN`] choices.
/// Without a margin, even routing would keep the bus busy for nothing. On Granite MoE's choices for prose and code, no
/// other half-life or margin that was tried gains more than half a point of hits.
const MARGIN: f32 = 1.25;
const LEAST_GAIN: f32 = 3.0;

/// Heats are scaled down before a new choice counts for more than this.
const HOTTEST: f32 = 1e20;

pub struct ExpertCache {
    /// For each expert, the slot that holds all of it.
    slots: Vec<Option<u32>>,
    /// For each slot, its expert, unless one is on its way there.
    held: Vec<Option<u32>>,
    heat: Vec<f32>,
    /// What a choice adds now. It grows, which saves making every heat fall.
    unit: f32,
}

impl ExpertCache {
    /// One that holds the first `cached` of so many `experts`.
    pub fn new(experts: usize, cached: usize) -> Self {
        let slots = (0..experts).map(|expert| (expert < cached).then_some(expert as u32)).collect();
        Self { slots, held: (0..cached as u32).map(Some).collect(), heat: vec![0.0; experts], unit: 1.0 }
    }

    pub fn slot(&self, expert: usize) -> Option<usize> {
        self.slots[expert].map(|slot| slot as usize)
    }

    /// Turns one row of `choices` into `hits` and `misses`, which are as long, and returns the number of hits. `None`
    /// if it names an expert that does not exist.
    ///
    /// A card's kernels take distinct experts, so where a hit is lacking there is another slot with no weight.
    pub fn sort(&mut self, choices: &[f32], hits: &mut [f32], misses: &mut [f32]) -> Option<usize> {
        let (chosen, mut count) = (choices.len() / 2, 0);
        misses.copy_from_slice(choices);
        hits.fill(-1.0);
        for (rank, &number) in choices[..chosen].iter().enumerate() {
            let expert = Some(number as usize).filter(|&it| it < self.heat.len() && it as f32 == number)?;
            self.heat[expert] += self.unit;
            if let Some(slot) = self.slots[expert] {
                (hits[rank], hits[chosen + rank]) = (slot as f32, std::mem::take(&mut misses[chosen + rank]));
                count += 1;
            }
        }
        let mut whole =
            (0..self.held.len()).filter(|&slot| self.held[slot].is_some()).map(|slot| slot as f32);
        for rank in 0..chosen {
            if hits[rank] < 0.0 {
                let spare = whole.find(|slot| !hits[..chosen].contains(slot));
                (hits[rank], hits[chosen + rank]) = (spare.unwrap_or(0.0), 0.0);
            }
        }
        self.unit *= (1.0 / HALF_LIFE).exp2();
        if self.unit > HOTTEST {
            let unit = std::mem::replace(&mut self.unit, 1.0);
            self.heat.iter_mut().for_each(|heat| *heat /= unit);
        }
        Some(count)
    }

    /// Empties a slot for an expert that deserves it, and gives both. The caller copies it, and then calls
    /// [`ExpertCache::admit`] before it calls this again.
    pub fn evict(&mut self) -> Option<(usize, usize)> {
        let by_heat = |&a: &usize, &b: &usize| self.heat[a].total_cmp(&self.heat[b]);
        let slots = &self.slots;
        let among = |is_held: bool| (0..slots.len()).filter(move |&it| slots[it].is_some() == is_held);
        let (hottest, coldest) = (among(false).max_by(by_heat)?, among(true).min_by(by_heat)?);
        if self.heat[hottest] <= MARGIN * self.heat[coldest] + LEAST_GAIN * self.unit {
            return None;
        }
        let slot = self.slots[coldest].take()? as usize;
        self.held[slot] = None;
        Some((hottest, slot))
    }

    pub fn admit(&mut self, expert: usize, slot: usize) {
        (self.slots[expert], self.held[slot]) = (Some(slot as u32), Some(expert as u32));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sort(cache: &mut ExpertCache, choices: [f32; 4]) -> Option<([f32; 4], [f32; 4])> {
        let (mut hits, mut misses) = ([0.0; 4], [0.0; 4]);
        cache.sort(&choices, &mut hits, &mut misses).map(|_| (hits, misses))
    }

    #[test]
    fn an_expert_that_keeps_missing_takes_the_coldest_slot() {
        let (mut cache, choices) = (ExpertCache::new(8, 3), [6.0, 1.0, 0.75, 0.25]);
        assert_eq!(sort(&mut cache, choices), Some(([0.0, 1.0, 0.0, 0.25], [6.0, 1.0, 0.75, 0.0])));
        for _ in 0..3 {
            assert_eq!(cache.evict(), None);
            sort(&mut cache, choices);
        }
        assert_eq!(cache.evict(), Some((6, 0)));
        // While slot 0 is being filled, it neither hits nor stands in for a miss.
        assert_eq!(
            sort(&mut cache, [0.0, 1.0, 0.5, 0.5]),
            Some(([2.0, 1.0, 0.0, 0.5], [0.0, 1.0, 0.5, 0.0]))
        );
        cache.admit(6, 0);
        assert_eq!(sort(&mut cache, choices), Some(([0.0, 1.0, 0.75, 0.25], [6.0, 1.0, 0.0, 0.0])));
    }

    #[test]
    fn old_favourites_give_way_however_long_they_lasted() {
        let mut cache = ExpertCache::new(8, 3);
        for token in 0..20_000 {
            sort(&mut cache, [(token % 3) as f32, ((token + 1) % 3) as f32, 0.5, 0.5]);
        }
        let turns =
            (1..200).find(|_| sort(&mut cache, [7.0, 0.0, 0.5, 0.5]).and_then(|_| cache.evict()).is_some());
        assert!(turns.is_some_and(|turns| turns < 2 * HALF_LIFE as usize), "{turns:?}");
    }

    #[test]
    fn a_number_that_is_no_expert_is_refused() {
        for number in [8.0, -1.0, 0.5, f32::NAN] {
            assert_eq!(sort(&mut ExpertCache::new(8, 3), [number, 1.0, 0.5, 0.5]), None);
        }
    }
}

//! T5's buckets of distances, as MPNet has them.

/// Half of them are for the keys after a query.
pub(crate) const BUCKETS: usize = 32;

/// From this distance on, all are in the last bucket.
pub(crate) const FARTHEST: usize = 91;

/// Below this each distance has a bucket to itself.
const EXACT: usize = BUCKETS / 4;

/// The bucket of each key from [`FARTHEST`] before a query to as far after it. Past the exact ones there are two
/// buckets for each doubling.
pub(crate) fn buckets() -> impl Iterator<Item = usize> {
    (0..=2 * FARTHEST).map(|column| {
        let distance = column.abs_diff(FARTHEST);
        let own =
            (distance.pow(2) / EXACT.pow(2)).checked_ilog2().map_or(distance, |log| EXACT + log as usize);
        own + if column > FARTHEST { BUCKETS / 2 } else { 0 }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_start_where_those_of_transformers_do() {
        let after = Vec::from_iter(buckets().skip(FARTHEST));
        let starts = Vec::from_iter((1..after.len()).filter(|&at| after[at] != after[at - 1]));
        assert_eq!(starts, [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91]);
        assert_eq!([buckets().next(), buckets().last()], [Some(15), Some(31)]);
    }
}

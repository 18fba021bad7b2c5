//! Cuts the space of the keys into boxes that hold equally many rows.
//!
//! For `n` tiles and `d` keys, the first key is cut at its quantiles into about `n^(1/d)` slabs, each
//! slab likewise on the next key, and so on. A point query on any one key then meets about
//! `n^(1 - 1/d)` tiles, which is the least possible; a Z curve cut into `n` pieces does clearly worse,
//! because its pieces are not boxes.

use foldhash::HashSet;

/// Some rows: their ranks by key, and their numbers.
#[derive(Default)]
pub struct Sample {
    pub ranks: Vec<Vec<u64>>,
    pub rows: Vec<u64>,
}

/// A row's place along one key. Rows with the same value are told apart by the next key, and then by
/// their number, so that a frequent value can span several tiles.
type Place = (u64, u64, u64);

fn place(ranks: &[Vec<u64>], key: usize, row: usize, number: u64) -> Place {
    (ranks[key][row], ranks[if key + 1 == ranks.len() { 0 } else { key + 1 }][row], number)
}

pub enum Tiling {
    Tile(u32),
    Cut { key: usize, bounds: Vec<Place>, slabs: Vec<Tiling> },
}

impl Tiling {
    /// Tiles `0..groups_per_file` make up the first file's box, and so on.
    pub fn new(sample: &Sample, files: usize, groups_per_file: usize) -> Self {
        let mut members: Vec<usize> = (0..sample.rows.len()).collect();
        let mut next_tile = 0;
        Self::cut(sample, &mut members, 0, files, &mut |members| {
            Self::cut(sample, members, 0, groups_per_file, &mut |_| {
                next_tile += 1;
                Self::Tile(next_tile - 1)
            })
        })
    }

    fn cut(
        sample: &Sample,
        members: &mut [usize],
        key: usize,
        boxes: usize,
        fill: &mut dyn FnMut(&mut [usize]) -> Self,
    ) -> Self {
        if boxes == 1 {
            return fill(members);
        }
        let count = ((boxes as f64).powf(1.0 / (sample.ranks.len() - key) as f64).round() as usize).clamp(2, boxes);
        let place = |member: usize| place(&sample.ranks, key, member, sample.rows[member]);
        members.sort_unstable_by_key(|member| place(*member));
        let boxes_before = |slab: usize| slab * boxes / count;
        let members_in_all = members.len();
        let start = |slab: usize| boxes_before(slab) * members_in_all / boxes;
        let bounds =
            (1..count).map(|slab| members.get(start(slab)).map_or((0, 0, 0), |member| place(*member))).collect();
        let slab = |slab: usize| {
            let inner = boxes_before(slab + 1) - boxes_before(slab);
            Self::cut(sample, &mut members[start(slab)..start(slab + 1)], key + 1, inner, fill)
        };
        Self::Cut { key, bounds, slabs: (0..count).map(slab).collect() }
    }

    /// Adds, for each key, the ranks that rows are compared with.
    pub fn note_cuts(&self, cuts: &mut [HashSet<u64>]) {
        let Self::Cut { key, bounds, slabs } = self else { return };
        cuts[*key].extend(bounds.iter().map(|bound| bound.0));
        cuts[(key + 1) % cuts.len()].extend(bounds.iter().map(|bound| bound.1));
        slabs.iter().for_each(|slab| slab.note_cuts(cuts));
    }

    /// The tile of each of some consecutive rows.
    pub fn route(&self, ranks: &[Vec<u64>], first_row: u64) -> Vec<u32> {
        let tile = |row: usize| {
            let mut node = self;
            loop {
                match node {
                    Self::Tile(tile) => return *tile,
                    Self::Cut { key, bounds, slabs } => {
                        // Comparing whole places is slow, and only ties need it.
                        let rank = ranks[*key][row];
                        let mut slab = bounds.partition_point(|bound| bound.0 < rank);
                        if bounds.get(slab).is_some_and(|bound| bound.0 == rank) {
                            let place = place(ranks, *key, row, first_row + row as u64);
                            slab = bounds.partition_point(|bound| *bound <= place);
                        }
                        node = &slabs[slab];
                    }
                }
            }
        };
        (0..ranks[0].len()).map(tile).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use rand::{Rng, SeedableRng};

    fn tiles_of(ranks: Vec<Vec<u64>>, files: usize) -> (Sample, Vec<u32>) {
        let sample = Sample { rows: (0..ranks[0].len() as u64).collect(), ranks };
        let tiles = Tiling::new(&sample, files, 1).route(&sample.ranks, 0);
        (sample, tiles)
    }

    #[test]
    fn skewed_keys_give_even_tiles_that_a_point_query_mostly_skips() {
        let mut random = rand::rngs::StdRng::seed_from_u64(3);
        let mut skewed = || (0..25_000).map(|_| random.random_range(0..1000u64).pow(5)).collect();
        let (sample, tiles) = tiles_of(vec![skewed(), skewed()], 25);
        for ranks in &sample.ranks {
            let met = (0..25).filter(|tile| {
                let inside = || ranks.iter().zip(&tiles).filter(|(_, of)| *of == tile).map(|(rank, _)| *rank);
                assert_eq!(inside().count(), 1000);
                (inside().min()..=inside().max()).contains(&Some(500u64.pow(5)))
            });
            assert_eq!(met.count(), 5);
        }
    }

    #[test]
    fn equal_keys_still_spread_evenly() {
        let (_, tiles) = tiles_of(vec![vec![7; 700], vec![7; 700]], 7);
        assert!((0..7).all(|tile| tiles.iter().filter(|of| **of == tile).count() == 100));
    }
}

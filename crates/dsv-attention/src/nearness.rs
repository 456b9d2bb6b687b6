//! Which keys lie nearest to each group of queries, in time and space or along the sequence.

use std::sync::Arc;

use burn::tensor::Device;
use dsv_kernels::{Error, Pattern, Selection};

use crate::module::Shared;

/// With single keys, near tiles hold this many.
const SMALLEST_TILE: usize = 64;

/// Some groups of a sequence.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Groups {
    pub pattern: Pattern,
    /// The whole sequence's queries and keys.
    pub tokens: [usize; 2],
    pub indices: Vec<usize>,
}

type Lists = Vec<Vec<usize>>;

/// The last value that was made, with what it was made for.
type Cache<K, V> = Shared<Option<(K, V)>>;

/// A window's groups, its `[batch, heads, queries, keys]`, and each head's number of units.
type WindowKey = (Groups, [usize; 4], Vec<usize>);

/// The tokens' positions, and what was last computed from them.
#[derive(Clone, Debug, Default)]
pub(crate) struct Nearness {
    /// Each token's frame, row and column. When it is empty, the sequence is taken as a line.
    positions: Arc<[[u32; 3]]>,
    near: Cache<(Groups, usize), Arc<Lists>>,
    window: Cache<WindowKey, Selection>,
}

impl Nearness {
    pub fn set_positions(&mut self, positions: &[[u32; 3]]) {
        if *self.positions != *positions {
            *self = Self {
                positions: positions.into(),
                ..Self::default()
            };
        }
    }

    /// The same positions, with nothing computed yet.
    pub fn uncached(&self) -> Self {
        Self {
            positions: self.positions.clone(),
            ..Self::default()
        }
    }

    /// For each group, the units in its nearest `tiles`, nearest first.
    pub fn near_tiles(&self, groups: &Groups, tiles: usize) -> Result<Arc<Lists>, Error> {
        if tiles == 0 {
            return Ok(Arc::default());
        }
        let unit = groups.pattern.unit().keys();
        let units = groups.pattern.units(groups.tokens[1]);
        let each = unit.max(SMALLEST_TILE) / unit;
        let units_of = |tiles: Vec<usize>| {
            let of_tile =
                |tile: usize| (tile * each..(tile + 1) * each).map(|at| at.min(units - 1));
            tiles.into_iter().flat_map(of_tile).collect()
        };
        cached(&self.near, (groups.clone(), tiles), || {
            let lists = self.nearest(groups, each * unit, tiles)?;
            Ok(Arc::new(lists.into_iter().map(units_of).collect()))
        })
    }

    /// The selection of each head's `counts` nearest units, for `[batch, heads, queries, keys]`.
    pub fn window(
        &self,
        groups: &Groups,
        sizes: [usize; 4],
        counts: &[usize],
        device: &Device,
    ) -> Result<Selection, Error> {
        let pattern = groups.pattern;
        let most = counts.iter().copied().max().unwrap_or(0);
        cached(
            &self.window,
            (groups.clone(), sizes, counts.to_vec()),
            || {
                let lists = self.nearest(groups, pattern.unit().keys(), most)?;
                let units = |_, head: usize, group: usize| lists[group][..counts[head]].to_vec();
                Selection::from_lists(pattern, sizes, device, units)
            },
        )
    }

    /// For each group, the `count` nearest runs of `run` keys, nearest first. Distances are between
    /// centres, and ties go to the lower index.
    pub fn nearest(&self, groups: &Groups, run: usize, count: usize) -> Result<Lists, Error> {
        let (positions, [queries, keys]) = (&self.positions, groups.tokens);
        if !positions.is_empty() && groups.tokens != [positions.len(); 2] {
            return Err(Error::Shape(format!(
                "there are positions for {} tokens, but {queries} queries and {keys} keys",
                positions.len()
            )));
        }
        let place = |token: usize, axis: usize| {
            let position = positions.get(token);
            position.map_or(token as f64, |it| it[axis].into())
        };
        let centre = |index: usize, run: usize, tokens: usize| {
            let members = index * run..tokens.min((index + 1) * run);
            [0, 1, 2].map(|axis| {
                members.clone().map(|token| place(token, axis)).sum::<f64>() / members.len() as f64
            })
        };
        let runs = Vec::from_iter((0..keys.div_ceil(run)).map(|index| centre(index, run, keys)));
        let around = |&group: &usize| {
            let own = centre(group, groups.pattern.group(), queries);
            let distance = |other: &[f64; 3]| (0..3).map(|at| (other[at] - own[at]).powi(2)).sum();
            let distances: Vec<f64> = runs.iter().map(distance).collect();
            let nearer =
                |a: &usize, b: &usize| distances[*a].total_cmp(&distances[*b]).then(a.cmp(b));
            let mut order: Vec<usize> = (0..runs.len()).collect();
            if count < order.len() {
                order.select_nth_unstable_by(count, nearer);
            }
            order.truncate(count);
            order.shrink_to_fit();
            order.sort_unstable_by(nearer);
            order
        };
        Ok(groups.indices.iter().map(around).collect())
    }
}

fn cached<K: PartialEq, V: Clone>(
    slot: &Cache<K, V>,
    key: K,
    make: impl FnOnce() -> Result<V, Error>,
) -> Result<V, Error> {
    let mut slot = slot.lock();
    match &*slot {
        Some((made_for, value)) if *made_for == key => Ok(value.clone()),
        _ => Ok(slot.insert((key, make()?)).1.clone()),
    }
}

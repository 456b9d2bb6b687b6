//! The true attention of a few groups, as a target and as a yardstick.

use burn::tensor::{Int, Tensor, TensorData};
use dsv_kernels::{Error, Pattern, Selection, Summary};
use dsv_random::Key;

use crate::shards::{mean_attention, rows_of};
use crate::{OneRank, Shards};

/// A sample holds at most one query in this many, and one at least.
const THINNING: usize = 16;

const MAX_GROUPS: usize = 4;

/// The most queries of a group that a sample for learning holds.
const LEARNING_QUERIES: usize = 32;

/// A few random groups, and the true mean attention of some of their queries on each unit of keys.
#[derive(Clone, Debug)]
pub struct Sample {
    pub(crate) pattern: Pattern,
    pub(crate) groups: Vec<usize>,
    /// `[batch, heads, groups * queries of each, head_dim]`
    pub(crate) queries: Tensor<4>,
    /// `[batch, heads, groups, units]`
    pub(crate) mass: Tensor<4>,
}

impl Sample {
    /// Up to 32 queries of each group: a noisy target, but an unbiased and cheap one.
    pub fn for_learning(
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
        key: Key,
    ) -> Result<Self, Error> {
        Self::draw(q, k, pattern, key, false, &OneRank)
    }

    /// Whole groups where the sequence is long enough, since noise flatters the best possible recall.
    pub fn for_profiling(
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
        key: Key,
    ) -> Result<Self, Error> {
        Self::draw(q, k, pattern, key, true, &OneRank)
    }

    /// A sample for `profiling` or else for learning, from this rank's `q` and `k`. Every rank gets
    /// the same one.
    pub fn draw(
        q: &Tensor<4>,
        k: &Tensor<4>,
        pattern: Pattern,
        key: Key,
        profiling: bool,
        shards: &dyn Shards,
    ) -> Result<Self, Error> {
        let tokens = shards.tokens(q.dims()[2]);
        if tokens == 0 {
            return Err(Error::Shape("there are no queries to sample".into()));
        }
        let wanted = match profiling {
            true => pattern.group(),
            false => LEARNING_QUERIES,
        };
        let (groups, rows) = choose(tokens, pattern, key, wanted);
        let each = rows.len() / groups.len();
        let queries = rows_of(q.clone(), 1, rows, shards)?;
        Ok(Self {
            mass: mean_attention(&queries, k, each, pattern.unit(), shards)?,
            pattern,
            groups,
            queries,
        })
    }

    /// The sampled groups' places in the sequence.
    pub fn groups(&self) -> &[usize] {
        &self.groups
    }

    /// The rows that stand for the sampled groups, of which this rank's `queries` hold some.
    pub(crate) fn rows(&self, queries: &Summary, shards: &dyn Shards) -> Result<Tensor<4>, Error> {
        let all = shards.tokens(queries.tokens()).div_ceil(queries.run());
        let each = (self.pattern.group() / queries.run()).min(all);
        let rows = self.groups.iter();
        let rows = rows.flat_map(|group| group * each..(group + 1) * each);
        rows_of(queries.rows(), queries.run(), rows, shards)
    }

    /// The mean share of the sampled attention that falls on the keys of `selection`, which must be
    /// for the same tensors and pattern. The tail is not counted.
    pub fn recall(&self, selection: &Selection) -> Result<f32, Error> {
        let heads = self.coverage(selection, Some)?;
        Ok(heads.iter().map(|[recall, _]| recall).sum::<f32>() / heads.len() as f32)
    }

    /// What the groups in `selection` add to each head's mean recall and density, without the tail.
    /// `place` finds a group of the sequence among them.
    pub(crate) fn coverage(
        &self,
        selection: &Selection,
        place: impl Fn(usize) -> Option<usize>,
    ) -> Result<Vec<[f32; 2]>, Error> {
        let [batch, heads, count, units] = self.mass.dims();
        let lists = selection.to_lists()?;
        let groups = lists.len() / (batch * heads);
        let lines = (batch * count) as f32;
        let misfit = || Error::Shape("the selection is not for the sampled tensors".into());
        let mut sums = vec![[0.0; 2]; heads];
        for (line, mass) in read(self.mass.clone())?.chunks(units).enumerate() {
            let Some(place) = place(self.groups[line % count]) else {
                continue;
            };
            let list = lists
                .get(line / count * groups + place)
                .ok_or_else(misfit)?;
            let recalled: Option<f32> = list.iter().map(|&unit| mass.get(unit)).sum();
            let [recall, density] = &mut sums[line / count % heads];
            *recall += recalled.ok_or_else(misfit)? / lines;
            *density += list.len() as f32 / units as f32 / lines;
        }
        Ok(sums)
    }
}

/// A sample's groups, and up to `wanted` tokens of each.
pub(crate) fn choose(
    tokens: usize,
    pattern: Pattern,
    key: Key,
    wanted: usize,
) -> (Vec<usize>, Vec<usize>) {
    // The ragged last group is drawn only when it is the only one.
    let size = pattern.group().min(tokens);
    let allowed = (tokens / THINNING).max(1);
    let each = 1 << wanted.min(allowed).min(size).ilog2();
    let mut groups = key.permutation(tokens / size);
    groups.truncate((allowed / each).min(MAX_GROUPS));
    // One query from each stretch of a group covers it evenly.
    let stretch = size / each;
    let rows = groups.iter().flat_map(|&group| {
        (0..each).map(move |i| {
            group * size + i * stretch + key.with(group as u64).below(i as u64, stretch)
        })
    });
    let rows = rows.collect();
    (groups, rows)
}

pub(crate) fn read(x: Tensor<4>) -> Result<Vec<f32>, Error> {
    x.try_into_vec_as()
        .map_err(|error| Error::Device(error.to_string()))
}

/// Some tokens of `x`, outside autodiff.
pub(crate) fn rows_at(x: Tensor<4>, rows: impl Iterator<Item = usize>) -> Tensor<4> {
    let (x, rows): (_, Vec<i32>) = (x.inner(), rows.map(|row| row as i32).collect());
    let len = rows.len();
    let indices = Tensor::<1, Int>::from_data(TensorData::new(rows, [len]), &x.device());
    x.select(2, indices)
}

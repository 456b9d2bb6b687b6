//! From a selector's ranking to a selection, on one rank or on several. In every method `q` and `k`
//! hold this rank's tokens.

use burn::tensor::Tensor;
use dsv_kernels::{Density, Error, Selection, select_including};
use dsv_predictor::{Observation, Sample, Shards};

use crate::nearness::Groups;
use crate::selector::{Pooled, Window};
use crate::{Ranking, Selector, SelectorInput, SelectorKind, SparseAttention};

impl SparseAttention {
    /// The selector of `block`. Dense attention has the configured one, to be measured.
    fn selector(&self, block: usize) -> &dyn Selector {
        let (config, own) = (&self.run.config, &self.run.own_selector);
        match config.selector_in_use().unwrap_or(config.selector) {
            SelectorKind::Learned => &self.predictors[block],
            SelectorKind::Pooled => own.as_deref().unwrap_or(&Pooled),
            SelectorKind::Window => &Window,
        }
    }

    fn rank(
        &self,
        block: usize,
        heads: &[usize],
        tensors: [&Tensor<4>; 2],
    ) -> Result<Ranking, Error> {
        let [q, k] = self.detached(tensors);
        let pattern = self.run.pattern;
        if q.dims()[1] != heads.len() || heads.iter().any(|&head| head >= self.run.heads) {
            return Err(Error::Shape(format!(
                "the attention is for {} heads, but q is {:?}",
                self.run.heads,
                q.dims()
            )));
        }
        let (q, k) = (&q, &k);
        let ranking = self.selector(block).rank(&SelectorInput {
            block,
            heads,
            q,
            k,
            pattern,
        })?;
        match &ranking {
            Ranking::Products { queries, keys }
                if [queries.tokens(), keys.tokens()] != [q.dims()[2], k.dims()[2]] =>
            {
                Err(Error::Shape(format!(
                    "the selector summarised {} queries and {} keys, but q is {:?} and k is {:?}",
                    queries.tokens(),
                    keys.tokens(),
                    q.dims(),
                    k.dims()
                )))
            }
            _ => Ok(ranking),
        }
    }

    pub(crate) fn all_heads(&self) -> Vec<usize> {
        (0..self.run.heads).collect()
    }

    /// The groups that this rank holds.
    pub(crate) fn held_groups(&self, [q, k]: [&Tensor<4>; 2], shards: &dyn Shards) -> Groups {
        let pattern = self.run.pattern;
        Groups {
            pattern,
            tokens: [q, k].map(|x| shards.tokens(x.dims()[2])),
            indices: shards.held(q.dims()[2], pattern.group()),
        }
    }

    /// What this rank's groups select among all keys; `None` for a dense block. `q` and `k` have
    /// only the listed `heads`.
    pub fn select_on(
        &self,
        block: usize,
        heads: &[usize],
        tensors: [&Tensor<4>; 2],
        shards: &dyn Shards,
    ) -> Result<Option<Selection>, Error> {
        self.check_block(block)?;
        let groups = self.held_groups(tensors, shards);
        let select = |budgets| self.select(block, heads, budgets, tensors, &groups, shards);
        self.budgets(block).map(select).transpose()
    }

    /// The selection of `groups`, whose queries are `q`. `budgets` has one for each of the model's heads.
    pub(crate) fn select(
        &self,
        block: usize,
        heads: &[usize],
        budgets: &[Density],
        [q, k]: [&Tensor<4>; 2],
        groups: &Groups,
        shards: &dyn Shards,
    ) -> Result<Selection, Error> {
        let run = &self.run;
        let ranking = self.rank(block, heads, [q, k])?;
        let budgets: Vec<_> = heads.iter().map(|&head| budgets[head]).collect();
        match ranking {
            Ranking::Products { queries, keys } => {
                let keys = shards.join_summaries(keys)?;
                let near = run.nearness.near_tiles(groups, run.config.near)?;
                select_including(&queries, &keys, run.pattern, &budgets, &near)
            }
            Ranking::Nearest => {
                let [batch, heads, queries, _] = q.dims();
                let keys = groups.tokens[1];
                let count = |&budget: &Density| run.pattern.units_within(budget, keys);
                let counts: Vec<_> = budgets.iter().map(count).collect();
                let sizes = [batch, heads, queries, keys];
                run.nearness.window(groups, sizes, &counts, &q.device())
            }
        }
    }

    /// How much of the attention in `sample` the selector of `block` finds at each density.
    pub(crate) fn observation(
        &self,
        block: usize,
        sample: &Sample,
        [q, k]: [&Tensor<4>; 2],
        shards: &dyn Shards,
    ) -> Result<Observation, Error> {
        let run = &self.run;
        let held = self.held_groups([q, k], shards);
        let sampled = Groups {
            indices: sample.groups().to_vec(),
            ..held
        };
        // The sampled groups must not evict the step's own groups from the cache.
        let nearness = run.nearness.uncached();
        let (first, summaries) = match self.rank(block, &self.all_heads(), [q, k])? {
            Ranking::Products { queries, keys } => {
                let near = nearness.near_tiles(&sampled, run.config.near)?;
                (near.to_vec(), Some([queries, keys]))
            }
            Ranking::Nearest => {
                let unit = run.pattern.unit().keys();
                (nearness.nearest(&sampled, unit, usize::MAX)?, None)
            }
        };
        Observation::of_selection(sample, first, summaries, k, shards)
    }
}

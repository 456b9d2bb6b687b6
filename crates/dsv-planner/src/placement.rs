//! Which rank owns which tokens.

use serde::{Deserialize, Serialize};

use crate::job::MAX_TOKENS;
use crate::{Error, MAX_RANKS, Strategy, check_count};

/// The shape of the part of a video that a rank owns.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Layout {
    /// A run of the sequence, in whatever order that has.
    Runs,
    /// Some whole frames.
    Frames,
    /// The same rows of every frame.
    Strips,
    /// The same rectangle of every frame.
    Patches,
    /// A rectangle of some frames, as near to a cube of tokens as halving gives.
    #[default]
    Boxes,
}

/// The owner of each *span* of a sequence: a run of tokens that is never split, so that it holds
/// whole groups of queries and whole units of keys. Only the last span can be short.
///
/// The sequence keeps its order, and a rank holds its own tokens in that order. So no result
/// depends on the placement, beyond rounding.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    tokens: usize,
    span: usize,
    /// For each span.
    owners: Vec<usize>,
    /// For each rank, its spans.
    spans: Vec<Vec<usize>>,
}

/// A span's index, and its mean frame, row and column.
type Centre = (usize, [f64; 3]);

impl Placement {
    /// [`Layout::Runs`], which needs no positions.
    pub fn runs(tokens: usize, span: usize, ranks: usize) -> Result<Self, Error> {
        check_count("tokens", tokens, MAX_TOKENS)?;
        check_count("tokens in a span", span, MAX_TOKENS)?;
        check_count("ranks", ranks, MAX_RANKS)?;
        let spans = tokens.div_ceil(span);
        if spans < ranks {
            return Err(Error::Invalid(format!(
                "{tokens} tokens, which stay together in runs of {span}, are too few for {ranks} \
                 ranks; use at most {spans}, or a longer sequence"
            )));
        }
        let owners = (0..spans).map(|index| ranks * index / spans);
        Ok(Self::of_owners(tokens, span, ranks, owners.collect()))
    }

    /// `positions` has each token's frame, row and column. Ranks' shares differ by a span at most.
    pub fn new(
        positions: &[[u32; 3]],
        span: usize,
        ranks: usize,
        layout: Layout,
    ) -> Result<Self, Error> {
        let in_turn = Self::runs(positions.len(), span, ranks)?.owners;
        let centre = |members: &[[u32; 3]]| {
            let sum = |axis: usize| members.iter().map(|at| f64::from(at[axis])).sum::<f64>();
            [0, 1, 2].map(|axis| sum(axis) / members.len() as f64)
        };
        let mut centres: Vec<Centre> = positions.chunks(span).map(centre).enumerate().collect();
        let mut owners = vec![0; in_turn.len()];
        match layout {
            Layout::Runs => {}
            Layout::Frames => sort(&mut centres, [0, 1, 2]),
            Layout::Strips => sort(&mut centres, [1, 2, 0]),
            Layout::Patches => bisect(&mut centres, &in_turn, &[[1, 2, 0], [2, 1, 0]]),
            Layout::Boxes => bisect(&mut centres, &in_turn, &[[1, 2, 0], [2, 1, 0], [0, 1, 2]]),
        }
        for ((index, _), owner) in centres.into_iter().zip(in_turn) {
            owners[index] = owner;
        }
        Ok(Self::of_owners(positions.len(), span, ranks, owners))
    }

    /// Tokens in the whole sequence.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Tokens in a whole span.
    pub fn span(&self) -> usize {
        self.span
    }

    /// Ranks that share the sequence.
    pub fn ranks(&self) -> usize {
        self.spans.len()
    }

    /// The rank that holds `token`.
    pub fn owner(&self, token: usize) -> usize {
        self.owners[token / self.span]
    }

    /// The number of tokens that `rank` holds.
    pub fn count(&self, rank: usize) -> usize {
        let length = |index: usize| self.span.min(self.tokens - index * self.span);
        self.spans_of(rank).map(length).sum()
    }

    /// With the sequence cut into runs of `run` tokens, which divides a span, the runs that `rank`
    /// holds, ascending. With a `run` of 1 these are its tokens.
    pub fn held(&self, rank: usize, run: usize) -> Vec<usize> {
        let each = self.span / run;
        let all = self.tokens.div_ceil(run);
        let runs = |index: usize| index * each..all.min((index + 1) * each);
        self.spans_of(rank).flat_map(runs).collect()
    }

    /// The placement among the HP groups of `strategy`, once each has pooled its ranks' tokens.
    /// The strategy must be for this many ranks.
    #[must_use]
    pub fn among_hp_groups(&self, strategy: Strategy) -> Self {
        let hp_groups = self.owners.iter().map(|&rank| strategy.place(rank).0);
        Self::of_owners(
            self.tokens,
            self.span,
            strategy.sequence_ranks,
            hp_groups.collect(),
        )
    }

    fn of_owners(tokens: usize, span: usize, ranks: usize, owners: Vec<usize>) -> Self {
        let mut spans = vec![Vec::new(); ranks];
        for (index, &owner) in owners.iter().enumerate() {
            spans[owner].push(index);
        }
        Self {
            tokens,
            span,
            owners,
            spans,
        }
    }

    fn spans_of(&self, rank: usize) -> impl Iterator<Item = usize> + '_ {
        self.spans.get(rank).into_iter().flatten().copied()
    }
}

fn sort(centres: &mut [Centre], axes: [usize; 3]) {
    centres.sort_by(|(_, a), (_, b)| {
        let along = axes.iter().map(|&axis| a[axis].total_cmp(&b[axis]));
        along.fold(std::cmp::Ordering::Equal, std::cmp::Ordering::then)
    });
}

/// Halves the ranks in `owners`, and the spans with them, until each part has one rank. Of the `orders`
/// of the axes, a cut takes the earliest whose first axis is longest.
fn bisect(centres: &mut [Centre], owners: &[usize], orders: &[[usize; 3]]) {
    let first = owners[0];
    let last = owners[owners.len() - 1];
    if first == last {
        return;
    }
    let extent = |axis: usize| {
        let along = || centres.iter().map(|(_, at)| at[axis]);
        along().fold(f64::MIN, f64::max) - along().fold(f64::MAX, f64::min)
    };
    let longest = orders
        .iter()
        .min_by(|a, b| extent(b[0]).total_cmp(&extent(a[0])));
    sort(centres, *longest.expect("there is an order"));
    let cut = owners.partition_point(|&owner| owner <= first.midpoint(last));
    let (near, far) = centres.split_at_mut(cut);
    bisect(near, &owners[..cut], orders);
    bisect(far, &owners[cut..], orders);
}

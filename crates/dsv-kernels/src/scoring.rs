//! The public scoring operations: fused low-rank selection, and the profiler's measurements.

use burn::backend::{Dispatch, DispatchTensor};
use burn::tensor::{DType, Tensor};
use dsv_compute::INDEX_LIMIT;

use crate::backend::{Kernels, narrow, widen};
use crate::problem::{HEAD_DIM_LIMIT, Quota, Scoring, Totals};
use crate::selection::bitmap_words;
use crate::{Density, Error, KernelPath, Pattern, Selection, Unit};

/// The most query rows whose attention the scoring kernels average into one score.
pub const MAX_PROXIES: usize = 8;

/// The type of a scoring kernel's rows, and the multiple that their columns are padded to.
const F32_ROWS: (DType, usize) = (DType::F32, 4);
const TENSOR_CORE_ROWS: (DType, usize) = (DType::BF16, 16);
/// Wider key rows would not fit in registers.
const TENSOR_CORE_COLUMNS: usize = 128;

/// The most scores that [`critical_keys`] stores at a time.
const CRITICAL_SCORES: usize = 1 << 26;

/// A sequence in short: one row for each run of neighbouring tokens.
#[derive(Clone, Debug)]
pub struct Summary {
    rows: Tensor<4>,
    tokens: usize,
    run: usize,
}

impl Summary {
    /// `rows` is `[batch, heads, runs, columns]`, with a row for each `run` of the `tokens`; the
    /// last run may be short.
    pub fn new(rows: Tensor<4>, tokens: usize, run: usize) -> Result<Self, Error> {
        if run == 0 || rows.dims().contains(&0) || rows.dims()[2] != tokens.div_ceil(run) {
            return Err(Error::Shape(format!(
                "{:?} is not one row for each run of {run} among {tokens} tokens",
                rows.dims()
            )));
        }
        Ok(Self {
            rows: rows.inner(),
            tokens,
            run,
        })
    }

    /// The mean of each `run` of tokens in `x`, which is `[batch, heads, tokens, head_dim]`.
    pub fn means(x: &Tensor<4>, run: usize) -> Result<Self, Error> {
        Self::means_in(x, run, false)
    }

    /// [`means`](Self::means), rounded to bf16 where `x` is bf16 on tensor cores.
    pub fn rounded_means(x: &Tensor<4>, run: usize) -> Result<Self, Error> {
        Self::means_in(x, run, true)
    }

    fn means_in(x: &Tensor<4>, run: usize, rounded: bool) -> Result<Self, Error> {
        let [.., tokens, head_dim] = x.dims();
        let x = x.clone().inner();
        if run <= 1 || x.dims().contains(&0) {
            return Self::new(x, tokens, run);
        }
        let dtype = KernelPath::for_tensors(&x.device(), x.dtype()).dtype();
        let x = widen(x, head_dim.next_multiple_of(4)).cast(dtype);
        Error::at_most(
            "the number of elements in a tensor",
            x.shape().num_elements(),
            INDEX_LIMIT,
        )?;
        let dtype = if rounded { dtype } else { DType::F32 };
        let means = <Dispatch as Kernels>::run_means(x.into_dispatch(), run, dtype);
        Self::new(narrow(Tensor::from_dispatch(means), head_dim), tokens, run)
    }

    /// `[batch, heads, runs, columns]` in f32, outside autodiff.
    pub fn rows(&self) -> Tensor<4> {
        self.rows.clone().cast(DType::F32)
    }

    /// Tokens in the sequence.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Tokens that a row stands for.
    pub fn run(&self) -> usize {
        self.run
    }

    /// Gives the rows to `change` in their own type, and takes what it returns as those of a
    /// sequence of `tokens`.
    pub fn map(
        self,
        tokens: usize,
        change: impl FnOnce(Tensor<4>) -> Result<Tensor<4>, Error>,
    ) -> Result<Self, Error> {
        Self::new(change(self.rows)?, tokens, self.run)
    }

    /// With these rows as keys, the scores by which [`select`] ranks their units, for each `pool`
    /// of the query rows `q`. The result is `[batch, heads, ceil(rows / pool), units]`, so `q`
    /// should be a small sample.
    pub fn scores(&self, q: &Tensor<4>, pool: usize, unit: Unit) -> Result<Tensor<4>, Error> {
        let [batch, heads, ..] = q.dims();
        let (q, k, scoring) = prepare(&Summary::means(q, 1)?, self, pool, unit)?;
        let shape = [batch, heads, scoring.lines(), scoring.units()];
        Error::at_most("the number of masses", shape.iter().product(), INDEX_LIMIT)?;
        Ok(Tensor::<1>::from_dispatch(<Dispatch as Kernels>::scores(q, k, scoring)).reshape(shape))
    }

    /// The same runs, described by other rows: a projection of these, say.
    pub fn with_rows(&self, rows: Tensor<4>) -> Result<Self, Error> {
        Self::new(rows, self.tokens, self.run)
    }
}

/// Picks each group's best units, as many as its head's budget buys, without storing the scores.
///
/// Each query row takes a softmax over the key rows, of their products over `√columns`. A unit's
/// score is its mass, averaged over the group's query rows. The top-k is exact, and ties go to the
/// lower index. A group has at most [`MAX_PROXIES`] query rows, and a unit whole key rows.
/// bf16 rows of up to 128 columns are multiplied on tensor cores where the device has them.
pub fn select(
    queries: &Summary,
    keys: &Summary,
    pattern: Pattern,
    budgets: &[Density],
) -> Result<Selection, Error> {
    select_including(queries, keys, pattern, budgets, &[])
}

/// [`select`], where a group first takes the units that `required` lists for it, as many from the
/// front as its head's budget buys. The lists are equally long, and there is one for each group or
/// none at all.
///
/// A group whose scores are NaN or infinite still gets its required units and its whole budget.
pub fn select_including(
    queries: &Summary,
    keys: &Summary,
    pattern: Pattern,
    budgets: &[Density],
    required: &[Vec<usize>],
) -> Result<Selection, Error> {
    let [batch, heads, ..] = queries.rows.dims();
    if budgets.len() != heads {
        return Err(Error::Shape(format!(
            "{} budgets were given for {heads} heads",
            budgets.len()
        )));
    }
    if !pattern.group().is_multiple_of(queries.run) {
        return Err(Error::Setting(format!(
            "runs of {} queries do not divide a group of {}",
            queries.run,
            pattern.group()
        )));
    }
    let sizes = [batch, heads, queries.tokens, keys.tokens];
    bitmap_words(pattern, sizes)?;
    let proxies = pattern.group() / queries.run;
    let (q, k, scoring) = prepare(queries, keys, proxies, pattern.unit())?;
    let counts: Vec<usize> = budgets
        .iter()
        .map(|&budget| pattern.units_within(budget, keys.tokens))
        .collect();
    let totals = Totals {
        entries: batch * scoring.lines() * counts.iter().sum::<usize>(),
        widest: counts.iter().copied().max().unwrap_or(0),
    };
    let quota = quota(&counts.repeat(batch), required, scoring)?;
    let bits = <Dispatch as Kernels>::select(q, k, quota, pattern.words(keys.tokens), scoring);
    Ok(Selection {
        bits: Tensor::from_dispatch(bits),
        pattern,
        sizes,
        totals,
    })
}

fn quota(counts: &[usize], required: &[Vec<usize>], scoring: Scoring) -> Result<Quota, Error> {
    let lines = scoring.lines();
    let units = scoring.units();
    let each = required.first().map_or(0, Vec::len);
    let fits = |list: &Vec<usize>| list.len() == each && list.iter().all(|&unit| unit < units);
    if !(required.is_empty() || required.len() == lines && required.iter().all(fits)) {
        return Err(Error::Shape(format!(
            "the required units are not {lines} equally long lists of units below {units}"
        )));
    }
    Ok(Quota {
        counts: counts.iter().map(|&count| count as u32).collect(),
        required: required.iter().flatten().map(|&unit| unit as u32).collect(),
        each,
    })
}

/// The true softmax mass on each unit of `k`, averaged over each `pool` consecutive queries.
///
/// `q` is `[batch, heads, queries, head_dim]`, meant to be a small sample, and `pool` is at most
/// [`MAX_PROXIES`]. The result is `[batch, heads, ceil(queries / pool), units]`.
pub fn attention_mass(
    q: &Tensor<4>,
    k: &Tensor<4>,
    pool: usize,
    unit: Unit,
) -> Result<Tensor<4>, Error> {
    Summary::means(k, 1)?.scores(q, pool, unit)
}

/// For each query, the fewest keys that hold `mass` of its softmax, as `[batch, heads, queries]`.
/// `mass` is above 0 and at most 0.999.
pub fn critical_keys(q: &Tensor<4>, k: &Tensor<4>, mass: f32) -> Result<Tensor<3>, Error> {
    if !(mass > 0.0 && mass <= 0.999) {
        return Err(Error::Setting(format!(
            "the critical mass is above 0 and at most 0.999, not {mass}"
        )));
    }
    let [batch, heads, queries, _] = q.dims();
    let keys = Summary::means(k, 1)?;
    let count = |q: Tensor<4>| {
        let (queries, keys, scoring) = prepare(&Summary::means(&q, 1)?, &keys, 1, Unit::Key)?;
        let counts = <Dispatch as Kernels>::critical(queries, keys, mass, scoring);
        Ok(Tensor::<1>::from_dispatch(counts).reshape([batch, heads, q.dims()[2]]))
    };
    let at_once = (CRITICAL_SCORES / (batch * heads * keys.tokens).max(1)).max(1);
    if queries <= at_once {
        return count(q.clone());
    }
    let parts = q.clone().split(at_once, 2).into_iter().map(count);
    Ok(Tensor::cat(parts.collect::<Result<_, Error>>()?, 2))
}

fn prepare(
    queries: &Summary,
    keys: &Summary,
    proxies: usize,
    unit: Unit,
) -> Result<(DispatchTensor, DispatchTensor, Scoring), Error> {
    let [batch, heads, query_rows, rank] = queries.rows.dims();
    let key_rows = keys.rows.dims()[2];
    if keys.rows.dims() != [batch, heads, key_rows, rank] {
        return Err(Error::Shape(format!(
            "queries {:?} and keys {:?} may differ only in their number of rows",
            queries.rows.dims(),
            keys.rows.dims()
        )));
    }
    if !(1..=MAX_PROXIES).contains(&proxies) {
        return Err(Error::Setting(format!(
            "a score averages 1 to {MAX_PROXIES} query rows, not {proxies}"
        )));
    }
    if !unit.keys().is_multiple_of(keys.run) {
        return Err(Error::Setting(format!(
            "runs of {} keys do not divide a unit of {}",
            keys.run,
            unit.keys()
        )));
    }
    Error::at_most("the number of columns", rank, HEAD_DIM_LIMIT)?;
    let in_bf16 = [queries, keys].iter().all(|it| {
        KernelPath::for_tensors(&it.rows.device(), it.rows.dtype()).dtype() == DType::BF16
    });
    let (dtype, multiple) = match in_bf16 && rank <= TENSOR_CORE_COLUMNS {
        true => TENSOR_CORE_ROWS,
        false => F32_ROWS,
    };
    let scoring = Scoring {
        heads: batch * heads,
        query_rows,
        proxies,
        key_rows,
        rows_per_unit: unit.keys() / keys.run,
        last_weight: (keys.tokens - (key_rows - 1) * keys.run) as f32 / keys.run as f32,
        rank: rank.next_multiple_of(multiple),
        scale: (rank as f32).sqrt().recip(),
    };
    let elements =
        scoring.heads * query_rows.max(scoring.units() * scoring.rows_per_unit) * scoring.rank;
    Error::at_most("the number of elements in a tensor", elements, INDEX_LIMIT)?;
    let [q, k] = [queries, keys]
        .map(|summary| widen(summary.rows.clone().cast(dtype), scoring.rank).into_dispatch());
    Ok((q, k, scoring))
}

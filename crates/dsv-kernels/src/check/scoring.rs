//! Cases for the selection and profiling kernels.

use std::fmt;

use burn::tensor::{DType, Device};
use dsv_compute::check::{Verdict, download, largest_error, normals, rounded, upload};
use dsv_random::Key;

use super::attention::HEADS;
use super::reference;
use crate::{
    Density, KernelPath, Pattern, Selection, Summary, Unit, attention_mass, critical_keys,
    select_including,
};

/// Two f32 scores closer than this share may come out in either order.
const ROUNDING: f64 = 1e-5;
/// Of more lines than this, so many are checked, evenly spread.
const CHECKED_LINES: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scores {
    Spread,
    /// Within a few thousandths of each other, so that only their low bits differ.
    Clustered,
    /// Every third unit is the same.
    Tied,
    /// Spread, but the first group's queries hold NaN or an infinity, as does a key of the last head.
    NotFinite,
    /// Spread, but each head's last key has logits in the thousands.
    Outlier,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub queries: usize,
    pub keys: usize,
    pub rank: usize,
    pub pattern: Pattern,
    /// Tokens that each query row and each key row stands for.
    pub runs: [usize; 2],
    pub budgets: [f32; HEADS],
    pub scores: Scores,
    /// Units that each group must take.
    pub required: usize,
    pub seed: u64,
}

pub fn cases() -> Vec<Case> {
    use Scores::{Clustered, NotFinite, Outlier, Spread, Tied};
    let case = |queries, keys, rank, unit, runs, budgets, scores| {
        let pattern = Pattern::new(128, unit).expect("a valid group");
        Case {
            queries,
            keys,
            rank,
            pattern,
            runs,
            budgets,
            scores,
            required: 0,
            seed: 0,
        }
    };
    let cases = [
        case(300, 9001, 16, Unit::Tile128, [16, 16], [0.1, 0.37], Spread),
        case(113, 1023, 16, Unit::Key, [16, 1], [0.21, 0.5], Tied),
        case(300, 1023, 16, Unit::Key, [16, 1], [0.1, 0.9], Clustered),
        case(1, 1, 16, Unit::Key, [16, 1], [0.0, 1.0], Spread),
        case(1023, 113, 16, Unit::Tile64, [16, 16], [0.0, 0.5], Spread),
        case(300, 20_000, 16, Unit::Key, [16, 1], [0.45, 1.0], Tied),
        case(2500, 8192, 16, Unit::Tile64, [16, 16], [0.2, 0.7], Tied),
        case(
            1023,
            9001,
            6,
            Unit::Tile64,
            [128, 16],
            [0.02, 0.5],
            Clustered,
        ),
        case(113, 1023, 128, Unit::Tile128, [16, 1], [0.3, 0.6], Spread),
    ];
    let requiring = [
        (
            3,
            case(1100, 9001, 16, Unit::Tile128, [16, 16], [0.03, 0.2], Spread),
        ),
        (
            70,
            case(300, 3000, 16, Unit::Key, [16, 1], [0.01, 0.3], Tied),
        ),
        (
            5,
            case(1100, 9001, 128, Unit::Tile128, [16, 16], [0.0, 0.1], Spread),
        ),
        (
            1,
            case(300, 5000, 40, Unit::Tile64, [16, 16], [0.3, 0.1], Tied),
        ),
        (
            3,
            case(
                1100,
                9001,
                16,
                Unit::Tile64,
                [16, 16],
                [0.1, 0.2],
                NotFinite,
            ),
        ),
        (
            0,
            case(300, 1023, 16, Unit::Key, [16, 1], [0.1, 0.5], NotFinite),
        ),
        (
            0,
            case(256, 1023, 16, Unit::Key, [16, 1], [0.1, 0.5], Outlier),
        ),
    ];
    cases
        .into_iter()
        .chain(requiring.map(|(required, case)| Case { required, ..case }))
        .zip(0..)
        .map(|(case, seed)| Case { seed, ..case })
        .collect()
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unit = self.pattern.unit().keys();
        let scores = format!("{:?}", self.scores).to_lowercase();
        write!(
            f,
            "top-k and profile {}x{}x{}, units of {unit} at {:?}, {scores} scores, {} required",
            self.queries, self.keys, self.rank, self.budgets, self.required
        )
    }
}

impl Case {
    pub fn check(&self, device: &Device, path: KernelPath) -> Verdict {
        let [q, k] = self.rows().map(|rows| rounded(rows, path.dtype()));
        self.check_selection(&q, &k, device, path.dtype())?;
        match self.scores {
            Scores::NotFinite => Ok("exact in finite lines, and whole in all".into()),
            Scores::Outlier => Ok("exact".into()),
            _ => self.check_profile(&q, &k, device, path.dtype()),
        }
    }

    /// For each group, units in no order.
    fn required_lists(&self) -> Vec<Vec<usize>> {
        let key = Key::new(self.seed, "required");
        let units = self.pattern.units(self.keys);
        let list = |group| key.with(group).permutation(units)[..self.required.min(units)].to_vec();
        (0..self.pattern.groups(self.queries) as u64)
            .map(list)
            .collect()
    }

    fn proxies(&self) -> usize {
        self.pattern.group() / self.runs[0]
    }

    fn rows_per_unit(&self) -> usize {
        self.pattern.unit().keys() / self.runs[1]
    }

    /// The query rows and the key rows of all heads.
    fn rows(&self) -> [Vec<f32>; 2] {
        let key = Key::new(self.seed, "scores");
        let query_rows = self.queries.div_ceil(self.runs[0]);
        let key_rows = self.keys.div_ceil(self.runs[1]);
        let mut q = normals(key.with(0), HEADS * query_rows * self.rank, 2.0);
        let mut k = normals(
            key.with(1),
            HEADS * key_rows * self.rank,
            if self.scores == Scores::Clustered {
                1e-3
            } else {
                1.0
            },
        );
        if self.scores == Scores::Tied {
            let period = 3 * self.rows_per_unit() * self.rank;
            for head in k.chunks_mut(key_rows * self.rank) {
                (period..head.len()).for_each(|i| head[i] = head[i - period]);
            }
        }
        if self.scores == Scores::Outlier {
            for head in k.chunks_mut(key_rows * self.rank) {
                let last = head.iter_mut().rev().take(self.rank);
                last.for_each(|value| *value *= 1000.0);
            }
        }
        if self.scores == Scores::NotFinite {
            let rows = [0, self.rank, 2 * self.rank];
            for (at, value) in rows.into_iter().zip([f32::NAN, f32::INFINITY, -f32::NAN]) {
                q[at] = value;
            }
            let last = k.len() - 1;
            (k[last], k[last - self.rank]) = (f32::INFINITY, f32::NEG_INFINITY);
        }
        [q, k]
    }

    fn upload(&self, rows: &[f32], device: &Device) -> burn::tensor::Tensor<4> {
        upload(
            rows,
            [1, HEADS, rows.len() / HEADS / self.rank, self.rank],
            device,
            DType::F32,
        )
    }

    /// A line's exact score of each unit, when each key row counts `weight(row)` times.
    fn exact_scores(
        &self,
        [q, k]: [&[f32]; 2],
        line: usize,
        weight: impl Fn(usize) -> f64,
    ) -> Vec<f64> {
        let [q, k] = [q, k].map(|x| x.chunks(x.len() / HEADS));
        let lines = q.zip(k).flat_map(|(q, k)| {
            let groups = q.chunks(self.proxies() * self.rank);
            groups.map(move |proxies| (proxies, k))
        });
        let mut scores = vec![0.0; self.pattern.units(self.keys)];
        for (proxies, k) in lines.skip(line).take(1) {
            for query in proxies.chunks(self.rank) {
                let masses = reference::softmax(query, k, &weight);
                for (row, mass) in masses.into_iter().enumerate() {
                    scores[row / self.rows_per_unit()] += mass / (proxies.len() / self.rank) as f64;
                }
            }
        }
        scores
    }

    /// Checks the selection alone.
    pub fn check_top_k(&self, device: &Device, path: KernelPath) -> Verdict {
        let [q, k] = self.rows().map(|rows| rounded(rows, path.dtype()));
        self.check_selection(&q, &k, device, path.dtype())?;
        Ok(format!("exact in {CHECKED_LINES} lines"))
    }

    fn check_selection(
        &self,
        q: &[f32],
        k: &[f32],
        device: &Device,
        dtype: DType,
    ) -> Result<(), String> {
        let budgets = self.budgets.map(Density::saturating);
        let required = self.required_lists();
        let selection = Summary::new(
            self.upload(q, device).cast(dtype),
            self.queries,
            self.runs[0],
        )
        .and_then(|q| {
            select_including(
                &q,
                &Summary::new(self.upload(k, device).cast(dtype), self.keys, self.runs[1])?,
                self.pattern,
                &budgets,
                &required,
            )
        })
        .map_err(|error| error.to_string())?;
        let weight = |row| self.runs[1].min(self.keys - row * self.runs[1]) as f64;
        let lines = selection.to_lists().map_err(|error| error.to_string())?;
        self.check_parts(&selection, &lines)?;
        let checked = lines.iter().enumerate().rev();
        for (line, chosen) in checked.step_by(lines.len().div_ceil(CHECKED_LINES)) {
            let scores = self.exact_scores([q, k], line, weight);
            let wanted = self
                .pattern
                .units_within(budgets[line * HEADS / lines.len()], self.keys);
            if chosen.len() != wanted || chosen.last().is_some_and(|&unit| unit >= scores.len()) {
                return Err(format!(
                    "line {line} has {} units, not {wanted} of {}",
                    chosen.len(),
                    scores.len()
                ));
            }
            let required = &required[line % required.len()];
            let required = &required[..wanted.min(required.len())];
            if let Some(unit) = required.iter().find(|unit| !chosen.contains(unit)) {
                return Err(format!("line {line} lacks its required unit {unit}"));
            }
            // A softmax that is not finite puts its units in no order.
            if scores.iter().any(|score| !score.is_finite()) {
                continue;
            }
            let Some(&weakest) = chosen
                .iter()
                .filter(|unit| !required.contains(unit))
                .rev()
                .min_by(|&&a, &&b| scores[a].total_cmp(&scores[b]))
            else {
                continue;
            };
            let wronged = (0..scores.len())
                .filter(|unit| chosen.binary_search(unit).is_err())
                .find(|&unit| {
                    scores[unit] > scores[weakest] * (1.0 + ROUNDING)
                        || (scores[unit] == scores[weakest] && unit < weakest)
                });
            if let Some(unit) = wronged {
                return Err(format!(
                    "line {line} took unit {weakest} ({}) over {unit} ({})",
                    scores[weakest], scores[unit]
                ));
            }
        }
        Ok(())
    }

    /// Compares the heads' unions, and the last head's part of every third unit, with the `lines`.
    fn check_parts(&self, selection: &Selection, lines: &[Vec<usize>]) -> Result<(), String> {
        let units = self.pattern.units(self.keys);
        let mut unions = vec![vec![false; units]; HEADS];
        for (line, chosen) in lines.iter().enumerate() {
            let union = &mut unions[line * HEADS / lines.len()];
            chosen.iter().for_each(|&unit| union[unit] = true);
        }
        let kept = Vec::from_iter((0..units).step_by(3));
        let keys = kept.len() * self.pattern.unit().keys();
        let expected = lines[lines.len() - lines.len() / HEADS..]
            .iter()
            .map(|chosen| {
                let among = chosen.iter().filter(|&unit| unit % 3 == 0);
                Vec::from_iter(among.map(|unit| unit / 3))
            });
        let part = selection.part(HEADS - 1..HEADS, &kept, keys);
        let part = part.and_then(|it| it.to_lists());
        match (part, selection.unions()) {
            (Err(error), _) | (_, Err(error)) => Err(error.to_string()),
            (Ok(part), Ok(found)) if found == unions && expected.eq(part.clone()) => Ok(()),
            _ => Err("a part or a union of the selection is wrong".into()),
        }
    }

    /// Takes the same rows as plain queries and keys.
    fn check_profile(&self, q: &[f32], k: &[f32], device: &Device, dtype: DType) -> Verdict {
        const MASS: f64 = 0.9;
        let [queries, keys] = [q, k].map(|rows| self.upload(rows, device).cast(dtype));
        let by_key = Case {
            keys: keys.dims()[2],
            runs: [self.runs[0], 1],
            ..*self
        };
        let mass = attention_mass(&queries, &keys, self.proxies(), self.pattern.unit())
            .map_err(|error| error.to_string())?;
        let lines = 0..HEADS * self.pattern.groups(self.queries);
        let exact = lines.flat_map(|line| by_key.exact_scores([q, k], line, |_| 1.0));
        let error = largest_error(&download(mass)?, &Vec::from_iter(exact));
        if error > ROUNDING {
            return Err(format!("the mass on a unit is off by {error:.1e}"));
        }
        let counts = download(
            critical_keys(&queries, &keys, MASS as f32).map_err(|error| error.to_string())?,
        )?;
        for (index, (query, &count)) in q.chunks(self.rank).zip(&counts).enumerate() {
            let head = &k[index * HEADS / counts.len() * k.len() / HEADS..][..k.len() / HEADS];
            let mut masses = reference::softmax(query, head, |_| 1.0);
            masses.sort_unstable_by(|a, b| b.total_cmp(a));
            let held = |count: f64| masses.iter().take(count as usize).sum::<f64>();
            if held(count) < MASS - ROUNDING || held(count - 1.0) > MASS + ROUNDING {
                return Err(format!(
                    "query {index} has {count} critical keys, which hold {}",
                    held(count)
                ));
            }
        }
        Ok(format!("exact; mass within {error:.1e}"))
    }
}

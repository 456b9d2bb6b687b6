//! Attention and its gradients as the textbook writes them. This shares no code with the kernels.

use cubecl::num_traits::Float;

/// One head's inputs, as rows of `width` values.
pub struct Head<'a> {
    pub q: &'a [f32],
    pub k: &'a [f32],
    pub v: &'a [f32],
    pub d_output: &'a [f32],
    pub width: usize,
    /// Whether a query selected a key.
    pub selects: &'a dyn Fn(usize, usize) -> bool,
    pub tail: bool,
}

fn number<T: Float>(x: impl cubecl::num_traits::ToPrimitive) -> T {
    T::from(x).expect("any finite number converts")
}

fn sum<T: Float>(terms: impl Iterator<Item = T>) -> T {
    terms.fold(T::zero(), |sum, term| sum + term)
}

fn add_scaled<T: Float>(total: &mut [T], row: &[T], scale: T) {
    total
        .iter_mut()
        .zip(row)
        .for_each(|(total, &x)| *total = *total + scale * x);
}

/// O, dQ, dK and dV. Sums run in `T`, and each intermediate tensor passes through `store`.
pub fn attention<T: Float>(head: &Head, store: fn(T) -> T) -> [Vec<f64>; 4] {
    let rows = |x: &[f32]| -> Vec<Vec<T>> {
        x.chunks(head.width)
            .map(|row| row.iter().map(|&x| number(x)).collect())
            .collect()
    };
    let zeros = |count: usize| vec![vec![T::zero(); head.width]; count];
    let dot = |a: &[T], b: &[T]| sum(a.iter().zip(b).map(|(&a, &b)| a * b));
    let q = rows(head.q);
    let d_output = rows(head.d_output);
    let mut k = rows(head.k);
    let mut v = rows(head.v);
    let keys = k.len();
    let scale = number::<T>(head.width).sqrt().recip();

    // The tail's means follow the keys.
    let runs: Vec<_> = (0..keys)
        .step_by(64)
        .map(|first| first..keys.min(first + 64))
        .filter(|_| head.tail)
        .collect();
    for x in [&mut k, &mut v] {
        for run in &runs {
            let mean = |column| {
                store(
                    sum(x[run.clone()].iter().map(|row: &Vec<T>| row[column])) / number(run.len()),
                )
            };
            x.push((0..head.width).map(mean).collect());
        }
    }

    let mut output = zeros(q.len());
    let mut dq = zeros(q.len());
    let mut dk = zeros(k.len());
    let mut dv = zeros(k.len());
    for i in 0..q.len() {
        let weights = (0..keys).map(|j| usize::from((head.selects)(i, j)));
        let left_out = runs
            .iter()
            .map(|run| run.clone().filter(|&j| !(head.selects)(i, j)).count());
        let seen: Vec<(usize, usize)> = weights
            .chain(left_out)
            .enumerate()
            .filter(|&(_, weight)| weight > 0)
            .collect();
        let scores: Vec<T> = seen
            .iter()
            .map(|&(j, weight)| store(dot(&q[i], &k[j]) * scale + number::<T>(weight).ln()))
            .collect();
        let top = scores
            .iter()
            .fold(T::neg_infinity(), |top, &score| top.max(score));
        let total = sum(scores.iter().map(|&score| (score - top).exp()));
        let p: Vec<T> = scores
            .iter()
            .map(|&score| store((score - top).exp() / total))
            .collect();
        let dp: Vec<T> = seen
            .iter()
            .map(|&(j, _)| store(dot(&d_output[i], &v[j])))
            .collect();
        let mean_dp = dot(&p, &dp);
        for ((&(j, _), &p), &dp) in seen.iter().zip(&p).zip(&dp) {
            let ds = store(p * (dp - mean_dp)) * scale;
            add_scaled(&mut output[i], &v[j], p);
            add_scaled(&mut dq[i], &k[j], ds);
            add_scaled(&mut dk[j], &q[i], ds);
            add_scaled(&mut dv[j], &d_output[i], p);
        }
    }
    for gradient in [&mut dk, &mut dv] {
        for (run, mean) in runs.iter().zip(gradient.split_off(keys)) {
            gradient[run.clone()]
                .iter_mut()
                .for_each(|row| add_scaled(row, &mean, number::<T>(run.len()).recip()));
        }
    }
    [output, dq, dk, dv].map(|x| x.concat().into_iter().map(|x| number(store(x))).collect())
}

/// The softmax of `query` over `keys`, each counted `weight(index)` times.
pub fn softmax(query: &[f32], keys: &[f32], weight: impl Fn(usize) -> f64) -> Vec<f64> {
    let scale = (query.len() as f64).sqrt();
    let logit = |key: &[f32]| {
        key.iter()
            .zip(query)
            .map(|(&k, &q)| f64::from(k) * f64::from(q))
            .sum::<f64>()
            / scale
    };
    let terms: Vec<f64> = keys
        .chunks(query.len())
        .enumerate()
        .map(|(index, key)| weight(index) * logit(key).exp())
        .collect();
    let total: f64 = terms.iter().sum();
    terms.into_iter().map(|term| term / total).collect()
}

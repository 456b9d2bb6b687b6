//! Cases for the attention kernels.

use std::fmt;

use burn::tensor::{DType, Device, Tensor};
use dsv_compute::check::{Verdict, download, largest_error, normals, rounded, to_bf16, upload};
use dsv_random::Key;
use rayon::prelude::*;

use super::reference;
use crate::{Density, Error, KernelPath, Pattern, Selection, Unit};

/// Heads in every case; each has its own budget.
pub const HEADS: usize = 2;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_dim: usize,
    /// `None` is dense attention.
    pub sparse: Option<(Pattern, [f32; HEADS])>,
    /// The standard deviation of the logits.
    pub logits: f32,
    pub seed: u64,
}

pub fn cases() -> Vec<Case> {
    use Unit::{Key, Tile64, Tile128};
    let dense = |queries, keys, head_dim| Case {
        batch: 1,
        queries,
        keys,
        head_dim,
        sparse: None,
        logits: 1.0,
        seed: 0,
    };
    let sparse = |queries, keys, head_dim, group, unit, tail, budgets| {
        let pattern = Pattern::new(group, unit)
            .expect("a valid group")
            .with_tail(tail);
        Case {
            sparse: Some((pattern, budgets)),
            ..dense(queries, keys, head_dim)
        }
    };
    let cases = [
        sparse(300, 1023, 64, 128, Tile128, true, [0.3, 0.55]),
        sparse(113, 203, 64, 64, Key, false, [0.1, 0.71]),
        dense(113, 203, 64),
        dense(1, 1, 64),
        dense(1, 1023, 128),
        dense(1023, 1, 128),
        Case {
            batch: 2,
            ..dense(512, 512, 128)
        },
        Case {
            logits: 8.0,
            ..dense(1023, 1023, 128)
        },
        sparse(1023, 1023, 128, 128, Tile128, false, [0.3, 1.0]),
        Case {
            batch: 2,
            logits: 8.0,
            ..sparse(1023, 1023, 128, 128, Tile128, true, [0.1, 0.6])
        },
        sparse(1023, 113, 128, 128, Tile128, false, [0.0, 0.0]),
        sparse(113, 1023, 128, 128, Tile128, true, [0.0, 1.0]),
        sparse(130, 9000, 128, 128, Tile128, true, [0.02, 0.2]),
        sparse(1023, 1023, 128, 128, Tile64, true, [0.1, 0.37]),
        sparse(1023, 1023, 128, 128, Key, false, [0.0, 0.37]),
        Case {
            logits: 8.0,
            ..sparse(300, 1023, 128, 128, Key, true, [0.13, 0.9])
        },
        sparse(1, 113, 128, 128, Key, true, [0.0, 0.0]),
        sparse(113, 1023, 64, 64, Tile64, false, [0.0, 0.45]),
        sparse(300, 1023, 96, 128, Tile128, true, [0.3, 0.55]),
        sparse(113, 1023, 96, 32, Key, true, [0.05, 0.33]),
        sparse(113, 300, 20, 32, Tile64, true, [0.2, 0.7]),
        sparse(300, 1023, 256, 128, Tile128, true, [0.3, 0.55]),
        Case {
            logits: 8.0,
            ..sparse(113, 203, 256, 128, Key, false, [0.2, 0.7])
        },
        // So few keys that the backward pass cuts the queries into parts.
        dense(3300, 77, 128),
        Case {
            batch: 2,
            ..dense(2048, 16, 64)
        },
        sparse(300, 1023, 64, 128, Key, true, [0.13, 0.9]),
    ];
    cases
        .into_iter()
        .zip(0..)
        .map(|(case, seed)| Case { seed, ..case })
        .collect()
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "attention {}x{}x{}x{}",
            self.batch * HEADS,
            self.queries,
            self.keys,
            self.head_dim
        )?;
        match self.sparse {
            None => write!(f, ", dense")?,
            Some((pattern, budgets)) => {
                let tail = if pattern.tail() { " and tail" } else { "" };
                write!(
                    f,
                    ", {} by {} at {budgets:?}{tail}",
                    pattern.group(),
                    pattern.unit().keys()
                )?;
            }
        }
        if self.logits != 1.0 {
            write!(f, ", logits x{}", self.logits)?;
        }
        Ok(())
    }
}

impl Case {
    pub fn check(&self, device: &Device, path: KernelPath) -> Verdict {
        let inputs = self.inputs(path.dtype());
        let run = || {
            let selection = self.selection(self.batch, device, |item, head, group| {
                self.units(item, head, group)
            })?;
            differentiate(
                path,
                self.upload(&inputs, device, path.dtype()),
                selection.as_ref(),
            )
        };
        let [results, again] =
            [run(), run()].map(|results| results.map_err(|error| error.to_string()));
        let results = results?;
        let detail = self.judge(results.clone(), &inputs)?;
        // Tensor cores sum dK and dV of single keys atomically, in no fixed order.
        let atomic = path.dtype() == DType::BF16
            && self
                .sparse
                .is_some_and(|(pattern, _)| pattern.unit() == Unit::Key);
        for (first, second) in results
            .into_iter()
            .zip(again?)
            .take(if atomic { 2 } else { 4 })
        {
            if download(first)? != download(second)? {
                return Err("a second run gave other bits".into());
            }
        }
        Ok(detail)
    }

    /// Q, K, V and dO, already rounded to `dtype`.
    pub fn inputs(&self, dtype: DType) -> [Vec<f32>; 4] {
        [0, 1, 2, 3].map(|which| {
            let key = Key::new(self.seed, "check").with(which as u64);
            let values = normals(
                key,
                self.shape(which).iter().product(),
                if which == 0 { self.logits } else { 1.0 },
            );
            rounded(values, dtype)
        })
    }

    pub fn upload(&self, inputs: &[Vec<f32>; 4], device: &Device, dtype: DType) -> [Tensor<4>; 4] {
        [0, 1, 2, 3].map(|which| upload(&inputs[which], self.shape(which), device, dtype))
    }

    /// A random choice of as many units as the head's budget buys.
    pub fn units(&self, item: usize, head: usize, group: usize) -> Vec<usize> {
        let (pattern, budgets) = self.sparse.unwrap_or((Pattern::default(), [1.0; HEADS]));
        let key = Key::new(self.seed, "units")
            .with(item as u64)
            .with(head as u64)
            .with(group as u64);
        let mut units = key.permutation(pattern.units(self.keys));
        units.truncate(pattern.units_within(Density::saturating(budgets[head]), self.keys));
        units
    }

    pub fn selection(
        &self,
        batch: usize,
        device: &Device,
        units: impl FnMut(usize, usize, usize) -> Vec<usize>,
    ) -> Result<Option<Selection>, Error> {
        let sizes = [batch, HEADS, self.queries, self.keys];
        self.sparse
            .map(|(pattern, _)| Selection::from_lists(pattern, sizes, device, units))
            .transpose()
    }

    /// Compares O, dQ, dK and dV with the reference.
    pub fn judge(&self, results: [Tensor<4>; 4], inputs: &[Vec<f32>; 4]) -> Verdict {
        let (store, floor): (fn(f32) -> f32, f64) = if results[0].dtype() == DType::BF16 {
            (to_bf16, 1e-4)
        } else {
            (|x| x, 1e-5)
        };
        // With one key the plain dK is exactly 0, while a kernel sums a rounding error a query.
        let floor = floor * (self.queries as f64 / self.keys as f64).max(1.0).sqrt();
        let (exact, plain) = rayon::join(
            || self.reference::<f64>(inputs, |x| x),
            || self.reference(inputs, store),
        );
        let mut passed = true;
        let mut detail = String::from("error / bound:");
        for (which, (name, result)) in ["O", "dQ", "dK", "dV"].into_iter().zip(results).enumerate()
        {
            let error = largest_error(&download(result)?, &exact[which]);
            let bound = 2.0 * largest_error(&plain[which], &exact[which]) + floor;
            passed &= error <= bound && bound.is_finite();
            detail += &format!(" {name} {:.2}", error / bound);
        }
        if passed { Ok(detail) } else { Err(detail) }
    }

    fn shape(&self, which: usize) -> [usize; 4] {
        let tokens = [self.queries, self.keys, self.keys, self.queries][which];
        [self.batch, HEADS, tokens, self.head_dim]
    }

    fn reference<T: cubecl::num_traits::Float>(
        &self,
        inputs: &[Vec<f32>; 4],
        store: fn(T) -> T,
    ) -> [Vec<f64>; 4] {
        let count = self.batch * HEADS;
        let pattern = self.sparse.map(|(pattern, _)| pattern).unwrap_or_default();
        let of_head = |index: usize| {
            let mut mask =
                vec![vec![false; pattern.units(self.keys)]; pattern.groups(self.queries)];
            for (group, row) in mask.iter_mut().enumerate() {
                self.units(index / HEADS, index % HEADS, group)
                    .into_iter()
                    .for_each(|unit| row[unit] = true);
            }
            let [q, k, v, d_output] = inputs
                .each_ref()
                .map(|x| &x[index * x.len() / count..][..x.len() / count]);
            let selects = &|query: usize, key: usize| {
                mask[query / pattern.group()][key / pattern.unit().keys()]
            };
            reference::attention(
                &reference::Head {
                    q,
                    k,
                    v,
                    d_output,
                    width: self.head_dim,
                    selects,
                    tail: pattern.tail(),
                },
                store,
            )
        };
        let heads: Vec<_> = (0..count).into_par_iter().map(of_head).collect();
        [0, 1, 2, 3].map(|which| {
            heads
                .iter()
                .flat_map(|head| head[which].iter().copied())
                .collect()
        })
    }
}

/// O, dQ, dK and dV from Q, K, V and dO, through Burn's autodiff.
pub fn differentiate(
    path: KernelPath,
    [q, k, v, d_output]: [Tensor<4>; 4],
    selection: Option<&Selection>,
) -> Result<[Tensor<4>; 4], Error> {
    let [q, k, v] = [q, k, v].map(|x| x.autodiff().require_grad());
    let output = path.attention(q.clone(), k.clone(), v.clone(), selection)?;
    // Burn starts the backward pass from ones, so the product needs no sum.
    let mut gradients = (output.clone() * d_output.autodiff()).backward();
    let [dq, dk, dv] = [q, k, v].map(|x| x.grad_remove(&mut gradients).expect("a tracked input"));
    Ok([output.inner(), dq, dk, dv])
}

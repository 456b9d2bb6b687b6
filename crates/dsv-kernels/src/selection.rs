//! Which keys each group of queries attends to.

use std::ops::Range;

use burn::backend::Dispatch;
use burn::tensor::{DType, Device, Int, Tensor, TensorData};
use dsv_compute::INDEX_LIMIT;

use crate::backend::Kernels;
use crate::problem::{Part, Totals};
use crate::{Density, Error, Pattern};

/// For each batch item, head and query group, the units of keys that it attends to. It is held on
/// the device as one bit a unit.
#[derive(Clone, Debug)]
pub struct Selection {
    /// `[batch * heads * groups * words]`; bits past the last unit are zero.
    pub(crate) bits: Tensor<1, Int>,
    pub(crate) pattern: Pattern,
    /// `[batch, heads, queries, keys]`
    pub(crate) sizes: [usize; 4],
    pub(crate) totals: Totals,
}

impl Selection {
    /// Builds a selection for `[batch, heads, queries, keys]`. `units(item, head, group)` lists a
    /// group's units in any order; a repeat counts once.
    pub fn from_lists(
        pattern: Pattern,
        sizes: [usize; 4],
        device: &Device,
        mut units: impl FnMut(usize, usize, usize) -> Vec<usize>,
    ) -> Result<Self, Error> {
        let [_, heads, queries, keys] = sizes;
        let groups = pattern.groups(queries);
        let words = pattern.words(keys);
        let available = pattern.units(keys);
        let mut bits = vec![0i32; bitmap_words(pattern, sizes)?];
        let mut totals = Totals::default();
        for (line, bitmap) in bits.chunks_mut(words).enumerate() {
            for unit in units(line / groups / heads, line / groups % heads, line % groups) {
                if unit >= available {
                    return Err(Error::Shape(format!(
                        "unit {unit} was selected, but {keys} keys make only {available} units"
                    )));
                }
                bitmap[unit / 32] |= 1 << (unit % 32);
            }
            let count = bitmap.iter().map(|word| word.count_ones() as usize).sum();
            totals.entries += count;
            totals.widest = totals.widest.max(count);
        }
        let len = bits.len();
        let device = device.clone().without_autodiff();
        let bits = Tensor::from_data(TensorData::new(bits, [len]), (&device, DType::I32));
        Ok(Self {
            bits,
            pattern,
            sizes,
            totals,
        })
    }

    /// Reads the selection back: each group's units in ascending order, by batch item, then head,
    /// then group.
    pub fn to_lists(&self) -> Result<Vec<Vec<usize>>, Error> {
        let words = read(&self.bits)?;
        let lines = words.chunks(self.pattern.words(self.sizes[3]));
        Ok(lines.map(|line| set_bits(line).collect()).collect())
    }

    /// What some `heads` selected among a shorter sequence of `keys`, whose units are these
    /// distinct `units` of the whole. Nothing is read back, so the result's [`density`](Self::density) is a bound.
    pub fn part(&self, heads: Range<usize>, units: &[usize], keys: usize) -> Result<Self, Error> {
        let (pattern, [batch, all_heads, queries, all_keys]) = (self.pattern, self.sizes);
        let sizes = [batch, heads.len(), queries, keys];
        let words = pattern.words(keys);
        let lines = bitmap_words(pattern, sizes)? / words;
        let mut free = vec![true; pattern.units(all_keys)];
        let distinct = units
            .iter()
            .all(|&unit| free.get_mut(unit).is_some_and(std::mem::take));
        if heads.end > all_heads || units.len() != pattern.units(keys) || !distinct {
            return Err(Error::Shape(format!(
                "heads {heads:?} and {} units of {keys} keys are no part of a selection for {:?}",
                units.len(),
                self.sizes
            )));
        }
        let groups = pattern.groups(queries);
        let part = Part {
            item_lines: all_heads * groups,
            first_line: heads.start * groups,
            kept_lines: heads.len() * groups,
            lines,
            words: [pattern.words(all_keys), words],
            units: units.iter().map(|&unit| unit as u32).collect(),
        };
        let widest = self.totals.widest.min(units.len());
        let entries = self.totals.entries.min(lines * widest);
        let bits = <Dispatch as Kernels>::part_of(self.bits.clone().into_dispatch(), part);
        Ok(Self {
            bits: Tensor::from_dispatch(bits),
            pattern,
            sizes,
            totals: Totals { entries, widest },
        })
    }

    /// For each head of each batch item, whether any group selected each unit. Only that is read back.
    pub fn unions(&self) -> Result<Vec<Vec<bool>>, Error> {
        let [batch, heads, _, keys] = self.sizes;
        let words = self.pattern.words(keys);
        let bits = self.bits.clone().into_dispatch();
        let unions = <Dispatch as Kernels>::unions(bits, batch * heads, words);
        let flags = |line: &[i32]| {
            let units = 0..self.pattern.units(keys);
            units
                .map(|at| line[at / 32] >> (at % 32) & 1 == 1)
                .collect()
        };
        Ok(read(&Tensor::from_dispatch(unions))?
            .chunks(words)
            .map(flags)
            .collect())
    }

    /// The selection's grain.
    pub fn pattern(&self) -> Pattern {
        self.pattern
    }

    /// The mean share of units selected, plus the tail's share.
    pub fn density(&self) -> Density {
        let [batch, heads, queries, keys] = self.sizes;
        let all = batch * heads * self.pattern.groups(queries) * self.pattern.units(keys);
        Density::saturating(
            (self.totals.entries as f64 / all as f64) as f32 + self.pattern.tail_density(),
        )
    }
}

fn read(bits: &Tensor<1, Int>) -> Result<Vec<i32>, Error> {
    bits.try_to_vec_as()
        .map_err(|error| Error::Device(error.to_string()))
}

/// The length of the bitmap for `[batch, heads, queries, keys]`, if the kernels can index it.
pub(crate) fn bitmap_words(pattern: Pattern, sizes: [usize; 4]) -> Result<usize, Error> {
    let [batch, heads, queries, keys] = sizes;
    if sizes.contains(&0) {
        return Err(Error::Shape(format!(
            "[batch, heads, queries, keys] = {sizes:?} has an empty axis"
        )));
    }
    let factors = [batch, heads, pattern.groups(queries), pattern.words(keys)];
    let words = factors.into_iter().fold(1, usize::saturating_mul);
    Error::at_most(
        "the number of words in the selection's bitmap",
        words,
        INDEX_LIMIT,
    )?;
    Ok(words)
}

/// The positions of the ones in a bitmap, in ascending order.
pub(crate) fn set_bits(words: &[i32]) -> impl Iterator<Item = usize> + '_ {
    words.iter().enumerate().flat_map(|(index, &word)| {
        let nonzero = |rest: u32| (rest != 0).then_some(rest);
        std::iter::successors(nonzero(word as u32), move |rest| nonzero(rest & (rest - 1)))
            .map(move |rest| 32 * index + rest.trailing_zeros() as usize)
    })
}

//! Gathers the shards of many parameters as one buffer, in one collective.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Tensor};
use dsv_comm::{Error, Group};
use dsv_layers::{deinterleave, interleave};

/// So many bf16 values add up to an f32 exactly.
const TERMS: usize = 3;

/// A rank's part of one parameter, padded to the length of every other rank's.
pub(crate) struct Shard {
    pub values: Tensor<1>,
    /// The values of the whole.
    pub len: usize,
    /// Whether it is rounded to the buffer's type. Otherwise it is f32, and arrives exactly.
    pub rounded: bool,
}

/// Lists the number of values of each parameter of a skeleton, and whether it is a matrix.
pub(crate) fn sizes(module: &impl Module) -> Vec<(usize, bool)> {
    struct Sizes(Vec<(usize, bool)>);

    impl ModuleVisitor for Sizes {
        fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
            self.0.push((param.lazy_shape().num_elements(), D == 2));
        }
    }
    let mut sizes = Sizes(Vec::new());
    module.visit(&mut sizes);
    sizes.0
}

/// This rank's part of `values`.
pub(crate) fn own_part<T: Copy + Default>(values: &[T], group: &Group) -> Vec<T> {
    let each = values.len().div_ceil(group.ranks());
    let mut own = values
        .chunks(each)
        .nth(group.rank())
        .unwrap_or_default()
        .to_vec();
    own.resize(each, T::default());
    own
}

/// Begins to gather `shards`, which have one type, in a buffer of f32 or bf16. The result waits for
/// the whole parameters.
pub(crate) fn gather(
    group: &Group,
    shards: Vec<Shard>,
    dtype: DType,
) -> Result<impl FnOnce() -> Result<Vec<Tensor<1>>, Error> + use<>, Error> {
    let ranks = group.ranks();
    let (mut parts, mut exact, mut places) = (Vec::new(), Vec::new(), Vec::new());
    for shard in shards {
        let is_exact = !shard.rounded && dtype != DType::F32;
        places.push((is_exact, shard.len));
        match is_exact {
            true => exact.push(shard.values),
            false => parts.push(shard.values),
        }
    }
    let padded = |all: &[Tensor<1>]| Vec::from_iter(all.iter().map(|it| it.dims()[0] * ranks));
    let (rounded, exact_lens) = (parts.len(), padded(&exact));
    if !exact.is_empty() {
        // Each term is what rounding left of the one before.
        parts.push(interleave(exact, 1, DType::F32));
        for _ in 1..TERMS {
            let rest = parts[parts.len() - 1].clone();
            parts.push(rest.clone() - rest.cast(dtype).cast(DType::F32));
        }
    }
    let lens = padded(&parts);
    let pending = (!parts.is_empty()).then(|| group.start_all_gather(interleave(parts, 1, dtype)));
    let pending = pending.transpose()?;
    Ok(move || {
        let Some(pending) = pending else {
            return Ok(Vec::new());
        };
        let mut wholes = deinterleave(pending.wait()?, ranks, &lens);
        let terms = wholes.drain(rounded..).map(|it| it.cast(DType::F32));
        let sum = terms.reduce(Tensor::add);
        let rows = sum.map(|sum| deinterleave(vec![sum], ranks, &exact_lens));
        let mut kinds = [wholes, rows.unwrap_or_default()].map(Vec::into_iter);
        let whole = |(is_exact, len): (bool, usize)| {
            let padded = kinds[usize::from(is_exact)].next();
            padded.expect("one for each shard").narrow(0, 0, len)
        };
        Ok(places.into_iter().map(whole).collect())
    })
}

#[cfg(test)]
mod tests {
    use burn::tensor::Device;
    use dsv_comm::{Timeouts, World};
    use half::bf16;

    use super::*;

    #[test]
    fn one_bf16_buffer_rounds_matrices_and_keeps_every_bit_of_the_rest() {
        let values = |len: usize| {
            Vec::from_iter((1..=len).map(|at| (at as f32).sin() / 7_f32.powi(at as i32 % 9)))
        };
        let parameters = [(5, false), (64, true), (1, false), (10, true), (33, false)];
        let rank = move |world: World| {
            let shards = parameters.map(|(len, rounded)| Shard {
                values: Tensor::from_floats(&own_part(&values(len), &world)[..], &Device::flex()),
                len,
                rounded,
            });
            let found = gather(&world, shards.into(), DType::BF16).unwrap()().unwrap();
            assert_eq!(world.counts().collectives, 1);
            for (found, (len, rounded)) in found.into_iter().zip(parameters) {
                let expected = values(len).into_iter().map(|it| {
                    if rounded {
                        bf16::from_f32(it).to_f32()
                    } else {
                        it
                    }
                });
                assert_eq!(
                    found.try_into_vec_as::<f32>().unwrap(),
                    Vec::from_iter(expected)
                );
            }
        };
        let worlds = World::threads(3, Timeouts::default()).unwrap().into_iter();
        let threads = Vec::from_iter(worlds.map(|world| std::thread::spawn(move || rank(world))));
        threads.into_iter().for_each(|it| it.join().unwrap());
    }
}

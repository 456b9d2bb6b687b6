//! Gathers the shards of many parameters as one buffer, in one collective.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{DType, Tensor};
use dsv_comm::{Error, Group};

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

/// Begins to gather `shards` in a buffer of f32 or bf16. The result waits for the whole parameters.
pub(crate) fn gather(
    group: &Group,
    shards: Vec<Shard>,
    dtype: DType,
) -> Result<impl FnOnce() -> Result<Vec<Tensor<1>>, Error> + use<>, Error> {
    let ranks = group.ranks();
    let (mut parts, mut exact, mut places) = (Vec::new(), Vec::new(), Vec::new());
    // The values so far of each kind: rounded, and exact.
    let mut ends = [0, 0];
    for Shard {
        values,
        len,
        rounded,
    } in shards
    {
        let kind = usize::from(!rounded && dtype != DType::F32);
        places.push((kind, ends[kind], len));
        ends[kind] += values.dims()[0];
        match kind {
            0 => parts.push(values.cast(dtype)),
            _ => exact.push(values),
        }
    }
    if !exact.is_empty() {
        let mut rest = Tensor::cat(exact, 0);
        for _ in 0..TERMS {
            let term = rest.clone().cast(dtype);
            rest = rest - term.clone().cast(DType::F32);
            parts.push(term);
        }
    }
    let pending = (!parts.is_empty()).then(|| group.start_all_gather(Tensor::cat(parts, 0)));
    let pending = pending.transpose()?;
    Ok(move || {
        let Some(pending) = pending else {
            return Ok(Vec::new());
        };
        let rows = pending.wait()?.reshape([ranks, ends[0] + TERMS * ends[1]]);
        let term = |at: usize| {
            rows.clone()
                .narrow(1, ends[0] + at * ends[1], ends[1])
                .cast(DType::F32)
        };
        let exact = (0..TERMS)
            .filter(|_| ends[1] > 0)
            .map(term)
            .reduce(Tensor::add);
        let kinds = Vec::from_iter([rows].into_iter().chain(exact));
        let whole = |(kind, start, len): (usize, usize, usize)| {
            let each = len.div_ceil(ranks);
            let padded = kinds[kind]
                .clone()
                .narrow(1, start, each)
                .reshape([ranks * each]);
            padded.narrow(0, 0, len)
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

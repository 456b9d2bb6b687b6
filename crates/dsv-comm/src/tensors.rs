//! Small operations on tensors outside autodiff. Burn's tensors are never empty here: `None` is.

use burn::tensor::{DType, Device, Int, Tensor, TensorData};

/// A device and a type.
#[derive(Clone, Debug)]
pub(crate) struct Form {
    pub device: Device,
    pub dtype: DType,
}

impl Form {
    pub fn of<const D: usize>(x: &Tensor<D>) -> Self {
        Self {
            device: x.device().without_autodiff(),
            dtype: x.dtype(),
        }
    }

    pub fn options(&self) -> (&Device, DType) {
        (&self.device, self.dtype)
    }
}

pub(crate) fn indices(values: Vec<i32>, device: &Device) -> Option<Tensor<1, Int>> {
    let len = values.len();
    (len > 0).then(|| Tensor::from_data(TensorData::new(values, [len]), (device, DType::I32)))
}

/// The entries of `x` along `axis`, in the order of a permutation.
pub(crate) fn permute(x: Tensor<4>, axis: usize, order: &[usize]) -> Tensor<4> {
    if order.is_sorted() {
        return x;
    }
    let order = indices(order.iter().map(|&at| at as i32).collect(), &x.device());
    x.select(axis, order.expect("an empty order is sorted"))
}

pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    for (to, &from) in order.iter().enumerate() {
        inverse[from] = to;
    }
    inverse
}

/// Cuts `x` along `axis` into parts of these `sizes`.
pub(crate) fn cut<const D: usize>(
    x: Option<&Tensor<D>>,
    axis: usize,
    sizes: &[usize],
) -> Vec<Option<Tensor<D>>> {
    let mut end = 0;
    let part = |&size: &usize| {
        end += size;
        let x = x.filter(|_| size > 0)?;
        Some(x.clone().narrow(axis, end - size, size))
    };
    sizes.iter().map(part).collect()
}

pub(crate) fn concatenate<const D: usize>(
    parts: Vec<Option<Tensor<D>>>,
    axis: usize,
) -> Option<Tensor<D>> {
    let mut parts: Vec<_> = parts.into_iter().flatten().collect();
    match parts.len() {
        0 | 1 => parts.pop(),
        _ => Some(Tensor::cat(parts, axis)),
    }
}

/// `N` equal parts along `axis`.
pub(crate) fn divide<const N: usize>(x: Tensor<4>, axis: usize) -> [Tensor<4>; N] {
    let size = x.dims()[axis] / N;
    std::array::from_fn(|part| x.clone().narrow(axis, part * size, size))
}

/// Adds in f32, in the order given, and returns the type of the parts. There is at least one.
pub(crate) fn total<const D: usize>(parts: Vec<Tensor<D>>) -> Tensor<D> {
    let dtype = parts[0].dtype();
    let parts = parts.into_iter().map(|part| part.cast(DType::F32));
    parts.reduce(Tensor::add).expect("a part").cast(dtype)
}

/// `shape` with another size along `axis`.
pub(crate) fn resized<const D: usize>(
    mut shape: [usize; D],
    axis: usize,
    size: usize,
) -> [usize; D] {
    shape[axis] = size;
    shape
}

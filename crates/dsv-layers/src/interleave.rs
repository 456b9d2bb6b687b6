//! Many tensors as one buffer with a row for each rank, which is how they travel in one collective.

use burn::tensor::{DType, Tensor};
use dsv_compute::{INDEX_LIMIT, from_primitive};

use crate::adamw::{tensors, to_read};
use crate::gpu::interleave as kernels;
use crate::path::on_gpu;

fn takes(x: &Tensor<1>, dtypes: [DType; 2], values: usize) -> bool {
    let known = |dtype: &DType| [DType::F32, DType::BF16].contains(dtype);
    on_gpu(x) && dtypes.iter().all(known) && values as u64 <= INDEX_LIMIT / 2
}

#[track_caller]
fn assert_even(lens: &[usize], rows: usize) {
    let even = lens.iter().all(|&len| len > 0 && len.is_multiple_of(rows));
    assert!(even, "{lens:?} do not split into {rows} rows");
}

/// Cuts each of the `parts` into so many equal `rows`, and lays their first rows end to end, then
/// their second ones, and so on, in `dtype`. There is at least one part, and all have one type.
pub fn interleave(parts: Vec<Tensor<1>>, rows: usize, dtype: DType) -> Tensor<1> {
    let lens = Vec::from_iter(parts.iter().map(|it| it.dims()[0]));
    assert_even(&lens, rows);
    let given = parts[0].dtype();
    assert!(parts.iter().all(|it| it.dtype() == given), "the types");
    if takes(&parts[0], [given, dtype], lens.iter().sum()) {
        return from_primitive(kernels::interleave(&to_read(parts), rows, dtype));
    }
    let cut = |part: Tensor<1>| part.cast(dtype).reshape([rows as i64, -1]);
    Tensor::cat(parts.into_iter().map(cut).collect(), 1).reshape([-1])
}

/// Undoes [`interleave`] for parts of these `lens`, which keep the buffer's type. The buffer is given
/// as `pieces` of equally many rows.
pub fn deinterleave(pieces: Vec<Tensor<1>>, rows: usize, lens: &[usize]) -> Vec<Tensor<1>> {
    assert_even(lens, rows);
    assert_even(&[rows], pieces.len());
    let (values, dtype) = (lens.iter().sum(), pieces[0].dtype());
    let fits = |it: &Tensor<1>| it.dims() == [values / pieces.len()] && it.dtype() == dtype;
    assert!(pieces.iter().all(fits), "the pieces' lengths and types");
    if takes(&pieces[0], [dtype; 2], values) {
        return tensors(kernels::deinterleave(&to_read(pieces), rows, lens));
    }
    let widths = lens.iter().map(|len| len / rows).collect();
    let parts = Tensor::cat(pieces, 0)
        .reshape([rows, values / rows])
        .split_with_sizes(widths, 1);
    parts.into_iter().map(|it| it.reshape([-1])).collect()
}

#[cfg(test)]
mod tests {
    use burn::tensor::{Device, TensorData};

    use super::*;
    use crate::devices;

    #[test]
    fn rows_are_interleaved_and_come_back() {
        let devices = [Some(Device::flex()), devices::wgpu(), devices::cuda()];
        // More parts than one launch takes, in whole vectors and not.
        let shapes = [(1, 8), (3, 8), (2, 1), (4, 3)];
        for (device, (rows, unit)) in devices
            .iter()
            .flatten()
            .flat_map(|it| shapes.map(|shape| (it, shape)))
        {
            let widths = Vec::from_iter((0..19).map(|part| unit * (1 + part * part * 7 % 300)));
            let value = |part: usize, at: usize| (part * 100_000 + at) as f32;
            let values =
                |part: usize| Vec::from_iter((0..rows * widths[part]).map(|at| value(part, at)));
            let parts = (0..widths.len()).map(|part| {
                let shape = [rows * widths[part]];
                Tensor::from_data(TensorData::new(values(part), shape), device)
            });
            let buffer = interleave(parts.collect(), rows, DType::F32);
            let mut expected = Vec::new();
            for row in 0..rows {
                for (part, &width) in widths.iter().enumerate() {
                    expected.extend((0..width).map(|at| value(part, row * width + at)));
                }
            }
            assert_eq!(buffer.clone().try_into_vec_as::<f32>().unwrap(), expected);
            let lens = Vec::from_iter(widths.iter().map(|width| rows * width));
            for pieces in (1..=rows).filter(|pieces| rows % pieces == 0) {
                let found = deinterleave(buffer.clone().chunk(pieces, 0), rows, &lens);
                for (part, found) in found.into_iter().enumerate() {
                    assert_eq!(found.try_into_vec_as::<f32>().unwrap(), values(part));
                }
            }
        }
    }
}

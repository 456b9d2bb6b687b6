//! The kernels that pack many tensors into a buffer of rows, and unpack them.

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, empty, launch, len, list, with_float};

use super::lists::{grid, longest, start, stride};

/// The values in a vector, and for each launch its parts with the vectors of the parts before them.
fn launches(parts: &[CubeTensor], rows: usize) -> (usize, Vec<(&[CubeTensor], usize)>) {
    let fits = |lanes: &usize| {
        parts
            .iter()
            .all(|it| (len(it) / rows).is_multiple_of(*lanes))
    };
    let widest = 16 / parts[0].dtype.size();
    let lanes = [widest, 4].into_iter().find(fits).unwrap_or(1);
    let mut end = 0;
    let chunks = parts.chunks(longest(&parts[0].client, 1)).map(|chunk| {
        let first = end;
        end += chunk.iter().map(len).sum::<usize>() / lanes;
        (chunk, first)
    });
    (lanes, chunks.collect())
}

pub fn interleave(parts: &[CubeTensor], rows: usize, dtype: DType) -> CubeTensor {
    let out = empty(&parts[0], [parts.iter().map(len).sum::<usize>()], dtype);
    let (lanes, launches) = launches(parts, rows);
    for (parts, first) in launches {
        with_float!(I of parts[0], with_float!(O of out, launch!(
            pack_rows::<I, O>,
            &out.client,
            grid(parts, lanes),
            CUBE,
            lanes,
            list(parts),
            buffer(&out),
            first,
            rows
        )));
    }
    out
}

pub fn deinterleave(pieces: &[CubeTensor], rows: usize, lens: &[usize]) -> Vec<CubeTensor> {
    let like = &pieces[0];
    let parts = Vec::from_iter(lens.iter().map(|&len| empty(like, [len], like.dtype)));
    let (lanes, launches) = launches(&parts, rows);
    let held = rows / pieces.len();
    for (at, packed) in pieces.iter().enumerate() {
        for &(parts, first) in &launches {
            with_float!(F of packed, launch!(
                unpack_rows::<F>,
                &packed.client,
                grid(parts, lanes * pieces.len()),
                CUBE,
                lanes,
                buffer(packed),
                list(parts),
                first,
                rows,
                at * held,
                held
            ));
        }
    }
    parts
}

#[cube(launch_unchecked)]
fn pack_rows<I: Float, O: Float, N: Size>(
    parts: &Sequence<Box<[Vector<I, N>]>>,
    packed: &mut [Vector<O, N>],
    first: usize,
    rows: usize,
) {
    // Every cube passes all parts, so it divides only for its own.
    let mut before = first;
    #[unroll]
    for i in 0..parts.len() {
        let part = parts.index(i);
        if CUBE_POS_Y as usize == i && start() < part.len() {
            let row = packed.len() / rows;
            let column = before / rows;
            let width = part.len() / rows;
            for at in range_stepped(start(), part.len(), stride()) {
                packed[at / width * row + column + at % width] = Vector::cast_from(part[at]);
            }
        }
        before += part.len();
    }
}

/// Of all the `rows`, `packed` has so many `held` ones from `first_row` on.
#[cube(launch_unchecked)]
fn unpack_rows<F: Float, N: Size>(
    packed: &[Vector<F, N>],
    parts: &mut Sequence<Box<[Vector<F, N>]>>,
    first: usize,
    rows: usize,
    first_row: usize,
    held: usize,
) {
    let mut before = first;
    #[unroll]
    for i in 0..parts.len() {
        let vectors = parts.index(i).len();
        if CUBE_POS_Y as usize == i && start() < vectors {
            let row = packed.len() / held;
            let column = before / rows;
            let width = vectors / rows;
            for at in range_stepped(start(), held * width, stride()) {
                let vector = packed[at / width * row + column + at % width];
                parts.index_mut(i)[first_row * width + at] = vector;
            }
        }
        before += vectors;
    }
}

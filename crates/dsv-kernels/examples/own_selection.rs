//! Sparse attention on keys that you choose: here a sliding window, and a first tile that every
//! query sees.

use burn::tensor::{Device, Distribution, Tensor};
use dsv_kernels::{Error, Pattern, Selection, Unit, attention};

const HEADS: usize = 4;
const TOKENS: usize = 2048;
const TILE: usize = 128;

fn main() -> Result<(), Error> {
    let device = Device::flex().autodiff();
    let [q, k, v] = [(); 3].map(|()| {
        let shape = [1, HEADS, TOKENS, 64];
        Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), &device).require_grad()
    });

    let pattern = Pattern::new(TILE, Unit::Tile128)?;
    let tiles = |_item, _head, group: usize| vec![0, group.saturating_sub(1), group];
    let selection = Selection::from_lists(pattern, [1, HEADS, TOKENS, TOKENS], &device, tiles)?;
    let output = attention(q, k, v.clone(), Some(&selection))?;
    println!("density {:.3}", selection.density().get());

    // The gradient of group 5's output reaches only the tiles that it selected.
    let gradients = output.narrow(2, 5 * TILE, TILE).sum().backward();
    let dv = v.grad(&gradients).expect("the values are tracked").abs();
    let size = |tile| {
        dv.clone()
            .narrow(2, tile * TILE, TILE)
            .sum()
            .into_scalar::<f32>()
    };
    let reached: Vec<_> = (0..TOKENS / TILE)
        .filter(|&tile| size(tile) > 0.0)
        .collect();
    println!("group 5 attends to tiles {reached:?}");
    assert_eq!(reached, [0, 4, 5]);
    Ok(())
}

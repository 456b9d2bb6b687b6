//! The transport alone: three processes sum a tensor, then swap tokens for heads. Start it once, and
//! it starts the other ranks; under a launcher such as `torchrun`, each joins the others.

use std::error::Error;
use std::process::Command;

use burn::tensor::{Device, Tensor};
use dsv_comm::{Launch, Timeouts, World};

fn main() -> Result<(), Box<dyn Error>> {
    let program = std::env::current_exe()?;
    let world = match Launch::from_environment()? {
        Some(launch) => World::join(&launch, Timeouts::default())?,
        None => World::spawn(3, Timeouts::default(), |_rank| Command::new(&program))?,
    };
    let (rank, ranks, device) = (world.rank(), world.ranks(), Device::flex());

    let sum = world.all_reduce(Tensor::<1>::full([1], rank as f32 + 1.0, &device))?;
    let sum: f32 = sum.into_scalar();
    assert_eq!(sum as usize, ranks * (ranks + 1) / 2);

    // Each rank has 100 tokens of every head, and rank r takes r + 1 whole heads.
    let (heads, tokens): (Vec<usize>, _) = ((1..=ranks).collect(), vec![100; ranks]);
    let mine = Tensor::<4>::ones([1, heads.iter().sum(), 100, 16], &device);
    let shape = world.all_to_all(mine, (1, &heads), (2, &tokens))?.dims();
    assert_eq!(shape, [1, rank + 1, 100 * ranks, 16]);

    println!(
        "rank {rank}: sum {sum}, holds {shape:?}, sent {:?}",
        world.traffic()
    );
    Ok(world.barrier()?)
}

//! Guards against CUDA that does not compile, spills registers or serialises its `wgmma`.

use burn::tensor::{DType, Device, Tensor};

use crate::fake_cuda::{Assembled, assemble};
use crate::{
    Density, KernelPath, Pattern, Summary, Unit, attention_mass, critical_keys, select_including,
};

/// The producer, with its 24 registers, keeps a few words in memory between jobs.
const SPILL_LIMIT: u32 = 32;

/// Selects and attends in both directions. Reading a result fails if a kernel before it did.
fn launch(device: &Device, path: KernelPath, head_dim: usize, pattern: Pattern) {
    let x = Tensor::<4>::zeros([1, 1, 512, head_dim], (device, path.dtype()));
    let run = if pattern.unit() == Unit::Key { 1 } else { 16 };
    let narrow = x.clone().narrow(3, 0, head_dim.min(128));
    let means = |run| Summary::means(&narrow, run)?.map(512, |rows| Ok(rows.cast(path.dtype())));
    let [queries, keys] = [16, run].map(|run| means(run).unwrap());
    let near = vec![vec![0]; 512 / pattern.group()];
    let budgets = [Density::saturating(0.5)];
    for required in [&near[..], &[]] {
        let selection = select_including(&queries, &keys, pattern, &budgets, required).unwrap();
        let [q, k, v] = [(); 3].map(|()| x.clone().autodiff().require_grad());
        let output = path.attention(q.clone(), k.clone(), v, Some(&selection));
        let gradients = output.unwrap().sum().backward();
        let both = q.grad(&gradients).unwrap() + k.grad(&gradients).unwrap();
        both.try_into_data().unwrap();
    }
}

fn launch_all(device: &Device) {
    let fastest = KernelPath::fastest(device);
    for (path, head_dim, group, unit) in [
        (fastest, 128, 128, Unit::Tile128),
        (fastest, 128, 128, Unit::Key),
        (fastest, 128, 64, Unit::Key),
        (fastest, 128, 128, Unit::Tile64),
        (fastest, 64, 64, Unit::Tile64),
        (fastest, 96, 128, Unit::Tile128),
        (fastest, 256, 128, Unit::Tile128),
        (KernelPath::Portable, 64, 128, Unit::Tile128),
    ] {
        let pattern = Pattern::new(group, unit).unwrap().with_tail(true);
        launch(device, path, head_dim, pattern);
    }
    for (dtype, head_dim) in [(DType::F32, 16), (DType::BF16, 128)] {
        let x = Tensor::<4>::zeros([1, 1, 256, head_dim], (device, dtype));
        let mass = attention_mass(&x, &x, 8, Unit::Tile128).unwrap();
        mass.try_into_data().unwrap();
        critical_keys(&x, &x, 0.9).unwrap().try_into_data().unwrap();
    }
}

fn is_slow(kernel: &Assembled) -> bool {
    let (before, _) = kernel.report.split_once(" bytes spill stores").unwrap();
    let spilled: u32 = before.rsplit(' ').next().unwrap().parse().unwrap();
    spilled > SPILL_LIMIT || kernel.report.contains("Performance Loss")
}

#[test]
fn the_generated_cuda_compiles_for_ampere_and_hopper() {
    let cards = [(90, "sm_90a", 227), (80, "sm_80", 163), (86, "sm_86", 99)];
    let Some(mut kernels) = assemble(&cards, launch_all) else {
        return;
    };
    kernels.retain(|kernel| kernel.name.starts_with("hopper"));
    assert!(kernels.len() >= 12, "{kernels:#?}");
    kernels.retain(is_slow);
    assert!(kernels.is_empty(), "{kernels:#?}");
}

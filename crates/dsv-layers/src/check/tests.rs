//! Runs the self-check on each device, and compiles its kernels for CUDA.

use super::*;
use crate::devices::{cuda, wgpu};

fn self_check(device: &Device, dtype: DType, depth: Depth) {
    let mut verdicts = Vec::new();
    run(device, dtype, depth, |name, it| verdicts.push((name, it)));
    let passed = verdicts.iter().all(|(_, verdict)| verdict.is_ok());
    assert!(passed && !verdicts.is_empty(), "{verdicts:#?}");
}

#[test]
fn the_cpu_and_wgpu_pass_the_self_check() {
    for device in wgpu().into_iter().chain([Device::flex()]) {
        self_check(&device, DType::F32, Depth::Full);
    }
}

#[test]
fn cuda_passes_the_self_check() {
    let Some(device) = cuda() else { return };
    for depth in [Depth::Full, Depth::Large] {
        self_check(&device, DType::F32, depth);
        self_check(&device, DType::BF16, depth);
    }
}

#[test]
fn the_generated_cuda_compiles_and_spills_nothing() {
    let launch = |device: &Device| {
        for case in cases([1, 8, 12, 128]) {
            case.run(device, [DType::BF16; 2]).unwrap();
        }
    };
    let cards = [(80, "sm_80", 163), (89, "sm_89", 99)];
    let Some(kernels) = crate::fake_cuda::assemble(&cards, launch) else {
        return;
    };
    assert!(kernels.len() > 20 && kernels.iter().any(|it| it.name.starts_with("write_codes")));
    for kernel in kernels {
        assert!(
            kernel.report.contains(" 0 bytes spill stores"),
            "{}",
            kernel.name
        );
    }
}

/// CUDA pads its buffers and wgpu does not, so this one is padded by hand.
#[test]
fn a_kernel_reads_no_padding() {
    let Some(device) = wgpu() else { return };
    let whole = dsv_compute::primitive(Tensor::<1>::ones([64], &device));
    let padded = burn_cubecl::tensor::CubeTensor::new_contiguous(
        whole.client.clone(),
        whole.device.clone(),
        [12].into(),
        whole.handle.clone(),
        DType::F32,
    );
    let norm = squared_norm(&[dsv_compute::from_primitive(padded)]);
    assert_eq!(download(norm), Ok(vec![12.0]));
}

/// Widths that the kernels do not take fall back to the plain form.
#[test]
fn the_layers_work_at_any_width_and_length() {
    let Some(device) = wgpu() else { return };
    for shape in [[1, 1, 1, 4], [2, 3, 3, 2], [2, 3, 2, 2], [2, 1100, 2, 8]] {
        for case in cases(shape) {
            let verdict = case.check(&device, DType::F32);
            assert!(verdict.is_ok(), "{case}: {verdict:?}");
        }
    }
}

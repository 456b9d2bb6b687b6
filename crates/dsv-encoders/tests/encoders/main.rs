//! The pretrained models against what diffusers and transformers make of the same files, which
//! `tests/fixtures/make_models.py` records.

mod image;
mod mistakes;
mod real_sizes;
#[path = "../../../../tests/support.rs"]
mod support;
mod text;
mod video;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::{env, fs};

use burn::tensor::{Device, DeviceKind};
use dsv_encoders::Error;
use dsv_weights::Error::{Missing, Unreachable};
use dsv_weights::{Place, Weights};
use tempfile::TempDir;

/// Latents are cached, so on no device may their relative error be larger.
const ENCODING: f32 = 3e-4;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/fixtures")
        .join(name)
}

fn place(name: &str) -> Place {
    Place::open(fixture(name)).unwrap()
}

fn case(name: &str) -> Weights {
    Weights::open(&fixture(&format!("cases/{name}.safetensors"))).unwrap()
}

/// A case's pixels, and their `[frames, height, width]`.
fn pixels(case: &Weights) -> (Vec<u8>, [usize; 3]) {
    let rgb = case.read("rgb").unwrap();
    (
        rgb.values.iter().map(|&value| value as u8).collect(),
        rgb.shape[..3].try_into().unwrap(),
    )
}

/// A copy of a fixture's files, to be changed.
fn copy(name: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

fn configured(name: &str, key: &str, value: serde_json::Value) -> TempDir {
    let (folder, mut config) = (
        copy(name),
        place(name)
            .json::<serde_json::Value>("config.json")
            .unwrap(),
    );
    config[key] = value;
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// Says so past the harness's capture, or fails if the variable `required` is set.
fn skip(why: &str, required: &str) {
    assert!(
        env::var_os(required).is_none(),
        "{why}, and {required} is set"
    );
    let thread = std::thread::current();
    let _ = writeln!(
        std::io::stderr(),
        "SKIPPED {}: {why}",
        thread.name().unwrap_or("a test")
    );
}

/// The CPU and each kind of GPU that is present, with the relative error that it may have.
fn devices() -> Vec<(Device, f32)> {
    let mut devices = vec![(Device::flex(), 1e-4)];
    match cubecl::Device::wgpu(cubecl::wgpu::WgpuDeviceKind::DefaultDevice) {
        Ok(_) => devices.push((Device::wgpu(DeviceKind::DefaultDevice), 1e-4)),
        Err(_) => skip("its wgpu part needs an adapter", "DSV_REQUIRE_WGPU"),
    }
    match cubecl::Device::cuda(0) {
        // Decoders compute in bf16 there, and attention over several heads in TF32.
        Ok(_) => devices.push((Device::cuda(0), 5e-2)),
        Err(_) => skip("its CUDA part needs a device", "DSV_REQUIRE_CUDA"),
    }
    devices
}

fn from_hub<M>(id: &str, open: impl FnOnce(&Place) -> Result<M, Error>) -> Option<M> {
    match open(&Place::open(id).unwrap()) {
        Err(Error::Weights(error @ (Missing(_) | Unreachable(_)))) => {
            skip(&error.to_string(), "DSV_TEST_DATA");
            None
        }
        model => Some(model.unwrap()),
    }
}

/// The largest error, as a share of the largest expected value, must be within `tolerance`.
#[track_caller]
fn assert_close(what: &str, found: &[f32], expected: &[f32], tolerance: f32) {
    assert_eq!(found.len(), expected.len(), "{what}");
    let errors = found.iter().zip(expected).map(|(a, b)| (a - b).abs());
    let largest = expected
        .iter()
        .map(|value| value.abs())
        .max_by(f32::total_cmp)
        .unwrap();
    let error = errors.max_by(f32::total_cmp).unwrap() / largest;
    println!("{what}: relative error {error:.1e}");
    assert!(error <= tolerance, "{what}: relative error {error:e}");
}

#[track_caller]
fn assert_says<T>(outcome: Result<T, Error>, parts: &[&str]) {
    let message = outcome.err().expect("it should be refused").to_string();
    assert!(!message.contains('\n'), "{message}");
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

//! Guards against features that differ from transformers', in the model or in the resizing before it.

use burn::tensor::Device;
use dsv_encoders::ImageModel;

use crate::{assert_close, case, devices, from_hub, pixels, place};

fn compare(name: &str, model: &ImageModel, device: &Device, tolerance: f32) {
    let case = case(name);
    let ((rgb, size), expected) = (pixels(&case), case.read("features").unwrap());
    assert_eq!(expected.shape, [size[0], model.dim()]);
    assert_close(
        &format!("{name} on {device:?}"),
        &model.features(&rgb, size).unwrap(),
        &expected.values,
        tolerance,
    );
}

#[test]
fn a_random_dinov2_matches_transformers() {
    for (device, tolerance) in devices() {
        compare(
            "dinov2",
            &ImageModel::open(&place("dinov2"), &device).unwrap(),
            &device,
            tolerance,
        );
    }
}

#[test]
fn the_real_dinov2_small_matches_transformers() {
    let device = Device::flex();
    if let Some(model) = from_hub("facebook/dinov2-small", |place| {
        ImageModel::open(place, &device)
    }) {
        compare("dinov2-small", &model, &device, 1e-4);
    }
}

//! Guards against errors that only Wan's real widths show, in kernels that work in vectors and bands.

use std::env;
use std::path::PathBuf;

use dsv_encoders::{Autoencoder, TextEncoder, TextModel, VideoCodec};
use dsv_weights::{Place, Weights};

use crate::{ENCODING, assert_close, devices, pixels, support};

#[test]
fn a_pipeline_of_real_sizes_matches_pytorch() {
    // The CPU has none of those kernels, and wgpu's buffers may be too small for the text encoder.
    if cubecl::Device::cuda(0).is_err() {
        return support::skip("no CUDA device");
    }
    let Some(folder) = env::var_os("DSV_TEST_WAN").map(PathBuf::from) else {
        return support::skip("DSV_TEST_WAN is not set");
    };
    let case = Weights::open(&folder.join("case.safetensors")).unwrap();
    let expected = |name| case.read(name).unwrap().values;
    let (place, (rgb, size)) = (Place::open(&folder).unwrap(), pixels(&case));
    let (device, tolerance) = devices().pop().unwrap();

    let codec = Autoencoder::open(&place, &device).unwrap();
    let decoded = codec.decode_floats(&expected("latent"), size).unwrap();
    assert_close("decoder", &decoded, &expected("decoded"), tolerance);
    let latent = codec.encode(&rgb, size).unwrap();
    assert_close("encoder", &latent, &expected("latent"), ENCODING);

    let model = TextModel::open(&place, 512, &device).unwrap();
    let text = model.encode(case.field("prompt").unwrap()).unwrap();
    assert_close("text encoder", &text, &expected("text"), tolerance);
}

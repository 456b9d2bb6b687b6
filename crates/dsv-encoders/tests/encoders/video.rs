//! Guards against latents that differ from diffusers', or that depend on how a clip is cut.

use std::process::Command;

use burn::tensor::Device;
use dsv_encoders::{Autoencoder, VideoCodec};
use dsv_weights::{FolderWriter, Place, Precision};

use crate::{ENCODING, assert_close, assert_says, case, devices, from_hub, pixels, place, support};

const MODELS: [(&str, &str); 4] = [
    ("tiny", "tiny"),
    ("tiny-bare", "tiny-bare"),
    ("kl", "sd-pipeline"),
    ("wan-vae", "wan-pipeline"),
];

fn compare(name: &str, codec: &Autoencoder, device: &Device, tolerance: f32) {
    let case = case(name);
    let ((rgb, size), latent) = (pixels(&case), case.read("latent").unwrap());
    assert_eq!(codec.latent_shape(size).unwrap()[..], latent.shape);
    let what = |half: &str| format!("{name} on {device:?}, {half}");
    assert_close(
        &what("encoder"),
        &codec.encode(&rgb, size).unwrap(),
        &latent.values,
        tolerance.min(ENCODING),
    );
    let decoded = codec.decode_floats(&latent.values, size).unwrap();
    assert_close(
        &what("decoder"),
        &decoded,
        &case.read("decoded").unwrap().values,
        tolerance,
    );
}

#[test]
fn random_autoencoders_match_diffusers() {
    for (device, tolerance) in devices() {
        for (name, folder) in MODELS {
            compare(
                name,
                &Autoencoder::open(&place(folder), &device).unwrap(),
                &device,
                tolerance,
            );
        }
    }
}

#[test]
fn the_real_sd_vae_matches_diffusers() {
    let device = Device::flex();
    if let Some(codec) = from_hub("stabilityai/sd-vae-ft-mse", |place| {
        Autoencoder::open(place, &device)
    }) {
        compare("sd-vae", &codec, &device, 3e-4);
    }
}

fn compare_pieces(
    folder: &str,
    rgb: &[u8],
    size: [usize; 3],
    pieces: &[usize],
    device: &Device,
    tolerance: f32,
) {
    let open = |piece| {
        Autoencoder::open(&place(folder), device)
            .unwrap()
            .with_piece(piece)
    };
    let whole = open(usize::MAX);
    let latent = whole.encode(rgb, size).unwrap();
    assert_eq!(latent, whole.encode(rgb, size).unwrap());
    let decoded = whole.decode_floats(&latent, size).unwrap();
    for codec in pieces.iter().copied().map(open) {
        assert_close(
            folder,
            &codec.encode(rgb, size).unwrap(),
            &latent,
            tolerance,
        );
        assert_close(
            folder,
            &codec.decode_floats(&latent, size).unwrap(),
            &decoded,
            tolerance,
        );
    }
}

#[test]
fn pieces_agree_with_the_whole() {
    for (name, folder) in MODELS {
        let (rgb, size) = pixels(&case(name));
        compare_pieces(folder, &rgb, size, &[1, 2, 3], &Device::flex(), 1e-5);
    }
    let (rgb, size) = pixels(&case("wan-vae"));
    for (device, tolerance) in devices() {
        compare_pieces("wan-pipeline", &rgb, size, &[1], &device, tolerance);
    }
}

#[test]
fn strips_agree_with_the_whole_picture() {
    for (folder, size) in [
        ("wan-pipeline", [9, 16, 328]),
        ("tiny", [1, 16, 640]),
        ("sd-pipeline", [1, 16, 64]),
    ] {
        let key = dsv_random::Key::new(0, "pixels");
        let rgb = Vec::from_iter(
            (0..3 * size.iter().product::<usize>() as u64).map(|at| key.bits(at) as u8),
        );
        let open = || Autoencoder::open(&place(folder), &Device::flex()).unwrap();
        let latent = open().encode(&rgb, size).unwrap();
        let decoded = open().decode_floats(&latent, size).unwrap();
        for codec in [open().with_strip(3).with_piece(1), open().with_strip(20)] {
            assert_close(folder, &codec.encode(&rgb, size).unwrap(), &latent, 1e-5);
            assert_close(
                folder,
                &codec.decode_floats(&latent, size).unwrap(),
                &decoded,
                1e-5,
            );
        }
    }
}

/// At these sizes the whole clip's attention scores, or its runs of frames, pass the working memory.
#[test]
fn a_layer_that_splits_its_work_gives_the_same_result() {
    for (folder, size) in [
        ("sd-pipeline", [2, 256, 256]),
        ("wan-pipeline", [25, 256, 256]),
    ] {
        let count = 3 * size.iter().product::<usize>() as u64;
        let key = dsv_random::Key::new(0, "pixels");
        let rgb: Vec<_> = (0..count).map(|at| key.bits(at) as u8).collect();
        compare_pieces(folder, &rgb, size, &[1], &Device::flex(), 1e-4);
    }
}

#[test]
fn the_attention_names_of_older_checkpoints_load() {
    let (vae, folder) = (place("sd-pipeline/vae"), tempfile::tempdir().unwrap());
    let weights = vae.weights().unwrap();
    let renames = [
        ("to_q", "query"),
        ("to_k", "key"),
        ("to_v", "value"),
        ("to_out.0", "proj_attn"),
    ];
    let tensors = weights.names().map(|name| {
        let old = renames
            .iter()
            .fold(name.to_owned(), |name, (new, old)| name.replace(new, old));
        (old, weights.read(name).unwrap())
    });
    let writer = FolderWriter::create(folder.path()).unwrap();
    writer
        .json(
            "config.json",
            &vae.json::<serde_json::Value>("config.json").unwrap(),
        )
        .unwrap();
    writer.weights("", tensors, Precision::F32).unwrap();
    writer.finish().unwrap();
    let codec = Autoencoder::open(&Place::open(folder.path()).unwrap(), &Device::flex()).unwrap();
    compare("kl", &codec, &Device::flex(), 1e-4);
}

#[test]
fn sizes_that_wan_cannot_take_are_refused() {
    let codec = Autoencoder::open(&place("wan-pipeline"), &Device::flex()).unwrap();
    assert_eq!(
        (codec.channels(), codec.factor(), codec.frame_factor()),
        (4, 8, 4)
    );
    assert_says(codec.latent_shape([16, 8, 8]), &["4n + 1", "13 or 17"]);
    assert_says(codec.latent_shape([1, 12, 8]), &["multiples of 8"]);
    assert_says(codec.latent_shape([0, 8, 8]), &["empty"]);
    assert_says(codec.encode(&[0; 5], [1, 8, 8]), &["got 5 values"]);
    assert_says(codec.decode(&[f32::NAN; 3], [1, 8, 8]), &["got 3 values"]);
    let latent = codec.encode(&[9; 192], [1, 8, 8]).unwrap();
    assert_eq!(codec.decode(&latent, [1, 8, 8]).unwrap().len(), 192);
}

#[test]
fn taef2_keeps_26_db_of_real_frames() {
    let Some(clips) = support::real_videos("clips") else {
        return;
    };
    let place = Place::open(clips.join("../../models/taef2")).unwrap();
    let codec = Autoencoder::open(&place, &Device::flex()).unwrap();
    let sorted = |folder: std::path::PathBuf| {
        let mut paths: Vec<_> = folder
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .collect();
        paths.sort();
        paths
    };
    let videos = sorted(clips.join("videos")).into_iter().flat_map(sorted);
    let mut rgb = Vec::new();
    for video in videos.step_by(16).take(8) {
        let filter = "scale=128:128:force_original_aspect_ratio=increase,crop=128:128";
        let frame = [
            "-vf",
            filter,
            "-frames:v",
            "1",
            "-f",
            "rawvideo",
            "-pix_fmt",
            "rgb24",
            "-",
        ];
        rgb.extend(
            Command::new("ffmpeg")
                .arg("-i")
                .arg(video)
                .args(frame)
                .output()
                .unwrap()
                .stdout,
        );
    }
    let size = [8, 128, 128];
    let latent = codec.encode(&rgb, size).unwrap();
    let decoded = codec.decode(&latent, size).unwrap();
    let squares = rgb
        .iter()
        .zip(decoded)
        .map(|(&a, b)| f64::from(a.abs_diff(b)).powi(2));
    let psnr = 10.0 * (255.0 * 255.0 * rgb.len() as f64 / squares.sum::<f64>()).log10();
    let size = (latent.iter().map(|value| value * value).sum::<f32>() / latent.len() as f32).sqrt();
    println!("TAEF2: {psnr:.1} dB, latents of size {size:.2}");
    assert!(psnr >= 26.0, "{psnr} dB");
    assert!((0.6..1.3).contains(&size), "latents of size {size}");
}

//! A model that cannot be used must say why when it is opened, in one line and without a panic.

use std::fs;

use burn::tensor::Device;
use dsv_encoders::{Autoencoder, Error, ImageModel, TextEncoder, TextModel, VideoCodec};
use dsv_weights::Place;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{assert_says, configured, copy, place};

fn text(folder: &TempDir) -> Result<TextModel, Error> {
    TextModel::open(&Place::open(folder.path())?, 8, &Device::flex())
}

fn video(folder: &TempDir) -> Result<Autoencoder, Error> {
    Autoencoder::open(&Place::open(folder.path())?, &Device::flex())
}

#[test]
fn weights_that_do_not_fit_their_config() {
    let t5 = |key, value| text(&configured("t5", key, value));
    assert_says(
        t5("num_layers", json!(1u64 << 40)),
        &["do not fit", "block.2", "is missing"],
    );
    assert_says(
        t5("num_layers", json!(1)),
        &["do not fit", "block.1", "left over"],
    );
    assert_says(
        t5("d_ff", json!(25)),
        &["wi_0.weight", "[24, 16]", "[25, 16]"],
    );
    let wan = |key, value| video(&configured("wan-pipeline/vae", key, value));
    assert_says(
        wan("base_dim", json!(96)),
        &["do not fit", "should have [96,"],
    );
    assert_says(wan("latents_std", json!([1, 2])), &["4 values"]);
    assert_says(wan("is_residual", json!(true)), &["Wan 2.1"]);
}

#[test]
fn the_wrong_kind_of_model() {
    assert_says(text(&copy("tiny")), &["AutoencoderTiny", "T5"]);
    assert_says(video(&copy("t5")), &["it is t5", "AutoencoderKL"]);
    assert_says(
        ImageModel::open(&place("clip"), &Device::flex()),
        &["DINOv2"],
    );
    assert_says(
        TextModel::open(&place("t5"), 0, &Device::flex()),
        &["3 to 1024"],
    );
}

#[test]
fn missing_and_damaged_files() {
    let folder = copy("t5");
    fs::write(folder.path().join("tokenizer.json"), "{").unwrap();
    assert_says(
        text(&folder).and_then(|model| model.encode("fox")),
        &["cannot read the tokenizer"],
    );
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    assert_says(text(&folder), &["no tokenizer.json"]);
    let folder = copy("tiny-bare");
    let decoder = folder.path().join("tae_decoder.safetensors");
    fs::write(&decoder, &fs::read(&decoder).unwrap()[..20_000]).unwrap();
    assert_says(video(&folder), &["tae_decoder.safetensors", "truncated"]);
    fs::remove_file(decoder).unwrap();
    assert_says(video(&folder), &["has no tae_decoder.safetensors"]);
}

#[test]
fn no_value_in_a_config_makes_a_model_panic() {
    let odd = [
        json!(0),
        json!(1),
        json!(-1),
        json!(1u64 << 40),
        json!([]),
        json!([0]),
        json!("x"),
        Value::Null,
    ];
    for name in [
        "t5",
        "sd-pipeline/text_encoder",
        "tiny",
        "sd-pipeline/vae",
        "wan-pipeline/vae",
        "dinov2",
    ] {
        let config: serde_json::Map<_, _> = place(name).json("config.json").unwrap();
        for (key, value) in config
            .keys()
            .flat_map(|key| odd.iter().map(move |value| (key, value)))
        {
            let folder = configured(name, key, value.clone());
            let outcome = match name {
                "dinov2" => ImageModel::open(&Place::open(folder.path()).unwrap(), &Device::flex())
                    .and_then(|model| model.features(&[0; 192], [1, 8, 8])),
                "t5" | "sd-pipeline/text_encoder" => {
                    fs::copy(
                        place("t5").file("tokenizer.json").unwrap(),
                        folder.path().join("tokenizer.json"),
                    )
                    .unwrap();
                    text(&folder).and_then(|model| model.encode("fox"))
                }
                _ => video(&folder).and_then(|codec| codec.encode(&[0; 192], [1, 8, 8])),
            };
            assert!(
                !matches!(outcome, Err(Error::Device(_))),
                "{name}: {key} = {value}: {outcome:?}"
            );
        }
    }
}

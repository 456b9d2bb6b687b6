//! Guards against a caption that is split, cut, padded or embedded unlike in transformers.

use std::fs;
use std::path::Path;

use burn::tensor::Device;
use dsv_encoders::{RecordedText, TextEncoder, TextModel};
use dsv_weights::{Hub, Place};
use rayon::prelude::*;
use serde_json::json;

use crate::{assert_close, assert_says, case, configured, copy, devices, fixture, from_hub, place};

/// More than CLIP has positions for.
const TOKENS: usize = 144;

fn compare(name: &str, model: &TextModel, device: &Device, tolerance: f32) {
    let captions: Vec<String> = place("cases").json("captions.json").unwrap();
    let (case, dim) = (case(name), model.shape()[1]);
    for (at, caption) in captions.iter().enumerate() {
        let (expected, found) = (
            case.read(&at.to_string()).unwrap(),
            model.encode(caption).unwrap(),
        );
        assert_eq!(found.len(), TOKENS * dim);
        let (states, padding) = found.split_at(expected.shape[0] * dim);
        let states: Vec<_> = states
            .iter()
            .copied()
            .step_by(dim / expected.shape[1])
            .collect();
        assert_close(
            &format!("{name} on {device:?}, caption {at}"),
            &states,
            &expected.values,
            tolerance,
        );
        assert!(padding.iter().all(|&value| value == 0.0));
    }
}

#[test]
fn random_text_encoders_match_transformers() {
    for (device, tolerance) in devices() {
        for (name, folder) in [
            ("umt5", "wan-pipeline"),
            ("t5", "t5"),
            ("clip", "clip"),
            ("clip-text", "sd-pipeline/text_encoder"),
        ] {
            compare(
                name,
                &TextModel::open(&place(folder), TOKENS, &device).unwrap(),
                &device,
                tolerance,
            );
        }
    }
}

#[test]
fn the_real_t5_small_matches_transformers() {
    for (device, tolerance) in devices() {
        let Some(model) = from_hub("google-t5/t5-small", |place| {
            TextModel::open(place, TOKENS, &device)
        }) else {
            return;
        };
        compare("t5-small", &model, &device, tolerance);
    }
}

fn open(folder: &Path) -> TextModel {
    TextModel::open(&Place::open(folder).unwrap(), 8, &Device::flex()).unwrap()
}

#[test]
fn the_id_follows_the_contents_and_not_the_path() {
    let id = open(&fixture("t5")).id();
    assert_eq!(
        open(configured("t5", "dropout_rate", json!(0.5)).path()).id(),
        id
    );
    assert_ne!(
        open(configured("t5", "layer_norm_epsilon", json!(0.5)).path()).id(),
        id
    );
    let other = copy("t5");
    let tokenizer = other.path().join("tokenizer.json");
    fs::write(
        &tokenizer,
        fs::read_to_string(&tokenizer)
            .unwrap()
            .replace("fox", "dog"),
    )
    .unwrap();
    assert_ne!(open(other.path()).id(), id);
}

#[test]
fn weights_are_read_by_the_first_caption_and_again_after_unloading() {
    let folder = copy("t5");
    let (model, file) = (open(folder.path()), folder.path().join("model.safetensors"));
    let whole = fs::read(&file).unwrap();
    for _ in 0..2 {
        fs::write(&file, "").unwrap();
        assert_says(model.encode("fox"), &["model.safetensors"]);
        fs::write(&file, &whole).unwrap();
        assert_eq!(
            model.encode("fox").unwrap(),
            open(&fixture("t5")).encode("fox").unwrap()
        );
        model.unload();
    }
}

#[test]
fn parallel_callers_get_equal_bits() {
    let model = open(&fixture("wan-pipeline"));
    let all: Vec<_> = (0..32)
        .into_par_iter()
        .map(|_| model.encode("the red fox").unwrap())
        .collect();
    assert!(all.iter().all(|embedding| embedding == &all[0]));
}

#[test]
fn a_record_answers_for_an_encoder_that_is_absent() {
    let (folder, records) = (copy("t5"), tempfile::tempdir().unwrap());
    let mut hub = Hub::new("", records.path());
    hub.offline = true;
    let name = folder.path().to_owned();
    let recorded = |name: &Path| RecordedText::open(name, &hub, 8, &Device::flex(), records.path());
    let present = recorded(&name).unwrap();
    assert_eq!(present.id(), open(&name).id());
    assert_eq!(
        present.encode("fox").unwrap(),
        open(&name).encode("fox").unwrap()
    );

    drop(folder);
    let absent = recorded(&name).unwrap();
    assert_eq!((absent.id(), absent.shape()), (present.id(), [8, 16]));
    assert_says(absent.encode("fox"), &["not in the cache", "no folder"]);
    let moved = records.path().join(name.file_name().unwrap());
    assert_eq!(recorded(&moved).unwrap().id(), present.id());
    assert_says(recorded(&name.join("other")), &["no folder"]);

    let other = copy("clip");
    fs::rename(other.path(), &name).unwrap();
    assert_says(absent.encode("fox"), &["no longer the model"]);
    assert_eq!(recorded(&name).unwrap().id(), open(&fixture("clip")).id());
    fs::remove_dir_all(name).unwrap();
}

//! Guards against values that are misread, and damage that ends in a panic or a vague message.

use std::fs;
use std::path::Path;

use dsv_weights::{Array, FolderWriter, Place, Precision, Weights};
use tempfile::tempdir;

use crate::{assert_says, fixture};

const FILE: &str = "diffusion_pytorch_model.safetensors";

fn tensors() -> Vec<(String, Array)> {
    let array = |rows: usize| Array {
        shape: vec![rows, 100],
        values: (0..rows * 100).map(|at| (at % 251) as f32 / 4.0).collect(),
    };
    vec![
        ("a".into(), array(3)),
        ("b".into(), array(200)),
        ("c".into(), array(1)),
    ]
}

fn write(
    folder: &Path,
    tensors: Vec<(String, Array)>,
    shard_bytes: usize,
    precision: Precision,
) -> Weights {
    let writer = FolderWriter::create(folder)
        .unwrap()
        .with_shard_bytes(shard_bytes);
    writer.weights("", tensors, precision).unwrap();
    writer.finish().unwrap();
    Place::open(folder).unwrap().weights().unwrap()
}

#[test]
fn a_long_tensor_is_read_in_parts_and_found_in_its_file() {
    // Whole numbers under 256 are exact in bf16.
    let values = Vec::from_iter((0..3_000_001).map(|at| (at % 251) as f32));
    for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
        let long = Array {
            shape: vec![values.len()],
            values: values.clone(),
        };
        let folder = tempdir().unwrap();
        let all = [tensors(), vec![("long".into(), long.clone())]].concat();
        let weights = write(folder.path(), all, usize::MAX, precision);
        assert!(weights.read("long").unwrap() == long);
        let rounded = weights.read_bf16("long").unwrap();
        let widened = rounded.map(|it| Vec::from_iter(it.into_iter().map(f32::from)));
        assert!(widened == (precision == Precision::Bf16).then_some(long.values));

        let file = fs::read(folder.path().join(FILE)).unwrap();
        let theirs = safetensors::SafeTensors::deserialize(&file).unwrap();
        let found = weights.locate("long");
        assert_eq!(found.is_some(), precision != Precision::F16);
        if let Some((stored, path, place)) = found {
            assert_eq!((stored, path), (precision, &*folder.path().join(FILE)));
            let bytes = &file[place.start as usize..place.end as usize];
            assert!(bytes == theirs.tensor("long").unwrap().data());
        }
    }
}

#[test]
fn each_float_type_is_read_as_pytorch_wrote_it() {
    let weights = Weights::open(&fixture("types.safetensors")).unwrap();
    for name in ["float32", "float16", "bfloat16"] {
        assert_eq!(
            weights.read(name).unwrap().values,
            [1.0, -2.5, 0.15625, 384.0, 0.0, 7.0]
        );
        assert_eq!(
            weights.read_rows(name, &[2, 0]).unwrap().values,
            [0.0, 7.0, 1.0, -2.5]
        );
    }
    assert_says(weights.read_rows("float32", &[3]), &["3 rows"]);
    assert_says(weights.require("int64", &[3, 2]), &["int64", "I64", "BF16"]);
}

#[test]
fn the_shards_that_diffusers_wrote_are_joined() {
    let place = Place::open(fixture("wan-pipeline"))
        .unwrap()
        .component("transformer")
        .unwrap();
    let index: serde_json::Value = place.json(&format!("{FILE}.index.json")).unwrap();
    let (index, weights) = (
        index["weight_map"].as_object().unwrap(),
        place.weights().unwrap(),
    );
    assert!(weights.names().eq(index.keys()));
    for (name, file) in index {
        let shard = Weights::open(&place.file(file.as_str().unwrap()).unwrap()).unwrap();
        assert_eq!(weights.read(name).unwrap(), shard.read(name).unwrap());
    }
}

#[test]
fn what_is_written_comes_back_whole_or_sharded() {
    for precision in [Precision::F32, Precision::F16, Precision::Bf16] {
        for (shard_bytes, files) in [(1 << 20, 1), (2000, 4)] {
            let folder = tempdir().unwrap();
            let weights = write(folder.path(), tensors(), shard_bytes, precision);
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), files);
            for (name, array) in tensors() {
                assert_eq!(weights.read(&name).unwrap(), array);
            }
        }
    }
}

#[test]
fn an_unfinished_folder_leaves_nothing_and_a_full_one_is_kept() {
    let scratch = tempdir().unwrap();
    let folder = scratch.path().join("model");
    let writer = FolderWriter::create(&folder).unwrap();
    writer.weights("", tensors(), Precision::F32).unwrap();
    assert!(!folder.exists());
    drop(writer);
    assert_eq!(fs::read_dir(scratch.path()).unwrap().count(), 0);
    write(&folder, tensors(), 1 << 20, Precision::F32);
    assert_says(FolderWriter::create(&folder), &["not empty"]);
}

#[test]
fn the_fingerprint_follows_the_values_and_not_the_files() {
    let print = |tensors, shard_bytes| {
        let folder = tempdir().unwrap();
        write(folder.path(), tensors, shard_bytes, Precision::F32)
            .fingerprint(|_| true)
            .unwrap()
    };
    let original = print(tensors(), 1 << 20);
    assert_eq!(original, print(tensors(), 2000));
    for (tensor, at) in [(0, 150), (1, 0), (1, 19_999)] {
        let mut changed = tensors();
        changed[tensor].1.values[at] += 1.0;
        assert_ne!(original, print(changed, 1 << 20));
    }
}

#[test]
fn weights_that_do_not_fit_are_named() {
    let folder = tempdir().unwrap();
    let weights = write(folder.path(), tensors(), 1 << 20, Precision::F32);
    assert_says(weights.require("d", &[1]), &["do not fit", "d is missing"]);
    assert_says(weights.require("a", &[100, 3]), &["[3, 100]", "[100, 3]"]);
    assert_says(
        weights.refuse_extra(|name| name == "a"),
        &["b and 1 more are left over"],
    );
}

#[test]
fn a_damaged_file_is_refused_when_it_is_opened() {
    let folder = tempdir().unwrap();
    write(folder.path(), tensors(), 1 << 20, Precision::F32);
    let path = folder.path().join(FILE);
    let whole = fs::read(&path).unwrap();
    let open = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        Place::open(folder.path()).unwrap().weights()
    };
    for length in [0, 5, 8, 40, whole.len() / 2, whole.len() - 1] {
        assert_says(open(&whole[..length]), &[FILE, "truncated"]);
    }
    assert_says(open(b"<!DOCTYPE html><html>"), &["not a safetensors file"]);
    assert_says(
        open(b"version https://git-lfs.github.com/spec/v1\n"),
        &["git lfs pull"],
    );
    assert_says(
        open(&[&whole[..12], b"\"", &whole[13..]].concat()),
        &["header is damaged"],
    );
}

#[test]
fn an_index_must_name_files_beside_it() {
    let folder = tempdir().unwrap();
    write(folder.path(), tensors(), 2000, Precision::F32);
    let place = Place::open(folder.path()).unwrap();
    let shard = "diffusion_pytorch_model-00002-of-00003.safetensors";
    fs::remove_file(folder.path().join(shard)).unwrap();
    assert_says(place.weights(), &["has no", shard]);
    let index = r#"{"weight_map": {"a": "../a.safetensors"}}"#;
    fs::write(folder.path().join(format!("{FILE}.index.json")), index).unwrap();
    assert_says(place.weights(), &["not a plain file name"]);
}

#[test]
fn a_wrong_folder_is_explained() {
    let folder = tempdir().unwrap();
    assert_says(
        Place::open(folder.path().join("modle")),
        &["no folder", "modle"],
    );
    assert_says(Place::open("./modle/vae"), &["no folder"]);
    assert_says(Place::open("t5-small"), &["owner/name"]);
    let place = Place::open(folder.path()).unwrap();
    assert_says(
        place.component("vae"),
        &["no config.json or vae/config.json"],
    );
    assert_says(place.weights(), &["has no", "model.safetensors"]);
    fs::write(folder.path().join("pytorch_model.bin"), "").unwrap();
    assert_says(place.weights(), &["pickle", "save_pretrained"]);
    assert_says(
        Place::open(folder.path().join("pytorch_model.bin")),
        &["is a file"],
    );
    fs::write(folder.path().join("config.json"), "{\"a\": ").unwrap();
    assert_says(
        place.json::<serde_json::Value>("config.json"),
        &["config.json", "line 1"],
    );
}

//! Guards against a run whose predictors go wrong unnoticed, and an evaluation that would not show it.

use std::fs;
use std::path::Path;

use safetensors::SafeTensors;
use serde_json::Value;

use crate::Folder;

/// Negates each predictor's projection of K, so that it prefers the keys that matter least.
fn spoil(checkpoint: &Path) {
    let mut bytes = fs::read(checkpoint).unwrap();
    let (header, table) = SafeTensors::read_metadata(&bytes).unwrap();
    for (name, tensor) in table.tensors() {
        if name.starts_with("attention.") && name.ends_with(".weights") {
            let (start, end) = tensor.data_offsets;
            let of_keys = &mut bytes[8 + header..][(start + end) / 2..end];
            of_keys.chunks_mut(4).for_each(|value| value[3] ^= 0x80);
        }
    }
    let (body, checksum) = bytes.split_last_chunk_mut::<4>().unwrap();
    *checksum = crc32c::crc32c(body).to_le_bytes();
    fs::write(checkpoint, bytes).unwrap();
}

#[test]
fn spoiled_predictors_show_in_eval_and_the_guard_carries_the_run_until_they_recover() {
    let folder = Folder::new();
    folder.dsv(
        "train --device cpu --size 8x32x32 --steps 300 --dense-steps 150 --out run \
         --set attention={group=32,near=0,guard={every=1,tolerance=0.15}} --set sample={steps=1,every=0}",
    );
    let figures = || {
        let found = folder.json("eval run --device cpu --json");
        let figure = |name: &str| found[name].as_f64().unwrap();
        let gap = figure("held_out_loss") / figure("dense_held_out_loss") - 1.0;
        [gap, figure("skill"), figure("error"), figure("density")]
    };
    let healthy @ [gap, skill, error, density] = figures();
    assert!(gap < 0.1 && skill > 0.9, "{healthy:?}");

    spoil(&folder.checkpoint("run", 300));
    let spoiled = figures();
    assert!(
        spoiled[0] > 0.3 && spoiled[1] < 0.0 && spoiled[2] > 2.0 * error,
        "{spoiled:?}"
    );

    let (_, log) = folder.dsv("train --device cpu --out run --resume --steps 500");
    assert!(log.contains("so the guard sets the density"), "{log}");
    let metrics = folder.metrics("run");
    let number = |value: &Value| value.as_f64().unwrap();
    let raised = |step: &Value| number(&step["density"]) > 1.5 * density;
    assert!(metrics[300..325].iter().any(raised), "{log}");
    assert!(!metrics[450..].iter().any(raised), "{log}");
    let recovered = figures();
    assert!(recovered[0] < 0.1 && recovered[1] > 0.9, "{recovered:?}");
}

#[test]
fn the_guard_compares_with_dense_attention_on_any_number_of_ranks() {
    let folder = Folder::new();
    let job = "train short.toml --size 5x32x56 --limit 8 --steps 7 --dense-steps 6 \
               --set attention={ramp_steps=0,guard.every=7}";
    folder.dsv(&format!("{job} --out dense --attention dense"));
    folder.dsv(&format!("{job} --out one"));
    folder.dsv(&format!("{job} --out three --ranks 3"));
    let [dense, one, three] = ["dense", "one", "three"].map(|run| folder.metrics(run).remove(6));
    let close =
        |a: &Value, b: &Value| (a.as_f64().unwrap() / b.as_f64().unwrap() - 1.0).abs() < 1e-4;
    assert_eq!(one["guard"]["sparse_loss"], one["loss"]);
    assert!(!close(&one["loss"], &dense["loss"]), "{one}");
    for run in [&one, &three] {
        assert!(close(&run["guard"]["dense_loss"], &dense["loss"]), "{run}");
    }
    assert!(
        close(&three["guard"]["sparse_loss"], &one["loss"]),
        "{three}"
    );
    assert!(one["bytes"].is_null() && three["bytes"]["guard"].as_u64() > Some(0));
}

//! Guards against a resumed run that differs from an unbroken one.

use std::fs;

use crate::Folder;
use crate::saved::{field, tensors};

const TRAIN: &str = "train short.toml --dense-steps 4 --density 0.25";

#[test]
fn a_run_in_pieces_equals_an_unbroken_one() {
    let folder = Folder::new();
    let train = format!("{TRAIN} --set train.accumulate=2");
    folder.dsv(&format!("{train} --out whole"));
    folder.dsv(&format!("{train} --out pieces --steps 3"));
    for steps in [4, 6, 8, 8] {
        folder.dsv(&format!(
            "train --device cpu --out pieces --resume --steps {steps}"
        ));
    }
    folder.assert_same("whole", "pieces");
    assert_eq!(folder.checkpoints("pieces").len(), 2);
}

#[test]
fn a_checkpoint_holds_everything_and_a_timed_calibration_is_saved_at_once() {
    let folder = Folder::new();
    // Unlike `tiny`, this preset has the dispatcher time the device.
    let train = "train short.toml --model small --dense-steps 3 --set codec.factor=2 \
                 --set model={layers=2,heads=2,head_dim=16,ffn_dim=32} \
                 --set attention={unit='tile64',ramp_steps=2} --set train={save_every=0,optimizer='adamw'}";
    folder.dsv(&format!("{train} --out whole"));
    let switch = folder.checkpoint("whole", 3);

    let shapes = |prefix| {
        let all = tensors(&switch, prefix).into_iter();
        Vec::from_iter(all.map(|(name, (shape, _))| (name, shape)))
    };
    assert!(shapes("model.").contains(&("blocks.1.ffn.net.0.proj.weight".into(), vec![32, 32])));
    for prefix in ["ema.", "optimizer.mean.", "optimizer.square."] {
        assert_eq!(shapes(prefix), shapes("model."));
    }
    // A predictor and its two moments.
    assert_eq!(shapes("attention.blocks.1.").len(), 3);
    assert_eq!(field(&switch, "progress")["step"], 3);
    let schedule = &field(&switch, "attention")["schedule"];
    assert_eq!(schedule["switched_after"], 3);
    assert!(schedule["calibration"]["limit"].is_number(), "{schedule}");

    fs::create_dir_all(folder.path("again/checkpoints")).unwrap();
    fs::copy(&switch, folder.checkpoint("again", 3)).unwrap();
    for name in ["run.toml", "metrics.jsonl"] {
        fs::copy(
            folder.path("whole").join(name),
            folder.path("again").join(name),
        )
        .unwrap();
    }
    folder.dsv("train --device cpu --out again --resume");
    folder.assert_same("whole", "again");
}

#[test]
fn a_damaged_checkpoint_is_named_kept_and_passed_over() {
    let folder = Folder::new();
    folder.dsv(&format!("{TRAIN} --out whole"));
    folder.dsv(&format!("{TRAIN} --out cut --save-every 5"));
    let (newest, resume) = (
        folder.checkpoint("cut", 8),
        "train --device cpu --out cut --resume",
    );
    let whole = fs::read(&newest).unwrap();
    let flipped = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 2;
        bytes
    };
    let version = whole
        .windows(13)
        .position(|text| text == br#""version":"1""#);
    let mut aside = newest.clone();
    for damaged in [
        whole[..whole.len() - 1].to_vec(),
        flipped(whole.len() / 2),
        flipped(version.unwrap() + 11),
    ] {
        fs::write(&newest, &damaged).unwrap();
        assert_eq!(folder.json("eval cut --device cpu --json")["step"], 5);
        let (_, log) = folder.dsv(resume);
        assert!(log.contains("step-00000008.safetensors: damaged"), "{log}");
        assert!(log.contains("from step 5"), "{log}");
        folder.assert_same("whole", "cut");
        aside.add_extension("damaged");
        assert!(fs::read(&aside).unwrap() == damaged);
    }

    let before = (folder.checkpoints("cut"), folder.metrics("cut"));
    for step in [5, 8] {
        fs::write(folder.checkpoint("cut", step), "").unwrap();
    }
    folder.refuses(resume, "none before it");
    assert_eq!((folder.checkpoints("cut"), folder.metrics("cut")), before);
}

#[test]
fn a_setting_that_changes_the_model_or_the_data_is_named() {
    let folder = Folder::new();
    folder.dsv("train short.toml --out run --steps 1");
    for (flags, named) in [
        ("--limit 5", "data.subset.limit unset, not 5"),
        ("--filter red", "data.subset.filter"),
        ("--set data.subset.seed=1", "data.subset.seed = 0, not 1"),
        ("--set data.columns.caption=text", "data.columns.caption"),
        ("--set train.batch=2", "train.batch"),
        ("--set train.accumulate=2", "train.accumulate"),
        ("--set train.shift=2", "train.shift"),
        ("--set train.caption_dropout=0", "train.caption_dropout"),
        ("--lora 4", "lora.rank = 0, not 4"),
        ("--set model.base=other", "model.base"),
        ("--set model.layers=3", "model.layers"),
        ("--set text.dim=8", "text.dim"),
        (
            "--set attention.predictor.rank=4",
            "attention.predictor.rank",
        ),
    ] {
        folder.refuses(&format!("train --out run --resume {flags}"), named);
    }
    folder.refuses("train --out rnu --resume --steps 9", "rnu does not exist");
}

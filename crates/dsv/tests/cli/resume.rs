//! Guards against a resumed run that differs from an unbroken one.

use std::fs;

use crate::Folder;

const TRAIN: &str = "train short.toml --dense-steps 4 --density 0.25";

fn assert_same(folder: &Folder, a: &str, b: &str) {
    for field in ["step", "stage", "loss", "density", "predictor_loss"] {
        assert_eq!(folder.column(a, field), folder.column(b, field), "{field}");
    }
    let [a, b] = [a, b].map(|run| fs::read(folder.path(run).join("sample.gif")).unwrap());
    assert!(a == b);
}

#[test]
fn a_run_in_pieces_equals_an_unbroken_one() {
    let folder = Folder::new();
    folder.dsv(&format!("{TRAIN} --out whole"));
    folder.dsv(&format!("{TRAIN} --out pieces --steps 3"));
    for steps in [4, 6, 8, 8] {
        folder.dsv(&format!(
            "train --device cpu --out pieces --resume --steps {steps}"
        ));
    }
    assert_same(&folder, "whole", "pieces");
    assert_eq!(
        fs::read_dir(folder.path("pieces/checkpoints"))
            .unwrap()
            .count(),
        2
    );
}

#[test]
fn steps_after_the_last_whole_checkpoint_are_done_again() {
    let folder = Folder::new();
    folder.dsv(&format!("{TRAIN} --out whole"));
    folder.dsv(&format!("{TRAIN} --out cut --save-every 5"));
    let newest = folder.path("cut/checkpoints/step-00000008.safetensors");
    let bytes = fs::read(&newest).unwrap();
    fs::write(&newest, &bytes[..bytes.len() - 1]).unwrap();

    let resume = "train --device cpu --out cut --resume";
    folder.refuses(resume, "step-00000008.safetensors: damaged");
    fs::remove_file(newest).unwrap();
    let partial = folder.path("cut/checkpoints/.partial-1");
    fs::create_dir(&partial).unwrap();
    folder.dsv(resume);
    assert!(!partial.exists());
    assert_same(&folder, "whole", "cut");
}

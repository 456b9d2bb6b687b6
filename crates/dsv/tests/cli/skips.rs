//! Guards against a loss that is not finite reaching the weights, the predictors or the profile.

use std::fs;
use std::path::PathBuf;

use crate::Folder;
use crate::saved::{field, tensors};

/// Four clips, so four steps to an epoch. The predictors and the profile learn at every step.
const TRAIN: &str = "train short.toml --limit 4 --dense-steps 6 --set data.held_out=0 \
                     --set attention={profile_every=1,ramp_steps=1}";

impl Folder {
    fn cached_latents(&self) -> Vec<PathBuf> {
        let list = |path| {
            fs::read_dir(path)
                .unwrap()
                .map(|entry| entry.unwrap().path())
        };
        list(self.path(".dsv-cache/latents-v1"))
            .flat_map(list)
            .collect()
    }
}

/// Makes the last value of a cached latent a NaN, as an encoder that overflows would. The entry
/// loses its checksum, which would have it made again.
fn poison(latent: &PathBuf) {
    let mut bytes = fs::read(latent).unwrap();
    let key = bytes.windows(8).position(|text| text == b"checksum");
    bytes[key.unwrap()] = b'_';
    *bytes.last_chunk_mut().unwrap() = 0x7e00_u16.to_le_bytes();
    fs::write(latent, bytes).unwrap();
}

#[test]
fn a_bad_clip_costs_its_own_steps_and_no_others() {
    let folder = Folder::new();
    folder.dsv(&TRAIN.replacen("train", "prepare", 1));
    poison(&folder.cached_latents()[0]);
    let (_, log) = folder.dsv(&format!("{TRAIN} --out whole --steps 12"));
    assert!(log.contains("is skipped (3 so far)"), "{log}");

    let mut skipped = 0;
    for metrics in folder.metrics("whole") {
        let bad = metrics["skipped"] == true;
        skipped += u64::from(bad);
        assert_eq!(metrics["skipped_steps"], skipped);
        assert_eq!(metrics["loss"].is_number(), !bad);
        assert_eq!(metrics["recall"].is_number(), !bad);
        assert_eq!(metrics["stage"] == 1, metrics["step"].as_u64() <= Some(6));
    }
    assert_eq!(skipped, 3);

    for steps in [5, 12] {
        folder.dsv(&format!("{TRAIN} --out pieces --resume --steps {steps}"));
    }
    folder.assert_same("whole", "pieces");
}

#[test]
fn several_in_a_row_stop_the_run_unharmed() {
    let folder = Folder::new();
    folder.dsv(&format!("{TRAIN} --out run --steps 4 --save-every 1"));
    folder.cached_latents().iter().for_each(poison);
    let resume = "train --device cpu --out run --resume --steps 20";
    folder.refuses(resume, "the 5 steps up to 9");

    let [before, after] = [4, 9].map(|step| folder.checkpoint("run", step));
    assert!(tensors(&before, "") == tensors(&after, ""));
    let [before, after] = [before, after].map(|path| field(&path, "attention"));
    assert_eq!(before["schedule"]["profile"], after["schedule"]["profile"]);
    assert_eq!(before["optimizer_steps"], after["optimizer_steps"]);
    assert!(folder.checkpoint("run", 3).exists());

    fs::remove_dir_all(folder.path(".dsv-cache")).unwrap();
    folder.dsv(resume);
    assert_eq!(folder.column("run", "loss").len(), 20 - 5);
}

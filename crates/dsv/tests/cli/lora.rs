//! Guards that LoRA trains its adapters alone, resumes, and exports what it trained.

use crate::Folder;
use crate::saved::tensors;

const ADAPT: &str = "train short.toml --seed 1 --dense-steps 4 --density 0.25 \
                     --set model.base=base --lora 4 --set lora.alpha=12";

fn with_base() -> Folder {
    let folder = Folder::new();
    folder.dsv("train short.toml --out base");
    folder
}

#[test]
fn only_adapters_train_and_they_resume_exactly() {
    let folder = with_base();
    folder.dsv(&format!("{ADAPT} --out whole"));
    for steps in [3, 6, 8] {
        folder.dsv(&format!("{ADAPT} --out pieces --resume --steps {steps}"));
    }
    folder.assert_same("whole", "pieces");
    let held_out = folder.column("whole", "held_out_loss");
    assert!(held_out[1] < held_out[0], "{held_out:?}");

    let saved = |prefix| tensors(&folder.checkpoint("whole", 8), prefix);
    let (adapters, frozen) = saved("model.")
        .into_iter()
        .partition::<crate::saved::Tensors, _>(|(name, _)| name.contains(".lora_"));
    assert!(frozen == tensors(&folder.checkpoint("base", 8), "ema."));
    // Two blocks of ten linear layers.
    assert_eq!(adapters.len(), 2 * 10 * 2);
    for prefix in ["ema.", "optimizer.mean.", "optimizer.square."] {
        assert!(saved(prefix).keys().eq(adapters.keys()), "{prefix}");
    }
    let is_moved = |(_, values): &(_, Vec<f32>)| values.iter().any(|&value| value != 0.0);
    assert!(saved("optimizer.mean.").values().all(is_moved));
}

#[test]
fn the_exported_adapters_add_up_to_the_trained_model() {
    let folder = with_base();
    folder.dsv(&format!(
        "{ADAPT} --out adapted --set lora.targets=['attn2','ffn']"
    ));
    let (path, _) = folder.dsv("export adapted --out made");
    assert_eq!(path, "made/pytorch_lora_weights.safetensors\n");
    let exported = tensors(&folder.path(path.trim()), "transformer.");
    assert_eq!(exported.len(), 2 * 6 * 2);

    // A run that starts from adapters holds them merged, and at this rate does not move.
    let still = "train short.toml --steps 1 --set model.base=adapted --set train.learning_rate=0";
    folder.dsv(&format!("{still} --out merged"));
    let merged = tensors(&folder.checkpoint("merged", 1), "optimizer.mean.");
    let base = tensors(&folder.checkpoint("base", 8), "ema.");
    assert!(merged.keys().eq(base.keys()));
    let mut largest_change = 0.0_f32;
    for (name, (_, merged)) in tensors(&folder.checkpoint("merged", 1), "model.") {
        let layer = name.strip_suffix(".weight");
        let factor = |letter| exported.get(&format!("{}.lora_{letter}.weight", layer?));
        let factors = factor('A').zip(factor('B'));
        for (at, (merged, base)) in merged.iter().zip(&base[&name].1).enumerate() {
            let change = factors.map_or(0.0, |((shape, a), (_, b))| {
                let (rank, inputs) = (shape[0], shape[1]);
                (0..rank)
                    .map(|r| b[at / inputs * rank + r] * a[r * inputs + at % inputs])
                    .sum()
            });
            assert!((base + change - merged).abs() < 1e-6, "{name}");
            largest_change = largest_change.max(change.abs());
        }
    }
    assert!(largest_change > 1e-3);
}

#[test]
fn a_mistake_with_lora_gets_one_message() {
    let folder = with_base();
    for (flags, cause) in [
        ("--set model.base=nowhere", "no preset or folder nowhere"),
        (
            "--set model.layers=1",
            "model.layers = 2, and this run has 1",
        ),
        ("--set lora.targets=[]", "lora.targets is empty"),
        ("--set lora.targets=['mlp']", "`ffn`"),
        ("--set lora.alpha=0", "lora.alpha"),
    ] {
        folder.refuses(&format!("{ADAPT} {flags}"), cause);
    }
    folder.refuses("train --lora 4", "model.base");
    folder.refuses("export base --out short.toml", "not a folder");
    assert!(!folder.path("runs").exists());
}

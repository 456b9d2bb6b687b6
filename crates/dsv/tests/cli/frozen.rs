//! Guards how a LoRA run holds and finds its frozen weights, and that `dsv plan` foresees its memory.

use std::fs;

use crate::generating::distance;
use crate::pretrained::{TUNE, with_pipeline};
use crate::saved::tensors;
use crate::stand_in::StandIn;
use crate::{Folder, assert_close, succeed};

#[test]
fn streaming_changes_nothing_and_fewer_bytes_little() {
    let folder = with_pipeline();
    let losses = |name: &str, flags: &str| {
        let (_, log) = folder.dsv(&format!(
            "{TUNE} --lora 2 --steps 4 --set frozen={flags} --out {name}"
        ));
        assert_eq!(
            log.contains("2 are streamed from the host"),
            flags.contains("stream"),
            "{log}"
        );
        folder.column(name, "loss")
    };
    let exact = losses("exact", "auto");
    for (storage, bound) in [("f32", 0.0), ("bf16", 5e-3), ("fp8", 5e-2)] {
        let resident = losses(storage, storage);
        assert_close(&resident, &exact, bound, storage);
        assert_eq!(resident == exact, storage == "f32");
        let streamed = format!("{storage}-streamed");
        losses(
            &streamed,
            &format!(
                "{storage} --set train.stream_blocks=2 --set train.offload_blocks=2 --set train.keep_blocks=0"
            ),
        );
        folder.assert_same(storage, &streamed);
    }
    let sample = |flags| {
        folder
            .latents(&format!("wan --size 5x32x32 --steps 2 {flags}"))
            .0
    };
    assert_eq!(sample("--set train.stream_blocks=1"), sample(""));
    assert!((1e-6..0.1).contains(&distance(&sample("--set frozen=bf16"), &sample(""))));
}

#[test]
fn a_checkpoint_names_its_base_which_may_move_but_not_change() {
    let folder = with_pipeline();
    let encoders = "--autoencoder wan --text-encoder wan";
    fs::rename(folder.path("wan/transformer"), folder.path("base")).unwrap();
    let tune = TUNE.replace("--model wan", &format!("--model base {encoders}"));
    folder.dsv(&format!("{tune} --lora 2 --steps 2 --out run"));
    let saved = tensors(&folder.checkpoint("run", 2), "model.");
    assert!(
        saved.keys().all(|key| key.contains(".lora_"))
            && !folder.path("run/base.safetensors").exists()
    );
    let expected = folder.latents("run").0;

    folder.dsv(&format!("{tune} --steps 1 --out tuned"));
    folder.dsv("export tuned --out changed");
    fs::rename(folder.path("base"), folder.path("moved")).unwrap();
    let resume = "train --out run --resume --steps 3 --device cpu";
    folder.refuses(resume, "--set model.base=PLACE");
    folder.refuses(&format!("{resume} --model changed"), "holds other weights");
    assert!(
        folder
            .dsv("export run --out adapters")
            .1
            .contains("not there now")
    );
    assert_eq!(folder.latents("run --set model.base=moved").0, expected);
    folder.dsv(&format!("{resume} --model moved"));
    folder.latents("run");
}

#[test]
fn the_plan_for_one_card_is_the_trainers() {
    let folder = with_pipeline();
    let job = "--model wan --size 17x256x256 --lora 4 --set device=cpu";
    let plan = folder.json(&format!("plan {job} --memory 4 --json"));
    let (_, log) = folder.dsv(&format!(
        "train {job} --limit 1 --steps 1 --set sample={{steps=1,every=0}} --out run"
    ));
    let needed = format!(
        "needs about {:.2} GiB",
        plan["memory_gib"].as_f64().unwrap()
    );
    assert!(
        plan["fits"] == true && plan["tokens"] == 1280 && log.contains(&needed),
        "{plan} {log}"
    );

    let wan = |flags: &str| folder.json(&format!("plan --size 81x480x832 --json --model {flags}"));
    let lora = wan("wan-1.3b --lora 32 --memory 16");
    assert!(
        lora["fits"] == true && lora["tokens"] == 32_760 && lora["streamed_blocks"] == 0,
        "{lora}"
    );
    // In FP8 the adapters learn through the gradients of a block's 46 million merged weights, which
    // only a long clip's smaller graph makes up for.
    for (size, gain) in [("1x16x16", 0.09..0.13), ("81x480x832", -0.8..-0.4)] {
        let [mixed, fp8] = ["mixed", "fp8"].map(|it| {
            let job = "--model wan-1.3b --lora 32 --memory 80 --set train.keep_blocks=1 --json";
            let plan = folder.json(&format!("plan {job} --size {size} --set precision={it}"));
            plan["memory_gib"].as_f64().unwrap()
        });
        assert!(gain.contains(&(fp8 - mixed)), "{size}: {mixed} {fp8}");
    }
    let full = wan("wan-1.3b --memory 16");
    assert!(
        full["fits"] == false && full["advice"].as_str().unwrap().contains("--lora"),
        "{full}"
    );
    let [bf16, fp8] =
        ["auto", "fp8"].map(|it| wan(&format!("wan-14b --lora 32 --memory 48 --set frozen={it}")));
    assert!(
        bf16["fits"] == true && bf16["streamed_blocks"].as_u64() > fp8["streamed_blocks"].as_u64()
    );
    let small = wan("wan-14b --lora 32 --memory 24");
    assert!(
        small["fits"] == true && small["offloaded_blocks"].as_u64() > Some(0),
        "{small}"
    );
    // Inputs that need not leave do so to make room for attention, unless the host is refused them.
    let [saving, staying] = ["", "--set train.offload_blocks=0"].map(|flags| {
        let plan = wan(&format!("wan-1.3b --lora 32 --memory 12 {flags}"));
        assert_eq!(plan["fits"], true, "{plan}");
        plan["saved_blocks"].as_u64().unwrap()
    });
    assert!(saving >= 28 && staying < 5, "{saving} {staying}");
    assert_eq!(wan("30b --lora 32 --gpus 8")["sharded"], true);
}

#[test]
fn long_captions_count_towards_memory() {
    let text = "--set text={tokens=4096,dim=16384} --set train={batch=32,memory_gib=8}";
    Folder::new().refuses(&format!("train short.toml {text}"), "lower text.tokens");
}

/// On short clips a graph is mostly weights, so it would show if it held decoded or streamed ones too.
#[test]
fn kept_graphs_take_of_a_gpu_what_the_plan_says() {
    let folder = Folder::new();
    let Some(driver) = StandIn::build(&folder.path("driver")) else {
        return;
    };
    let one_step = "--limit 1 --steps 1 --attention dense --set sample.steps=1";
    let model = "--set model={layers=12,heads=4,head_dim=128,ffn_dim=2048}";
    folder.dsv(&format!(
        "train short.toml --size 1x64x64 {one_step} {model} --out base"
    ));
    for storage in ["frozen=fp8", "train.stream_blocks=12"] {
        let [few, all] = [1, 12].map(|kept| {
            let job = format!(
                "--model base --size 1x64x64 --lora 4 --set {storage} \
                 --set train.keep_blocks={kept} --set train.memory_gib=0.4"
            );
            let plan = folder.json(&format!("plan {job} --json"));
            let mut command = folder.command(&format!("train {job} {one_step} --device cuda"));
            driver.serve(&mut command, "89 99", &folder.path("ptx"));
            succeed(command.env("FAKE_CUDA_PEAK", folder.path("peak")));
            let peak: f64 = fs::read_to_string(folder.path("peak"))
                .unwrap()
                .parse()
                .unwrap();
            [
                peak / f64::from(1 << 30),
                plan["memory_gib"].as_f64().unwrap(),
            ]
        });
        assert_close(&[all[0] - few[0]], &[all[1] - few[1]], 0.25, storage);
    }
}

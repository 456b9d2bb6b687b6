//! Guards that several processes train, evaluate and sample as one does, and end together.

use std::fs;
use std::net::TcpListener;
use std::process::Stdio;

use crate::saved::tensors;
use crate::{Folder, assert_close, succeed};

/// 3 heads and 560 tokens: neither divides among the ranks, and 8 ranks outnumber the heads.
const JOB: &str = "train short.toml --size 5x32x56 --limit 8 --steps 6 --dense-steps 3 \
                   --set model.heads=3 --set model.head_dim=16 --set train.accumulate=2";

impl Folder {
    fn assert_alike(&self, run: &str, reference: &str, what: &str) {
        for field in ["loss", "gradient_norm", "held_out_loss", "density", "stage"] {
            let [ours, theirs] = [run, reference].map(|run| self.column(run, field));
            // A run in pieces evaluates at the end of each.
            let ends = |all: &[f64]| vec![all[0], all[all.len() - 1]];
            match field {
                "held_out_loss" => assert_close(&ends(&ours), &ends(&theirs), 1e-3, what),
                _ => assert_close(&ours, &theirs, 1e-3, &format!("{what}, {field}")),
            }
        }
        for part in ["model.", "ema.", "optimizer.mean."] {
            let [ours, theirs] =
                [run, reference].map(|run| tensors(&self.checkpoint(run, 6), part));
            assert!(ours.keys().eq(theirs.keys()));
            let (mut error, mut size) = (0.0, 0.0);
            for (ours, theirs) in ours.values().zip(theirs.values()) {
                assert_eq!(ours.0, theirs.0);
                error += ours
                    .1
                    .iter()
                    .zip(&theirs.1)
                    .map(|(a, b)| (a - b).powi(2))
                    .sum::<f32>();
                size += theirs.1.iter().map(|b| b * b).sum::<f32>();
            }
            assert!(
                error.sqrt() < 1e-3 * size.sqrt(),
                "{what}, {part}: {error} of {size}"
            );
        }
    }
}

#[test]
fn any_number_of_ranks_trains_as_one_does() {
    let (folder, job) = (Folder::new(), format!("{JOB} --density 0.4"));
    folder.dsv(&format!("{job} --out one"));
    for (at, flags) in [
        "--ranks 2",
        "--ranks 3 --set parallel.routing=direct --set parallel.shard=true",
        "--ranks 4 --set parallel.head_ranks=2 --set train.keep_blocks=0",
        "--ranks 8 --set parallel.head_ranks=8",
    ]
    .iter()
    .enumerate()
    {
        let (out, log) = folder.dsv(&format!("{job} {flags} --out many{at}"));
        assert_eq!(
            (out, log.matches("clips to train on").count()),
            (format!("many{at}\n"), 1)
        );
        folder.assert_alike(&format!("many{at}"), "one", flags);
    }
}

#[test]
fn ranks_pool_and_share_out_muon_as_one_does() {
    let job = format!("{} --density 0.4", JOB.replace("--dense-steps 3", ""));
    let folder = Folder::new();
    folder.dsv(&format!("{job} --out one"));
    let flags = "--ranks 3 --set parallel.routing=direct --set parallel.shard=true";
    folder.dsv(&format!("{job} {flags} --out many"));
    folder.assert_alike("many", "one", flags);
}

#[test]
fn adapters_train_on_sharded_weights_as_on_whole_ones() {
    let folder = Folder::new();
    folder.dsv(&format!("{JOB} --density 0.4 --out base"));
    for frozen in ["f32", "fp8"] {
        let job = format!(
            "{JOB} --model base --lora 2 --set data.held_out=0.25 --density 0.4 --set frozen={frozen} --set train.keep_blocks=1"
        );
        let [one, many] = ["one", "many"].map(|name| format!("{name}-{frozen}"));
        folder.dsv(&format!("{job} --out {one}"));
        folder.dsv(&format!(
            "{job} --ranks 3 --set parallel.shard=true --out {many}"
        ));
        folder.assert_alike(&many, &one, frozen);
    }
}

#[test]
fn a_block_takes_the_collectives_that_the_simulator_counts() {
    let folder = Folder::new();
    for (shard, expected) in [(true, 3), (false, 2)] {
        let job =
            format!("--set parallel.shard={shard} --set train={{optimizer='adamw',keep_blocks=0}}");
        let [two, three] = [2, 3].map(|layers| {
            let run = format!("{shard}-{layers}");
            folder.dsv(&format!("train short.toml --limit 4 --steps 7 --attention dense {job} --set model.layers={layers} --ranks 2 --out {run}"));
            let counts = &folder.metrics(&run)[6]["counts"];
            assert!(counts["exchanges"].as_u64() > counts["collectives"].as_u64() && counts["host_waits"] == counts["exchanges"], "{counts}");
            counts["collectives"].as_u64().unwrap()
        });
        let plan = folder.json(&format!(
            "plan --model tiny --tokens 4096 --gpus 2 {job} --json"
        ));
        assert_eq!(
            [three - two, plan["block_collectives"].as_u64().unwrap()],
            [expected; 2]
        );
    }
}

#[test]
fn one_task_is_no_launchers_group() {
    let folder = Folder::new();
    for variables in [
        [("RANK", "0"), ("WORLD_SIZE", "1")],
        [("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "1")],
    ] {
        let mut command = folder.command("train short.toml --limit 4 --steps 1 --ranks 2");
        let (_, log) = succeed(command.envs(variables));
        assert!(log.contains("2 ranks"), "{log}");
    }
}

#[test]
fn doctor_writes_a_cluster_that_can_be_planned_for() {
    let folder = Folder::new();
    let doctor = "doctor --ranks 3 --device cpu --out ours.toml";
    let (text, _) = folder.dsv(doctor);
    assert_eq!(text, fs::read_to_string(folder.path("ours.toml")).unwrap());
    folder.refuses(doctor, "exists already");
    folder.refuses("doctor --ranks 1", "2 or more");
    let plan = "plan --model small --tokens 8192 --json --gpus";
    let seconds = |flags: &str| {
        folder.json(&format!("{plan} 3 {flags}"))["step_seconds"]
            .as_f64()
            .unwrap()
    };
    assert!(seconds("--set parallel.cluster=ours.toml") > 10.0 * seconds(""));
    folder.refuses(
        &format!("{plan} 4 --set parallel.cluster=ours.toml"),
        "one host of 3",
    );
}

/// The window draws no samples, which replicas would draw differently.
#[test]
fn a_run_resumes_on_other_ranks_with_replicas_and_shards() {
    let (folder, job) = (
        Folder::new(),
        format!("{JOB} --attention window --density 0.4"),
    );
    folder.dsv(&format!("{job} --out one"));
    let shared = "--set parallel.replicas=2 --set parallel.shard=true --set train.keep_blocks=1";
    folder.dsv(&format!(
        "{} --out many --ranks 4 {shared}",
        job.replace("--steps 6", "--steps 2")
    ));
    folder.dsv("train --out many --resume --steps 3 --device cpu");
    folder.dsv(
        "train --out many --resume --steps 5 --device cpu --ranks 3 --set parallel.shard=true",
    );
    folder.dsv(
        "train --out many --resume --steps 6 --device cpu --ranks 2 --set parallel.replicas=2",
    );
    folder.assert_alike("many", "one", "in pieces");
}

#[test]
fn ranks_evaluate_and_sample_as_one_does() {
    let folder = Folder::new();
    folder.dsv(&format!("{JOB} --density 0.4 --out run"));
    let results = ["", "--ranks 3 --set parallel.shard=true"].map(|flags| {
        let found = folder.json(&format!("eval run --json --device cpu {flags}"));
        folder.dsv(&format!(
            "sample run --prompt waves --out waves.gif --device cpu {flags}"
        ));
        let figures =
            ["held_out_loss", "recall", "density"].map(|name| found[name].as_f64().unwrap());
        (
            figures,
            image::open(folder.path("waves.gif"))
                .unwrap()
                .into_rgb8()
                .into_raw(),
        )
    });
    let [(expected, pixels), (found, theirs)] = results;
    assert_close(&found, &expected, 1e-3, "eval");
    let gap: usize = pixels
        .iter()
        .zip(&theirs)
        .map(|(a, b)| usize::from(a.abs_diff(*b)))
        .sum();
    // A GIF's palette can turn on the last bit of a pixel.
    assert!(
        pixels.len() == theirs.len() && gap < 4 * pixels.len(),
        "{gap}"
    );
}

#[test]
fn a_launchers_ranks_meet_unless_their_configs_differ() {
    let folder = Folder::new();
    for (seed, agreed) in [(0, true), (1, false)] {
        let port = TcpListener::bind("127.0.0.1:0")
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let ranks = [0, 1].map(|rank| {
            let mut command =
                folder.command(&format!("{JOB} --seed {} --out run{seed}", seed * rank));
            for (name, value) in [
                ("RANK", rank),
                ("LOCAL_RANK", rank),
                ("WORLD_SIZE", 2),
                ("LOCAL_WORLD_SIZE", 2),
            ] {
                command.env(name, value.to_string());
            }
            command.env("DSV_PORT", port.to_string());
            command
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        });
        for output in ranks.map(|rank| rank.wait_with_output().unwrap()) {
            let log = String::from_utf8_lossy(&output.stderr);
            assert_eq!(output.status.success(), agreed, "{log}");
            assert_eq!(log.contains("seed = 1"), !agreed, "{log}");
        }
        assert_eq!(folder.path(&format!("run{seed}")).exists(), agreed);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_killed_rank_is_named_a_signal_saves_and_the_run_goes_on() {
    let folder = Folder::new();
    let job = format!("{JOB} --density 0.4 --save-every 2 --out run --resume");
    let endless = job.replace(
        "--steps 6",
        "--steps 900 --ranks 3 --set parallel.shard=true",
    );
    let steps =
        || fs::read_to_string(folder.path("run/metrics.jsonl")).map_or(0, |it| it.lines().count());
    for (signal, victim, code, said) in [
        ("-KILL", 2, Some(1), "error: rank 2 "),
        ("-KILL", 0, None, "error: rank 0 "),
        ("-TERM", 0, Some(143), "stopped and saved"),
        ("-USR1", 0, Some(138), "stopped and saved"),
    ] {
        let goal = steps() + 3;
        let mut leader = folder
            .command(&endless)
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        while steps() < goal {
            assert!(leader.try_wait().unwrap().is_none());
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        // The leader's children, in the order that it started them.
        let id = leader.id();
        let children = fs::read_to_string(format!("/proc/{id}/task/{id}/children")).unwrap();
        let all = format!("{id} {children}");
        let target = all.split_whitespace().nth(victim).unwrap();
        succeed(std::process::Command::new("sh").args(["-c", &format!("kill {signal} {target}")]));
        // The pipe closes only once every rank has ended.
        let output = leader.wait_with_output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == code && log.contains(said),
            "{:?} {log}",
            output.status
        );
    }
    let total = steps() + 1;
    folder.dsv(&job.replace("--steps 6", &format!("--steps {total}")));
    assert_eq!(
        folder.column("run", "step"),
        Vec::from_iter((1..=total).map(|it| it as f64))
    );
}

#[test]
fn a_mistake_with_ranks_gets_one_message() {
    let folder = Folder::new();
    for (flags, cause) in [
        ("--ranks 0", "1 to 1024 ranks"),
        ("--ranks 3 --set train.stepz=1", "train.steps"),
        ("--ranks 8", "too few for 8 ranks"),
        ("--ranks 3 --set parallel.replicas=2", "does not divide"),
        ("--ranks 2 --set parallel.replicas=2", "train.accumulate"),
        ("--ranks 2 --set parallel.head_ranks=0", "head_ranks"),
        (
            "--ranks 2 --set parallel.cluster=absent.toml",
            "absent.toml",
        ),
    ] {
        folder.refuses(&format!("train short.toml --limit 4 {flags}"), cause);
    }
    assert!(!folder.path("runs").exists());
    // A rank that had started would have named its device.
    folder.dsv("train short.toml --limit 4 --steps 1 --out run");
    for job in [
        "train short.toml",
        "train --out run --resume",
        "eval run",
        "sample run --prompt red --out red.gif",
    ] {
        let log = folder.refusal(&format!("{job} --ranks 1000"));
        assert!(
            log.contains("too few for 1000") && log.lines().count() == 1,
            "{log}"
        );
    }
}

#[test]
fn a_plan_beats_its_baselines_and_follows_a_runs_profile() {
    let folder = Folder::new();
    let seconds = |flags: &str| {
        let plan = folder.json(&format!("plan --tokens 131072 --gpus 16 --json {flags}"));
        let seconds = plan["step_seconds"].as_f64().unwrap();
        for name in ["ulysses", "ring", "all-gather"] {
            assert!(
                seconds <= plan["baselines"][name].as_f64().unwrap(),
                "{plan}"
            );
        }
        seconds
    };
    assert!(seconds("--model 2.7b") < seconds("--model 2.7b --density 0.5"));
    folder.dsv("train short.toml --limit 4 --dense-steps 2 --density 0.25 --out run");
    let given =
        seconds("--model tiny --density 0.25 --set attention.group=32 --set data.size=4x32x32");
    assert_eq!(seconds("--profile run"), given);
    folder.refuses("plan --model 2.7b --tokens 100 --gpus 0", "GPUs");
}

#[test]
fn a_plan_for_several_gpus_saves_attention_where_it_fits_and_counts_fp8() {
    let folder = Folder::new();
    let figures = |flags: &str| {
        let job = "--model wan-1.3b --tokens 262144 --gpus 2 --set parallel.shard=false";
        let plan = folder.json(&format!("plan {job} --json {flags}"));
        assert_eq!(plan["fits"], true, "{plan}");
        ["step_seconds", "memory_gib"].map(|key| plan[key].as_f64().unwrap())
    };
    let [seconds, gib] = figures("");
    let [tight_seconds, tight_gib] = figures(&format!("--memory {}", gib - 5.0));
    assert!(tight_seconds > seconds && tight_gib <= gib - 5.0);
    assert!(figures("--set precision=fp8")[1] < gib);
}

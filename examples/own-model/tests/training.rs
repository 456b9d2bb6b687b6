//! Guards against a model of one's own losing recomputation, sharding, ranks or exact resume.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::Value;

const CONFIG: &str = include_str!("../config.toml");

fn command(folder: &Path, config: &str, args: &str) -> Command {
    fs::write(folder.join("config.toml"), config).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_own-model"));
    command
        .arg("config.toml")
        .args(args.split(' '))
        .current_dir(folder);
    command
}

/// The held-out loss that the program prints, and its log.
fn finish(mut command: Command) -> (f64, String) {
    let output = command.output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert!(output.status.success(), "{log}");
    (out.trim().parse().unwrap(), log)
}

fn column(run: &Path, field: &str) -> Vec<f64> {
    let text = fs::read_to_string(run.join("metrics.jsonl")).unwrap_or_default();
    let value = |line| serde_json::from_str::<Value>(line).ok()?[field].as_f64();
    text.lines().filter_map(value).collect()
}

#[test]
fn it_learns_the_same_when_killed_recomputed_or_sharded_over_two_ranks() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let recomputing = CONFIG.replace("save_every", "keep_blocks = 0, save_every");
    let (held_out, _) = finish(command(folder, &recomputing, "--out whole"));
    let losses = column(&folder.join("whole"), "loss");
    assert!(held_out < 0.6 * column(&folder.join("whole"), "held_out_loss")[0]);
    assert!(column(&folder.join("whole"), "density")[59] < 1.0);
    assert!(folder.join("whole/circle.gif").is_file());

    let sharded = format!("{recomputing}parallel.shard = true\n");
    // Burn's layers round differently with a graph and without one.
    for (run, config, ranks, kept, bound) in [
        ("same", &*recomputing, 1, 0, 0.0),
        ("graphs", CONFIG, 1, 2, 1e-3),
        ("sharded", &sharded, 2, 0, 1e-3),
    ] {
        let args = format!("--out {run} --ranks {ranks}");
        let mut killed = command(folder, config, &args)
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        while column(&folder.join(run), "loss").len() < 10 {
            assert!(killed.try_wait().unwrap().is_none());
            std::thread::sleep(Duration::from_millis(1));
        }
        killed.kill().unwrap();
        killed.wait().unwrap();

        let (resumed, log) = finish(command(folder, config, &args));
        assert!(
            !log.contains("from step 0") && log.contains(&format!("{kept} of 2 blocks keep")),
            "{log}"
        );
        let ours = column(&folder.join(run), "loss");
        assert_eq!(ours.len(), 60);
        for (ours, whole) in ours.iter().zip(&losses).chain([(&resumed, &held_out)]) {
            assert!(
                (ours - whole).abs() <= bound * whole,
                "{run}: {ours} for {whole}"
            );
        }
    }

    let ranks = dsv_train::Ranks::default();
    let built_in = dsv_train::evaluate(
        &folder.join("whole"),
        &Default::default(),
        &ranks,
        &mut drop,
    );
    let message = built_in.unwrap_err().to_string();
    assert!(
        message.contains("architecture is \"own-model\""),
        "{message}"
    );
}

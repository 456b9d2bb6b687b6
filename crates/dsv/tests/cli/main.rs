//! The `dsv` program, run as a user runs it.

mod choosing;
#[cfg(target_os = "linux")]
mod cuda_faults;
mod cuda_kernels;
mod damage;
mod data;
mod fine_tuning;
mod frozen;
mod generating;
mod guard;
#[cfg(target_os = "linux")]
mod hosts;
#[cfg(unix)]
mod interruptions;
mod logging;
mod lora;
mod memory;
mod mistakes;
mod optimizer;
mod pretrained;
mod ranks;
mod recipe;
mod records;
mod released;
mod resume;
#[cfg(unix)]
mod running;
mod samples;
mod saved;
#[path = "../../../../tests/hub_server.rs"]
mod server;
mod skips;
mod sparsify;
#[path = "../../../../tests/fake_cuda/stand_in.rs"]
mod stand_in;
#[path = "../../../../tests/support.rs"]
mod support;
mod training;
mod warnings;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

/// A run of 256 tokens in groups of 32, which takes a second or so.
const SHORT: &str = "\
device = 'cpu'
data.size = '4x32x32'
train = { steps = 8, warmup_steps = 2, eval_samples = 2 }
sample.steps = 2
attention = { group = 32, profile_every = 2 }
";

/// A working folder that holds `short.toml`.
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(TempDir::new().unwrap());
        fs::write(folder.path("short.toml"), SHORT).unwrap();
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, args: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_dsv"));
        command
            .args(args.split_whitespace())
            .env("HF_HUB_OFFLINE", "1")
            .current_dir(self.0.path());
        command
    }

    /// Standard output and standard error of a command that must succeed.
    fn dsv(&self, args: &str) -> (String, String) {
        succeed(&mut self.command(args))
    }

    fn json(&self, args: &str) -> Value {
        serde_json::from_str(&self.dsv(args).0).unwrap()
    }

    /// Standard error of a command that must fail.
    fn refusal(&self, args: &str) -> String {
        let output = self.command(args).output().unwrap();
        assert_eq!(output.status.code(), Some(1), "{args}");
        String::from_utf8(output.stderr).unwrap()
    }

    /// The captioned folder `name`, of grey frames that start at `level`.
    fn frame_folder(&self, name: &str, frames: u8, level: u8) {
        fs::create_dir_all(self.path(name)).unwrap();
        for at in 0..frames {
            let frame = image::RgbImage::from_pixel(32, 32, [level + at; 3].into());
            frame.save(self.path(&format!("{name}/{at}.png"))).unwrap();
        }
        fs::write(self.path(&format!("{name}.txt")), format!("grey {level}")).unwrap();
    }

    /// One field of each line of a run's metrics that has it.
    fn column(&self, run: &str, field: &str) -> Vec<f64> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        text.lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).unwrap()[field].as_f64())
            .collect()
    }
}

fn copy(from: &Path, to: &Path) {
    if from.is_file() {
        fs::copy(from, to).unwrap();
        return;
    }
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        copy(&entry.path(), &to.join(entry.file_name()));
    }
}

fn assert_close(ours: &[f64], theirs: &[f64], bound: f64, what: &str) {
    assert!(!ours.is_empty() && ours.len() == theirs.len(), "{what}");
    for (a, b) in ours.iter().zip(theirs) {
        assert!(
            (a - b).abs() <= bound * b.abs(),
            "{what}: {ours:?} for {theirs:?}"
        );
    }
}

fn succeed(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [out, log] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}\n{out}{log}");
    (out, log)
}

//! Whole training and sampling steps, beside diffusers' compiled model.

mod case;
mod workload;

use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use dsv_dit::Preset;
use serde::Serialize;

use case::Kind;
pub use case::{Case, cases};
use workload::Measured;
pub use workload::run as run_here;

use crate::{Arguments, Peer, python};

const SCRIPT: &str = include_str!("../../peers/step.py");

#[derive(PartialEq, Serialize)]
struct Request {
    layers: usize,
    heads: usize,
    ffn_dim: usize,
    frames: usize,
    train: bool,
}

/// The peer is always dense. The larger model's row only shows that it fits.
fn request(case: &Case) -> Option<Request> {
    let dit = case.dit();
    (case.preset == Preset::Wan1_3B).then_some(Request {
        layers: dit.layers,
        heads: dit.heads,
        ffn_dim: dit.ffn_dim,
        frames: case.frames,
        train: case.kind != Kind::Sample,
    })
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    case: Case,
    #[serde(flatten)]
    measured: Measured,
    peer_seconds: Option<f64>,
}

#[derive(Serialize)]
struct Report {
    version: u32,
    peers: Option<String>,
    rows: Vec<Row>,
}

pub fn run(cases: &[Case], arguments: &Arguments) -> anyhow::Result<()> {
    let mut requests = Vec::new();
    for wanted in cases.iter().filter_map(request) {
        if arguments.peers.contains(&Peer::Diffusers) && !requests.contains(&wanted) {
            requests.push(wanted);
        }
    }
    let (peers, times) = python::run::<f64>(&arguments.python, SCRIPT, &requests)?;
    println!("{}\n", peers.as_deref().unwrap_or("no peers"));
    println!("| Step | dsv, s | diffusers, s | Times diffusers | First step, s | GiB |");
    println!("|{}", "---|".repeat(6));
    let mut report = Report {
        version: 1,
        peers,
        rows: Vec::new(),
    };
    for case in cases {
        let measured = measure(case, arguments).with_context(|| case.to_string())?;
        let timed = request(case).and_then(|wanted| requests.iter().position(|it| *it == wanted));
        let peer_seconds = timed.map(|at| times[at]);
        let mean = measured.seconds.iter().sum::<f64>() / measured.seconds.len() as f64;
        let [peer, ratio] = [1.0, mean].map(|unit| {
            peer_seconds.map_or_else(String::new, |peer| format!("{:.2}", peer / unit))
        });
        let (first, gib) = (measured.first_step_seconds, measured.gib);
        println!("| {case} | {mean:.2} | {peer} | {ratio} | {first:.0} | {gib:.1} |");
        report.rows.push(Row {
            case: *case,
            measured,
            peer_seconds,
        });
        crate::save(&report, &arguments.out.join("step.json"))?;
    }
    println!();
    Ok(())
}

fn measure(case: &Case, arguments: &Arguments) -> anyhow::Result<Measured> {
    let folder = tempfile::tempdir_in(&arguments.out)?;
    let output = Command::new(std::env::current_exe()?)
        .args(["--one-step-case", &serde_json::to_string(case)?, "--out"])
        .arg(folder.path())
        // The driver would otherwise keep compiled kernels from one process to the next.
        .env("CUDA_CACHE_DISABLE", "1")
        .stderr(Stdio::inherit())
        .output()?;
    ensure!(output.status.success(), "it ended with {}", output.status);
    Ok(serde_json::from_slice(&output.stdout)?)
}

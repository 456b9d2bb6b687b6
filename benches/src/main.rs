//! Times forward plus backward of `dsv`'s attention beside PyTorch's, on one CUDA device. The
//! program carries its PyTorch script, so it runs on a host without cargo or this checkout.

mod case;
mod chart;
mod peers;
mod report;
mod seed;
mod timing;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use burn::tensor::Device;
use clap::Parser;

use case::Suite;
use peers::Peer;
use report::Report;

/// Times forward plus backward of dsv's attention beside PyTorch's: bf16, batch 1, 16 heads of 128.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The sets of cases to run.
    #[arg(long, value_delimiter = ',', default_value = "headline")]
    suite: Vec<Suite>,
    /// Runs only the cases whose name holds this text; may be repeated.
    #[arg(long)]
    only: Vec<String>,
    /// The PyTorch kernels to time; with no value, none.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "cudnn,flash2,flex")]
    peers: Vec<Peer>,
    /// The Python that has PyTorch.
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Takes the median of three runs, without criterion: for a profiler, or a rough look.
    #[arg(long)]
    quick: bool,
    /// The folder for attention.json, attention.svg and criterion's samples.
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
}

fn main() -> ExitCode {
    match run(&Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> anyhow::Result<()> {
    let mut cases = case::cases(&arguments.suite);
    cases.retain(|case| {
        arguments.only.is_empty()
            || arguments
                .only
                .iter()
                .any(|text| case.to_string().contains(text))
    });
    ensure!(
        !cases.is_empty(),
        "no case has {:?} in its name",
        arguments.only
    );
    ensure!(
        burn::cubecl::Device::cuda(0).is_ok(),
        "the benchmark needs a CUDA device, and this host has none"
    );
    let device = Device::cuda(0);
    let out = &arguments.out;
    std::fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;

    // The peers go first, so that they have the whole of the device's memory.
    let peers = peers::time(&arguments.python, &arguments.peers, &cases)?;
    let mut timer = timing::Timer::new(&device, &out.join("criterion"), arguments.quick);
    let mut report = Report::new(&device, peers.versions.clone());
    for case in cases {
        let measured =
            workload::measure(&case, &device, &mut timer).with_context(|| case.to_string())?;
        report.add(&case, measured, peers.beside(&case));
        report.save(&out.join("attention.json"))?;
    }
    print!("{report}");
    chart::draw(&report, &out.join("attention.svg"))
}

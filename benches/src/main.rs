//! Times `dsv` beside PyTorch on one CUDA device. The program carries its PyTorch scripts, so it
//! runs on a host without cargo or this checkout.

mod attention;
mod predictors;
mod python;
mod step;
mod timeline;
mod timing;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use clap::{Parser, ValueEnum};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Suite {
    /// Attention with the defaults, single keys and all keys, at 32,768 and 131,072 tokens.
    Headline,
    /// What the tail, unequal budgets, popular tiles and the `mma` path cost.
    Variants,
    /// Tiles from 4,096 to 524,288 tokens, and from density 0.02 to 1.
    Sweep,
    /// What selecting and learning cost with each kind of predictor, and with none.
    Predictors,
    /// Whole training and sampling steps.
    Step,
    /// When the copy engine's transfers run, beside attention, on two ranks.
    Timeline,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
enum Peer {
    /// cuDNN's dense attention, which one ratio of attention is taken against.
    Cudnn,
    /// FlashAttention-2, dense.
    Flash2,
    /// FlexAttention on random tiles of 128, with its mask given.
    Flex,
    /// FlashAttention-4, dense or on tiles that pooling selects; for whole steps, inside diffusers.
    Flash4,
    /// diffusers' Wan transformer, compiled, on cuDNN's attention, for whole steps.
    Diffusers,
}

/// Times dsv's attention and its whole steps beside PyTorch's, in bf16 at batch 1.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The sets of cases to run.
    #[arg(long, value_delimiter = ',', default_value = "headline,step")]
    suite: Vec<Suite>,
    /// Runs only the cases whose name holds this text; may be repeated.
    #[arg(long)]
    only: Vec<String>,
    /// The peers to time; with no value, none.
    #[arg(long, value_delimiter = ',', num_args = 0.., default_value = "cudnn,flash2,flex,flash4,diffusers")]
    peers: Vec<Peer>,
    /// Gives the models of whole steps so many blocks: few enough, say, that the card keeps every graph.
    #[arg(long)]
    blocks: Option<usize>,
    /// The Python that has PyTorch and diffusers.
    #[arg(long, default_value = "python3")]
    python: PathBuf,
    /// Takes the median of three runs of attention, without criterion: for a profiler, or a rough look.
    #[arg(long)]
    quick: bool,
    /// The folder for each suite's JSON and chart, and criterion's samples.
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// How the program starts itself for one whole step's case, given as JSON.
    #[arg(long, hide = true)]
    one_step_case: Option<String>,
    /// How it starts itself as the timeline's other rank.
    #[arg(long, hide = true)]
    timeline_peer: bool,
}

impl Arguments {
    fn wants(&self, case: &impl ToString) -> bool {
        self.only.is_empty() || self.only.iter().any(|text| case.to_string().contains(text))
    }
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
    let out = &arguments.out;
    if let Some(case) = &arguments.one_step_case {
        return step::run_here(&serde_json::from_str(case)?, out);
    }
    if arguments.timeline_peer {
        return timeline::assist();
    }
    let mut kernels = attention::cases(&arguments.suite);
    let mut steps = step::cases(arguments.blocks);
    kernels.retain(|case| arguments.wants(case));
    steps.retain(|case| arguments.suite.contains(&Suite::Step) && arguments.wants(case));
    let [predictors, timeline] =
        [Suite::Predictors, Suite::Timeline].map(|suite| arguments.suite.contains(&suite));
    ensure!(
        predictors || timeline || !(kernels.is_empty() && steps.is_empty()),
        "no case has {:?} in its name",
        arguments.only
    );
    ensure!(
        burn::cubecl::Device::cuda(0).is_ok(),
        "the benchmark needs a CUDA device, and this host has none"
    );
    std::fs::create_dir_all(out).with_context(|| format!("cannot create {}", out.display()))?;
    // Whole steps go first, while this process holds none of the device's memory.
    if !steps.is_empty() {
        step::run(&steps, arguments)?;
    }
    if !kernels.is_empty() {
        attention::run(&kernels, arguments)?;
    }
    if predictors {
        predictors::run(arguments)?;
    }
    if timeline {
        timeline::run(out)?;
    }
    // CubeCL's thread panics if it still has work when CUDA shuts down.
    Ok(burn::tensor::Device::cuda(0).sync()?)
}

fn save(report: &impl Serialize, path: &Path) -> anyhow::Result<()> {
    std::fs::write(path, serde_json::to_string_pretty(report)?)
        .with_context(|| format!("cannot write {}", path.display()))
}

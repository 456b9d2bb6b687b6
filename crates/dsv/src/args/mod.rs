//! The command line.

mod settings;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

pub use settings::set;

const DEVICES: [&str; 4] = ["auto", "cpu", "cuda", "wgpu"];
const MODES: [&str; 3] = ["dsv", "dense", "window"];
const WEIGHTS: [&str; 2] = ["ema", "raw"];

#[derive(Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Train a model; with no arguments, a tiny one on built-in clips
    Train {
        #[command(flatten)]
        training: Training,
        /// Go on with the run in --out from its newest checkpoint
        #[arg(long)]
        resume: bool,
        #[command(flatten)]
        ranks: RankCount,
    },
    /// List the clips that training would use, and what is skipped and why
    Check {
        /// A CSV, TSV or JSON manifest, a tar shard, or a folder of one manifest, shards or clips
        path: PathBuf,
        #[command(flatten)]
        clips: Clips,
        #[command(flatten)]
        overrides: Overrides,
        /// Print JSON, with every skipped clip
        #[arg(long)]
        json: bool,
    },
    /// Decode and encode clips into the cache; train does this when needed
    Prepare {
        #[command(flatten)]
        training: Training,
        /// Also cache this prompt, for sampling later; may be repeated
        #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
        prompt: Vec<String>,
    },
    /// Generate a video from a run
    Sample {
        #[command(flatten)]
        trained: Trained,
        /// What the video should show
        #[arg(long, allow_hyphen_values = true)]
        prompt: String,
        /// The file to write: .gif, or .mp4 with FFmpeg
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Use the run's size that is nearest to this shape [default: the one with most clips]
        #[arg(long, value_name = "WIDTH:HEIGHT")]
        aspect: Option<String>,
        /// Seed of the noise [default: 0]
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
        /// Euler steps [default: 20]
        #[arg(long, value_name = "N")]
        steps: Option<u64>,
        /// How strongly to follow the prompt; 1 turns guidance off [default: 1.5 for tiny, else 3]
        #[arg(long, value_name = "G")]
        guidance: Option<f32>,
    },
    /// Measure a run's held-out loss, and each block's recall and density
    Eval {
        #[command(flatten)]
        trained: Trained,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Simulate a training step on several GPUs, beside simpler ways to split it
    Plan {
        #[command(flatten)]
        planning: Planning,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Write a run's model, or its LoRA adapters, in the form that diffusers loads
    Export {
        /// The folder that `dsv train` wrote
        run: PathBuf,
        /// A new or empty folder
        #[arg(long, value_name = "FOLDER")]
        out: PathBuf,
        /// The running average of the weights, or those of the last step [default: ema]
        #[arg(long, value_parser = WEIGHTS)]
        weights: Option<String>,
    },
    /// List the devices and check the attention kernels on each
    Doctor {
        /// Check only this kind of device; auto checks all
        #[arg(long, value_parser = DEVICES, default_value = "auto")]
        device: String,
        /// Run only a few small cases
        #[arg(long)]
        quick: bool,
        /// Leave out the case of more than 2^31 elements on CUDA
        #[arg(long)]
        no_large: bool,
    },
}

#[derive(Args)]
pub struct RankCount {
    /// Split each sequence over this many processes on this host, one for each GPU
    #[arg(long = "ranks", value_name = "N")]
    pub count: Option<usize>,
}

#[derive(Args)]
pub struct Planning {
    /// A preset, a diffusers folder or a hub id
    #[arg(long, value_name = "PRESET", required_unless_present = "profile")]
    model: Option<String>,
    /// Tokens in a sequence
    #[arg(long, value_name = "N")]
    pub tokens: usize,
    /// GPUs in all
    #[arg(long, value_name = "N")]
    pub gpus: usize,
    /// A TOML description of the hosts and their links [default: H100s, eight to a host]
    #[arg(long, value_name = "FILE")]
    cluster: Option<PathBuf>,
    /// Take each head's density from this run
    #[arg(long, value_name = "RUN")]
    pub profile: Option<PathBuf>,
    /// Every head's density, without --profile [default: 0.125]
    #[arg(long, value_name = "D", conflicts_with = "profile")]
    density: Option<f64>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
pub struct Overrides {
    /// Set any config key, such as train.batch=2; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[derive(Args)]
pub struct Clips {
    /// The folder of a manifest's videos [default: videos/ or video/ beside it]
    #[arg(long, value_name = "DIR")]
    videos: Option<PathBuf>,
    /// tiny, small, wan-1.3b, 0.8b, 2.7b or 30b; or weights to start from: a run, a diffusers
    /// folder or a hub id [default: tiny]
    #[arg(long, value_name = "PRESET|FOLDER")]
    model: Option<String>,
    /// A pretrained autoencoder's folder or hub id [default: the model's own, or the built-in codec]
    #[arg(long, value_name = "FOLDER")]
    autoencoder: Option<PathBuf>,
    /// A T5, UMT5 or CLIP folder or hub id [default: the model's own, or the built-in embedding]
    #[arg(long, value_name = "FOLDER")]
    text_encoder: Option<PathBuf>,
    /// In pixels [default: 16x64x64 for tiny, else 16x256x512]
    #[arg(long, value_name = "FRAMESxHEIGHTxWIDTH")]
    size: Option<String>,
    /// Draw this many of the clips that pass the filters and whose video is present
    #[arg(long, value_name = "N")]
    limit: Option<u64>,
    /// Keep clips whose caption contains this regular expression, in any case
    #[arg(long, value_name = "REGEX", allow_hyphen_values = true)]
    filter: Option<String>,
    /// Keep clips at least this long
    #[arg(long, value_name = "S")]
    min_seconds: Option<f64>,
    /// Keep clips at most this long
    #[arg(long, value_name = "S")]
    max_seconds: Option<f64>,
}

#[derive(Args)]
pub struct Compute {
    /// Where to run [default: auto]
    #[arg(long, value_parser = DEVICES)]
    device: Option<String>,
    /// Learned sparse attention, dense attention, or a fixed 3D window [default: dsv, or the run's]
    #[arg(long, value_parser = MODES)]
    attention: Option<String>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Args)]
pub struct Training {
    /// A TOML file of settings; flags override it
    config: Option<PathBuf>,
    /// A CSV, TSV or JSON manifest, a tar shard, or a folder of one manifest, shards or clips
    #[arg(long, value_name = "PATH")]
    data: Option<PathBuf>,
    #[command(flatten)]
    clips: Clips,
    /// The run's folder [default: runs/001, runs/002, ...]
    #[arg(long, value_name = "RUN")]
    out: Option<PathBuf>,
    /// The run's total number of steps
    #[arg(long, value_name = "N")]
    steps: Option<u64>,
    /// Seed of the weights, the order of clips and the noise [default: 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End stage 1 at this step
    #[arg(long, value_name = "N")]
    dense_steps: Option<u64>,
    /// Fix each head's share of keys, and force sparse attention throughout stage 2
    #[arg(long, value_name = "D")]
    density: Option<f64>,
    /// Train only adapters of this rank, on the weights that --model names
    #[arg(long, value_name = "RANK")]
    lora: Option<u64>,
    /// Steps between checkpoints [default: 500]
    #[arg(long, value_name = "N")]
    save_every: Option<u64>,
    #[command(flatten)]
    compute: Compute,
}

#[derive(Args)]
pub struct Trained {
    #[command(flatten)]
    pub ranks: RankCount,
    /// The folder that `dsv train` wrote
    pub run: PathBuf,
    /// The running average of the weights, or those of the last step [default: ema]
    #[arg(long, value_parser = WEIGHTS)]
    weights: Option<String>,
    #[command(flatten)]
    compute: Compute,
}

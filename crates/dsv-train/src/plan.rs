//! What a training step would take, without a model or a device: on one card, or on a cluster.

use std::fmt;
use std::path::Path;

use burn::tensor::{DType, Device};
use dsv_dit::{Dit, Preset};
use dsv_planner::{Plan, Work};
use serde::Serialize;

use crate::config::Config;
use crate::memory::{self, Census, GIB, Room};
use crate::stored::Stored;
use crate::{DeviceChoice, Error, Event, Report, Settings, encoders};

/// The card that is planned for when no memory is given.
const USUAL_GIB: f64 = 79.0;
/// The frames to a latent frame, and the channels, of Wan's autoencoder.
const WAN_FRAMES: usize = 4;
const WAN_CHANNELS: usize = 16;

/// Whether a run fits one card, and how. It serialises to JSON and displays as a few lines.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Fit {
    /// Whether `memory_gib` is within `capacity_gib`.
    pub fits: bool,
    /// The peak of a training step as it would run, or where it does not fit the least.
    pub memory_gib: f64,
    /// What the run may take.
    pub capacity_gib: f64,
    /// Tokens in a clip.
    pub tokens: usize,
    /// Blocks that keep their graph.
    pub kept_blocks: usize,
    /// Recomputed blocks that keep attention's output.
    pub saved_blocks: usize,
    /// Blocks whose frozen matrices stay on the host.
    pub streamed_blocks: usize,
    /// Recomputed blocks whose input waits on the host.
    pub offloaded_blocks: usize,
    /// What to change, if it does not fit.
    pub advice: Option<String>,
    #[serde(skip)]
    blocks: String,
}

impl fmt::Display for Fit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verdict = if self.fits { "fits" } else { "does not fit" };
        writeln!(
            f,
            "A step of {} tokens {verdict}: it needs about {:.2} of {:.2} GiB.",
            self.tokens, self.memory_gib, self.capacity_gib
        )?;
        match &self.advice {
            Some(advice) => write!(f, "To make it fit, {advice}."),
            None => write!(f, "{}.", self.blocks),
        }
    }
}

/// A preset stands for trained weights of its size, so it may have adapters.
fn resolve(settings: &Settings, report: &mut Report) -> Result<Config, Error> {
    if settings.value("model.base").is_some() || settings.get("lora.rank")?.unwrap_or(0) == 0 {
        return settings.resolve_for_clips(report);
    }
    let mut trained = settings.clone();
    trained.set("model.base", "any")?;
    trained.resolve()
}

/// The tokens of a clip. Wan's presets get Wan's latents where the frames allow it.
fn tokens(config: &mut Config, report: &mut Report) -> Result<usize, Error> {
    let is_wan = matches!(config.model.preset, Preset::Wan1_3B | Preset::Wan14B);
    let [frames, ..] = config.data.size.dims();
    let latent_frames = if is_wan && config.codec.model.is_none() && frames % WAN_FRAMES == 1 {
        report(Event::Note("assuming Wan's autoencoder".into()));
        config.codec.channels = WAN_CHANNELS;
        frames.div_ceil(WAN_FRAMES)
    } else {
        encoders::latent_frames(config, report)?
    };
    Ok(encoders::tokens(config, latent_frames))
}

/// The tokens of a clip of `data.size`.
pub fn clip_tokens(settings: &Settings, report: &mut Report) -> Result<usize, Error> {
    tokens(&mut resolve(settings, report)?, report)
}

/// Plans a run on one card as [`train`](crate::train) would, for clips of so many `tokens` or else
/// of `data.size`. The card has `card_gib` free, and tensor cores with FP8 unless `device` says otherwise.
pub fn fit(
    settings: &Settings,
    tokens: Option<usize>,
    card_gib: Option<f64>,
    report: &mut Report,
) -> Result<Fit, Error> {
    let mut config = resolve(settings, report)?;
    let tokens = tokens.map_or_else(|| self::tokens(&mut config, report), Ok)?;
    if tokens == 0 {
        return Err(Error::Config("--tokens is 0; use 1 or more".into()));
    }
    let on_cuda = matches!(config.device, DeviceChoice::Auto | DeviceChoice::Cuda);
    let card_gib = card_gib.unwrap_or(USUAL_GIB);
    if !(card_gib.is_finite() && card_gib > 0.0) {
        return Err(Error::Config(format!(
            "--memory is {card_gib}; give the card's GiB"
        )));
    }
    let [budget, limit] = memory::bounds(&config, config.device, Some(card_gib * GIB));
    config.parallel.check(1, config.train.accumulate)?;
    let room = Room {
        dtype: if on_cuda && config.is_mixed() {
            DType::BF16
        } else {
            DType::F32
        },
        has_fp8: on_cuda,
        budget,
        limit,
        has_host: config.device != DeviceChoice::Cpu,
        host: None,
        ranks: 1,
    };
    let plan = room.plan::<Dit>(&config, tokens, 0)?;
    Ok(Fit {
        fits: plan.advice.is_none(),
        memory_gib: plan.needed / GIB,
        capacity_gib: limit.map_or(card_gib, |limit| limit / GIB),
        tokens,
        kept_blocks: plan.kept_blocks,
        saved_blocks: plan.saved_blocks,
        streamed_blocks: plan.streamed_blocks,
        offloaded_blocks: plan.offloaded_blocks,
        blocks: plan.describe(config.model.layers),
        advice: plan.advice,
    })
}

/// Plans a step of `tokens` on `gpus`. With `profile`, heads have the budgets that this run has
/// reached, and `settings` lie on top of its own. Without, all have the configured density.
pub fn plan(
    settings: &Settings,
    [tokens, gpus]: [usize; 2],
    profile: Option<&Path>,
    report: &mut Report,
) -> Result<Plan, Error> {
    let run = profile
        .map(|run| Stored::open(run, settings, report))
        .transpose()?;
    let config = match &run {
        Some(run) => run.config.clone(),
        None => resolve(settings, report)?,
    };
    let attention = match &run {
        Some(run) => {
            let mut attention = config.new_attention(&Device::flex())?;
            attention.restore(run.checkpoint.attention()?)?;
            if (0..config.model.layers).all(|block| attention.budgets(block).is_none()) {
                report(Event::Note("every block of that run is still dense".into()));
            }
            attention
        }
        None => memory::unprofiled(&config)?,
    };
    let mut job = memory::job(&config, &attention, [tokens, gpus]);
    job.shard = settings.get("parallel.shard")?;
    let census = Census::of::<Dit>(&config)?;
    job.storage = Some(memory::storage(
        &config,
        census,
        Work::Train,
        DType::BF16,
        0,
    ));
    let mut cluster = config.parallel.cluster()?;
    if let Some(gib) = settings.get("train.memory_gib")? {
        cluster = cluster.with_memory(gib);
    }
    // As in a run, blocks save their attention where there is room.
    let saving = dsv_planner::plan(&job, &cluster)?;
    if saving.fits {
        return Ok(saving);
    }
    job.work = Work::Train;
    Ok(dsv_planner::plan(&job, &cluster)?)
}

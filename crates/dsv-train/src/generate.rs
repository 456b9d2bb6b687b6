//! One video with a config's sampler.

use std::time::Instant;

use dsv_data::{Format, Video};
use dsv_dit::{BlockModel, Sampler};
use dsv_pipeline::Pipeline;

use crate::config::Config;
use crate::{Error, Event, Ranks, Report};

/// Prompts that are embedded before the text encoder is unloaded again.
pub(crate) const PROMPTS_AT_ONCE: usize = 16;

pub(crate) struct Generated {
    /// Only rank 0 gets it.
    pub video: Option<Video>,
    /// The sampler's time, without decoding.
    pub seconds: f32,
}

/// All ranks take part.
pub(crate) fn generate(
    pipeline: &Pipeline<impl BlockModel>,
    config: &Config,
    text: [Vec<f32>; 2],
    seed: u64,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Generated, Error> {
    let started = Instant::now();
    let total = config.sample.steps;
    let sampler = Sampler::new(total, config.sample.guidance, config.train.shift);
    let on_step = |done| report(Event::Sampling { done, total });
    let latent = pipeline.generate(sampler, text, seed, on_step)?;
    let seconds = started.elapsed().as_secs_f32();
    let mut video = None;
    if ranks.leads() {
        let format = Format::new(pipeline.size(), config.data.fps)?;
        video = Some(Video::new(format, pipeline.decode(&latent)?)?);
    }
    Ok(Generated { video, seconds })
}

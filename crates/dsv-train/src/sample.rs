//! From a prompt to a video file.

use std::path::Path;

use dsv_attention::{Mode, Stage};
use dsv_data::{Encoder, Format, Video, VideoFile};
use dsv_dit::Sampler;

use crate::batch::upload;
use crate::network::Network;
use crate::{Error, Event, Report, Settings};

pub(crate) fn generate(
    network: &Network,
    prompt: &str,
    report: &mut Report,
) -> Result<Video, Error> {
    let Network {
        config,
        encoders,
        device,
        model,
        ropes,
        ..
    } = network;
    let size = match config.sample.aspect {
        Some(aspect) => config.decoder()?.size_for(aspect),
        None => config.data.size,
    };
    let (rope, attention) = (&ropes[&size], &network.attention_at(size));
    let text = [encoders.embed(prompt)?, encoders.embed("")?];
    let text = text.map(|values| upload(values, encoders.text_shape(), device));
    let total = config.sample.steps;
    let latent = Sampler::new(total, config.sample.guidance, config.train.shift).sample(
        &encoders.orders[&size],
        text,
        config.sample.seed,
        |tokens, time, text| model.forward(tokens, &[time], text, rope, attention),
        |done| report(Event::Sampling { done, total }),
    )?;
    Ok(Video::new(
        Format::new(size, config.data.fps)?,
        encoders.video.decode(&latent, size.dims())?,
    )?)
}

/// Writes a GIF or MP4 from a run's newest checkpoint, with `settings` on top of the run's own.
pub fn sample(
    run: &Path,
    prompt: &str,
    out: &Path,
    settings: &Settings,
    report: &mut Report,
) -> Result<(), Error> {
    let file = VideoFile::new(out)?;
    let (network, step) = Network::load(run, settings, report)?;
    if network.config.attention.mode == Mode::Dsv && network.attention.stage() == Stage::Dense {
        report(Event::Note(format!(
            "the run is still in stage 1 at step {step}, so attention is dense"
        )));
    }
    Ok(file.write(&generate(&network, prompt, report)?)?)
}

//! From a prompt to a video file.

use std::path::Path;

use dsv_attention::{Mode, Stage};
use dsv_data::{Dataset, Encoder, Format, Video, VideoFile};
use dsv_dit::Sampler;

use crate::batch::upload;
use crate::network::Network;
use crate::run::Run;
use crate::{Error, Event, Report, Settings};

fn generate(network: &Network, prompt: &str, report: &mut Report) -> Result<Video, Error> {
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
    encoders.unload();
    let text = text.map(|values| upload(values, encoders.text_shape(), device));
    let total = config.sample.steps;
    let latent = Sampler::new(total, config.sample.guidance, config.train.shift).sample(
        &encoders.orders[&size],
        text,
        config.sample.seed,
        |tokens, time, text| {
            model.forward(tokens.cast(network.dtype), &[time], text, rope, attention)
        },
        |done| report(Event::Sampling { done, total }),
    )?;
    Ok(Video::new(
        Format::new(size, config.data.fps)?,
        encoders.video.decode(&latent, size.dims())?,
    )?)
}

/// Writes the sample that ends a run.
pub(crate) fn write_for_run(
    network: &Network,
    dataset: &Dataset,
    run: &Run,
    report: &mut Report,
) -> Result<(), Error> {
    let example = dataset.held_out.first().unwrap_or(&dataset.train[0]);
    let prompt = network.config.sample.prompt.as_ref();
    let (prompt, path) = (prompt.unwrap_or(&example.caption), run.sample_path());
    VideoFile::new(&path)?.write(&generate(network, prompt, report)?)?;
    report(Event::Note(format!(
        "wrote {} for {prompt:?}",
        path.display()
    )));
    Ok(())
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

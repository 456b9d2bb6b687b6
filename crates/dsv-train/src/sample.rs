//! From a prompt to a video file.

use std::path::Path;

use dsv_attention::{Mode, Stage};
use dsv_data::{Dataset, Encoder, Format, Video, VideoFile};
use dsv_dit::Sampler;

use crate::batch::upload;
use crate::network::Network;
use crate::{Error, Event, Ranks, Report, Settings};

/// All ranks take part, and rank 0 gets the video.
fn generate(
    network: &Network,
    prompt: &str,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Option<Video>, Error> {
    let (config, encoders) = (&network.config, &network.encoders);
    let size = match config.sample.aspect {
        Some(aspect) => config.decoder()?.size_for(aspect),
        None => config.data.size,
    };
    let text = [encoders.embed(prompt)?, encoders.embed("")?];
    encoders.unload();
    let text = text.map(|values| upload(values, encoders.text_shape(), &network.device));
    let attention = network.attention_at(size);
    let view = network.view(&attention, size, 1)?;
    let velocity = |tokens, time, text| {
        let own = view.velocity(
            &network.model,
            (view.own(tokens), &[time], text),
            |_, _, _| Ok(()),
        )?;
        Ok(view.all(own)?)
    };
    let total = config.sample.steps;
    let latent = Sampler::new(total, config.sample.guidance, config.train.shift).sample(
        &encoders.orders[&size],
        text,
        config.sample.seed,
        velocity,
        |done| report(Event::Sampling { done, total }),
    )?;
    if !ranks.leads() {
        return Ok(None);
    }
    let rgb = encoders.video.decode(&latent, size.dims())?;
    encoders.unload();
    Ok(Some(Video::new(Format::new(size, config.data.fps)?, rgb)?))
}

/// Writes the sample that ends a run.
pub(crate) fn write_for_run(
    network: &Network,
    dataset: &Dataset,
    path: &Path,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<(), Error> {
    let example = dataset.held_out.first().unwrap_or(&dataset.train[0]);
    let prompt = network
        .config
        .sample
        .prompt
        .as_ref()
        .unwrap_or(&example.caption);
    if let Some(video) = generate(network, prompt, ranks, report)? {
        VideoFile::new(path)?.write(&video)?;
        report(Event::Note(format!(
            "wrote {} for {prompt:?}",
            path.display()
        )));
    }
    Ok(())
}

/// Writes a GIF or MP4 from a run's newest checkpoint, with `settings` on top of the run's own.
pub fn sample(
    run: &Path,
    prompt: &str,
    out: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<(), Error> {
    ranks.run(|| {
        let file = ranks.leads().then(|| VideoFile::new(out)).transpose()?;
        let (network, step) = Network::load(run, settings, ranks, report)?;
        if network.config.attention.mode == Mode::Dsv && network.attention.stage() == Stage::Dense {
            report(Event::Note(format!(
                "the run is still in stage 1 at step {step}, so attention is dense"
            )));
        }
        let video = generate(&network, prompt, ranks, report)?;
        Ok(file
            .zip(video)
            .map_or(Ok(()), |(file, video)| file.write(&video))?)
    })
}

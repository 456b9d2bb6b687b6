//! From a prompt to a video file.

use std::path::Path;

use dsv_attention::Stage;
use dsv_data::VideoFile;
use dsv_dit::{BlockModel, Dit};

use crate::generate::generate;
use crate::load::Trained;
use crate::{Error, Event, Ranks, Report, Settings};

/// A run's newest weights, at the size that it samples.
pub(crate) fn load<M: BlockModel>(
    run: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Trained<M>, Error> {
    let mut trained = Trained::open(run, settings, ranks, report)?;
    let Trained {
        config,
        pipeline,
        step,
    } = &mut trained;
    pipeline.set_size(config.sample_size()?)?;
    if config.attention.selects_by_content() && pipeline.attention.stage() == Stage::Dense {
        report(Event::Note(format!(
            "the run is still in stage 1 at step {step}, so attention is dense"
        )));
    }
    Ok(trained)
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
    sample_model::<Dit>(run, prompt, out, settings, ranks, report)
}

/// As [`sample`], for a run of [`train_model`](crate::train_model).
pub fn sample_model<M: BlockModel>(
    run: &Path,
    prompt: &str,
    out: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<(), Error> {
    ranks.run(|| {
        let file = ranks.leads().then(|| VideoFile::new(out)).transpose()?;
        out.parent()
            .into_iter()
            .for_each(dsv_common::remove_partial_files);
        let Trained {
            config, pipeline, ..
        } = load::<M>(run, settings, ranks, report)?;
        let text = pipeline.encoders.embed_all(&[prompt])?.remove(0);
        let generated = generate(&pipeline, &config, text, config.sample.seed, ranks, report)?;
        Ok(file
            .zip(generated.video)
            .map_or(Ok(()), |(file, video)| file.write(&video))?)
    })
}

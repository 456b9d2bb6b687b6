//! From a prompt to a video file.

use std::path::Path;
use std::time::Instant;

use dsv_attention::Stage;
use dsv_data::{Format, Video, VideoFile};
use dsv_dit::{BlockModel, Dit, Sampler};

use crate::generate::denoise;
use crate::trained::Trained;
use crate::{Error, Event, Ranks, Report, Settings, latent_file};

/// The result of `work`, and its seconds.
fn timed<T>(work: impl FnOnce() -> T) -> (T, f32) {
    let started = Instant::now();
    (work(), started.elapsed().as_secs_f32())
}

/// A model, at the size that it samples.
pub(crate) fn load<M: BlockModel>(
    run: &Path,
    settings: &Settings,
    prompts: &[&str],
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Trained<M>, Error> {
    let mut trained = Trained::open(run, settings, prompts, ranks, report)?;
    let Trained {
        config,
        pipeline,
        step,
        ..
    } = &mut trained;
    pipeline.set_size(config.sample_size()?)?;
    if config.attention.selects_by_content()
        && config.sample.density.is_none()
        && *step > 0
        && pipeline.attention.stage() == Stage::Dense
    {
        report(Event::Note(format!(
            "the run is still in stage 1 at step {step}, so attention is dense"
        )));
    }
    Ok(trained)
}

/// Writes a GIF or MP4 from a run, a checkpoint, an export or a Wan model, with `settings` on top of its own.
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
        let started = Instant::now();
        let Trained {
            config, pipeline, mut texts, text_seconds, ..
        } = load::<M>(run, settings, &[prompt], ranks, report)?;
        let loading = started.elapsed().as_secs_f32() - text_seconds;
        let sample = &config.sample;
        let shape = pipeline
            .encoders
            .video
            .latent_shape(pipeline.size().dims())?;
        let noise = match &sample.latents {
            Some(path) => latent_file::read(path, shape)?,
            None => Sampler::noise(pipeline.order(), sample.seed),
        };
        let text = texts.remove(0);
        let (latent, seconds) = denoise(&pipeline, &config, text, &noise, report)?;
        let Some(file) = file else {
            return Ok(());
        };
        if let Some(path) = &sample.save_latents {
            latent_file::write(path, &latent, shape)?;
        }
        let density = pipeline
            .attention
            .mean_density(Some(pipeline.order().positions().len()));
        let first = match pipeline.dense_steps.min(sample.steps) {
            count @ 1.. if pipeline.is_sparse() => format!(", the first {count} dense,"),
            _ => String::new(),
        };
        let format = Format::new(pipeline.size(), config.data.fps)?;
        let (rgb, decoding) = timed(|| pipeline.decode_last(&latent));
        let video = Video::new(format, rgb?)?;
        let (written, writing) = timed(|| file.write(&video));
        written?;
        report(Event::Note(format!(
            "loading took {loading:.1} s, the prompt {text_seconds:.1} s more, decoding {decoding:.1} s \
             and writing {writing:.1} s"
        )));
        report(Event::Note(format!(
            "{} steps at density {density:.3}{first} took {:.1} s, and the whole job {:.1} s",
            sample.steps,
            seconds,
            started.elapsed().as_secs_f32()
        )));
        Ok(())
    })
}

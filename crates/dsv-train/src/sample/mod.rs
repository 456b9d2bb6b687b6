//! From a prompt to a video file.

mod folder;

use std::path::Path;
use std::time::Instant;

use burn::tensor::Tensor;
use dsv_attention::{SparseAttention, Stage};
use dsv_data::{Encoder, Format, Size, Video, VideoFile};
use dsv_dit::{BlockModel, Dit, Sampler};

use crate::batch::items;
use crate::network::Network;
use crate::ranks::ShardedModel;
use crate::{Error, Event, Ranks, Report, Settings};
pub use folder::{Takes, sample_prompts};

/// Prompts that are embedded before the text encoder is unloaded again.
pub(crate) const PROMPTS_AT_ONCE: usize = 16;

/// Samples one model. All ranks take part.
pub(crate) struct VideoSampler<'a, M> {
    network: &'a Network,
    model: &'a ShardedModel<M>,
    ranks: &'a Ranks,
    pub attention: SparseAttention,
    /// The embedding of no text, for guidance.
    empty: Vec<f32>,
}

pub(crate) struct Generated {
    /// Only rank 0 gets it.
    pub video: Option<Video>,
    /// The sampler's time, without decoding.
    pub seconds: f32,
}

impl<'a, M: BlockModel> VideoSampler<'a, M> {
    pub fn new(
        network: &'a Network,
        model: &'a ShardedModel<M>,
        ranks: &'a Ranks,
    ) -> Result<Self, Error> {
        Ok(Self {
            network,
            model,
            ranks,
            attention: network.attention.clone(),
            empty: network.encoders.embed("")?,
        })
    }

    pub fn usual_size(&self) -> Result<Size, Error> {
        let config = &self.network.config;
        Ok(match config.sample.aspect {
            Some(aspect) => config.buckets()?.size_for(aspect),
            None => config.data.size,
        })
    }

    pub fn embed(&self, prompts: &[&str]) -> Result<Vec<Vec<f32>>, Error> {
        let encoders = &self.network.encoders;
        let texts = prompts.iter().map(|it| encoders.embed(it)).collect();
        encoders.unload();
        texts
    }

    pub fn generate(
        &self,
        text: Vec<f32>,
        size: Size,
        seed: u64,
        report: &mut Report,
    ) -> Result<Generated, Error> {
        let (network, started) = (self.network, Instant::now());
        let (config, encoders) = (&network.config, &network.encoders);
        let text = [text, self.empty.clone()];
        let text = text
            .map(|values| Tensor::from_data(items(values, encoders.text_shape()), &network.device));
        let attention = network.attention_at(&self.attention, size);
        let view = network.view(&attention, size, 1)?;
        let velocity = |tokens, time, text| {
            let inputs = (view.own(tokens), &[time][..], text);
            Ok(view.all(view.velocity(self.model, inputs, |_, _| Ok(()))?)?)
        };
        let total = config.sample.steps;
        let latent = Sampler::new(total, config.sample.guidance, config.train.shift).sample(
            &encoders.orders[&size],
            text,
            seed,
            velocity,
            |done| report(Event::Sampling { done, total }),
        )?;
        let (seconds, mut video) = (started.elapsed().as_secs_f32(), None);
        if self.ranks.leads() {
            let rgb = encoders.video.decode(&latent, size.dims())?;
            encoders.unload();
            video = Some(Video::new(Format::new(size, config.data.fps)?, rgb)?);
        }
        Ok(Generated { video, seconds })
    }
}

/// A run's newest weights and their step.
fn load<M: BlockModel>(
    run: &Path,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<(Network, ShardedModel<M>, u64), Error> {
    let (network, model, step) = Network::load(run, settings, ranks, report)?;
    if network.config.attention.selects_by_content() && network.attention.stage() == Stage::Dense {
        report(Event::Note(format!(
            "the run is still in stage 1 at step {step}, so attention is dense"
        )));
    }
    Ok((network, model, step))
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
        let (network, model, _) = load::<M>(run, settings, ranks, report)?;
        let sampler = VideoSampler::new(&network, &model, ranks)?;
        let (text, seed) = (
            sampler.embed(&[prompt])?.remove(0),
            network.config.sample.seed,
        );
        let generated = sampler.generate(text, sampler.usual_size()?, seed, report)?;
        Ok(file
            .zip(generated.video)
            .map_or(Ok(()), |(file, video)| file.write(&video))?)
    })
}

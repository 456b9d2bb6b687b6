//! How far samples lie from real clips, and sparse samples from dense ones.

use burn::tensor::Device;
use dsv_data::{Example, Video};
use dsv_dit::BlockModel;
use dsv_encoders::ImageModel;
use dsv_pipeline::Pipeline;
use dsv_report::frechet_distance;
use dsv_weights::Place;
use serde::Serialize;

use crate::batch::Draw;
use crate::config::Config;
use crate::generate::{Generated, PROMPTS_AT_ONCE, Psnr, generate};
use crate::hub::with_hub;
use crate::{Error, Event, Ranks, Report};

/// Samples of the held-out captions, beside those clips.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct SampleEvaluation {
    /// Videos sampled with each kind of attention.
    pub count: usize,
    /// With the run's attention.
    pub own: SampleQuality,
    /// With dense attention from the same noise, unless the run's is dense.
    pub dense: Option<SampleQuality>,
    /// Between those two, in dB.
    pub psnr: Option<f32>,
}

/// Fréchet distances to real clips on DINOv2's features of single frames. They are not FVD, and
/// only those of equally many samples can be compared.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct SampleQuality {
    /// On the frames' features.
    pub frechet_frames: f64,
    /// On their changes from frame to frame, if a clip has several.
    pub frechet_changes: Option<f64>,
    /// The median time of sampling one video, without decoding.
    pub seconds: f32,
}

/// What has been seen of one set of videos.
#[derive(Default)]
struct Set {
    frames: Vec<f32>,
    changes: Vec<f32>,
    seconds: Vec<f32>,
}

impl Set {
    fn add(&mut self, video: &Video, model: &ImageModel) -> Result<(), Error> {
        let features = model.features(video.rgb(), video.size().dims())?;
        let pairs = features[model.dim()..].iter().zip(&features);
        self.changes.extend(pairs.map(|(next, last)| next - last));
        self.frames.extend(features);
        Ok(())
    }

    fn quality(mut self, real: &Self, dim: usize) -> Result<SampleQuality, Error> {
        self.seconds.sort_by(f32::total_cmp);
        Ok(SampleQuality {
            frechet_frames: frechet_distance(&self.frames, &real.frames, dim)?,
            frechet_changes: (!real.changes.is_empty())
                .then(|| frechet_distance(&self.changes, &real.changes, dim))
                .transpose()?,
            seconds: self.seconds[(self.seconds.len() - 1) / 2],
        })
    }
}

/// The feature model, which only rank 0 needs, if samples are asked for.
pub(super) fn open(
    config: &Config,
    device: &Device,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Option<ImageModel>, Error> {
    let config = &config.eval;
    ranks.leader_first(|| {
        if config.samples == 0 || !ranks.leads() {
            return Ok(None);
        }
        with_hub(report, |hub| {
            let place = Place::open_with(&config.features, hub)?;
            Ok(Some(ImageModel::open(&place, device)?))
        })
    })
}

/// All ranks take part, and the one with the `features` gets the result.
pub(super) fn measure(
    pipeline: &Pipeline<impl BlockModel>,
    config: &Config,
    examples: &[Example],
    features: Option<&ImageModel>,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Option<SampleEvaluation>, Error> {
    let encoders = &pipeline.encoders;
    let mut pipelines = vec![pipeline.clone()];
    pipelines.extend(pipeline.is_sparse().then(|| pipeline.dense()));
    let total = config.eval.samples;
    let mut real = Set::default();
    let mut sets = Vec::from_iter(pipelines.iter().map(|_| Set::default()));
    let mut psnr = Psnr::default();
    let draws = (0..total).map(|at| (at, Draw::held_out(examples, at, config)));
    for chunk in Vec::from_iter(draws).chunks(PROMPTS_AT_ONCE) {
        let captions = Vec::from_iter(chunk.iter().map(|(_, draw)| draw.caption));
        for ((at, draw), text) in chunk
            .iter()
            .zip(encoders.embed_all(&captions, &config.sample.negative_prompt)?)
        {
            let seed = config.sample.seed + *at as u64;
            let mut videos = Vec::new();
            for (pipeline, set) in pipelines.iter_mut().zip(&mut sets) {
                pipeline.set_size(draw.size())?;
                let Generated { video, seconds } =
                    generate(pipeline, config, text.clone(), seed, ranks, &mut drop)?;
                set.seconds.push(seconds);
                if let Some((video, features)) = video.zip(features) {
                    set.add(&video, features)?;
                    videos.push(video);
                }
            }
            if let [own, dense] = &videos[..] {
                psnr.add(own, dense);
            }
            // A clip counts once, unless each draw is another crop of it.
            if let Some(features) = features
                && (*at < examples.len().max(2) || config.data.crop_from.is_some())
            {
                real.add(&draw.video(encoders)?, features)?;
            }
            report(Event::Sampling {
                done: at + 1,
                total,
            });
        }
    }
    let Some(features) = features else {
        return Ok(None);
    };
    let qualities = sets.into_iter().map(|it| it.quality(&real, features.dim()));
    let qualities = qualities.collect::<Result<Vec<_>, _>>()?;
    Ok(Some(SampleEvaluation {
        count: total,
        own: qualities[0],
        dense: qualities.get(1).copied(),
        psnr: (qualities.len() > 1).then_some(psnr.decibels()),
    }))
}

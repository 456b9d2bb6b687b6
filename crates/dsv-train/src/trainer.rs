//! The training loop.

use std::path::PathBuf;
use std::time::Instant;

use burn::tensor::Tensor;
use dsv_data::{Dataset, VideoFile};
use dsv_dit::{Dit, SelfAttention};
use dsv_random::Key;

use crate::backward::Pass;
use crate::batch::{Batch, Shuffle};
use crate::checkpoint::{self, Checkpoint, Progress};
use crate::config::Config;
use crate::data::{self, Encoders};
use crate::device::read;
use crate::metrics::MetricsLog;
use crate::network::{Network, Watched};
use crate::optimizer::{self, AdamW};
use crate::run::Run;
use crate::{DeviceChoice, Error, Event, Metrics, Report, Settings, eval, memory, sample};

/// Trains a new run, or with `resume` the one in `out`, writes a sample, and returns the run's
/// folder. Nothing is written there until the settings, the device and the data have been accepted.
pub fn train(settings: &Settings, resume: bool, report: &mut Report) -> Result<PathBuf, Error> {
    let (mut config, resumed) = if resume {
        reopen(settings)?
    } else {
        (settings.resolve()?, None)
    };
    if let (Some(out), false) = (&config.out, resume) {
        Run::check_vacant(out)?;
    }
    let checkpoint = resumed
        .as_ref()
        .map(Run::newest_checkpoint)
        .transpose()?
        .flatten();
    let (encoders, found) = (Encoders::new(&config)?, config.device.open()?);
    if found.kind == DeviceChoice::Cpu {
        memory::check_host(&config, encoders.tokens(config.data.size))?;
    }
    let dataset = data::dataset(&config, &encoders, report)?;
    config
        .sample
        .aspect
        .get_or_insert(data::commonest_aspect(&dataset));
    let mut progress = Progress {
        step: 0,
        clips: fingerprint(&dataset),
    };
    if let (Some(run), Some(checkpoint)) = (&resumed, &checkpoint) {
        check_resumable(run, checkpoint, &config, progress.clips, report)?;
        progress.step = checkpoint.progress.step;
    }
    report(Event::Note(format!(
        "{} clips to train on, {} held out",
        dataset.train.len(),
        dataset.held_out.len()
    )));

    let network = Network::new(config, encoders, &found, checkpoint.as_ref(), report)?;
    let optimizer = match checkpoint {
        Some(checkpoint) => checkpoint.optimizer(&network.config.dit(), &network.device)?,
        None => AdamW::new(&network.model),
    };
    let run = resumed.map_or_else(|| Run::create(network.config.out.as_deref()), Ok)?;
    run.save_settings(&network.config)?;
    report(Event::Note(format!(
        "run {}, from step {}",
        run.path().display(),
        progress.step
    )));

    let mut trainer = Trainer {
        network,
        optimizer,
        dataset,
        shuffle: Shuffle::default(),
        progress,
    };
    trainer.train(&run, report)?;
    trainer.write_sample(&run, report)?;
    Ok(run.path().to_owned())
}

fn reopen(settings: &Settings) -> Result<(Config, Option<Run>), Error> {
    let Some(out) = settings.get::<PathBuf>("out")? else {
        return Err(Error::Config(
            "--resume needs --out, the folder of the run to go on with".into(),
        ));
    };
    let mut run = Run::open(&out)?;
    run.lock()?;
    Ok((settings.resolve_over(&run.settings()?)?, Some(run)))
}

fn fingerprint(dataset: &Dataset) -> u64 {
    let hash = |so_far, text: &String| Key::new(so_far, text).bits(0);
    dataset
        .train
        .iter()
        .flat_map(|example| [&example.id, &example.caption])
        .fold(0, hash)
}

/// Clips may move, and a data set may grow or shrink, but another data set needs another run.
fn check_resumable(
    run: &Run,
    checkpoint: &Checkpoint,
    config: &Config,
    clips: u64,
    report: &mut Report,
) -> Result<(), Error> {
    let (done, steps) = (checkpoint.progress.step, config.train.steps);
    if done > steps {
        return Err(Error::Config(format!(
            "the run is at step {done}, and --steps {steps} is its total; raise it"
        )));
    }
    if checkpoint.progress.clips != clips {
        let place = |path: Option<PathBuf>| path.and_then(|path| path.canonicalize().ok());
        if place(run.settings()?.get("data.path")?) != place(config.data.path.clone()) {
            let problem = "data.path holds other clips than the run was made with; start a new run";
            return Err(Error::Config(problem.into()));
        }
        report(Event::Note(
            "the clips have changed since the checkpoint, and with them their order".into(),
        ));
    }
    Ok(())
}

struct Trainer {
    network: Network,
    optimizer: AdamW<Dit>,
    dataset: Dataset,
    shuffle: Shuffle,
    progress: Progress,
}

impl Trainer {
    fn train(&mut self, run: &Run, report: &mut Report) -> Result<(), Error> {
        let mut log = MetricsLog::open(run.metrics_path(), self.progress.step)?;
        let plan = self.network.config.train.clone();
        while self.progress.step < plan.steps {
            let mut metrics = self.step()?;
            let (step, network) = (metrics.step, &self.network);
            let due = |every: u64| step == plan.steps || step.is_multiple_of(every);
            if (step == 1 || due(plan.eval_every)) && !self.dataset.held_out.is_empty() {
                metrics.held_out_loss = Some(eval::held_out_loss(
                    network,
                    &self.dataset.held_out,
                    |_, _, _, _| Ok(()),
                )?);
            }
            log.append(&metrics)?;
            if due(plan.save_every) {
                log.sync()?;
                let path = run.checkpoint_path(step);
                checkpoint::save(
                    &path,
                    self.progress,
                    &network.model,
                    &self.optimizer,
                    &network.attention,
                )?;
                run.remove_old_checkpoints()?;
            }
            report(Event::Step {
                metrics,
                total: plan.steps,
            });
        }
        Ok(())
    }

    fn step(&mut self) -> Result<Metrics, Error> {
        let (started, step) = (Instant::now(), self.progress.step + 1);
        let Network {
            config,
            encoders,
            device,
            model,
            attention,
            ropes,
        } = &mut self.network;
        let draws = self.shuffle.draws(&self.dataset.train, step, config);
        let (size, batch) = (draws[0].size(), Batch::new(&draws, encoders, device)?);
        attention.set_positions(encoders.orders[&size].positions());

        // The predictors learn on the way forward only, not again when a block is recomputed.
        let observed = Watched(attention, |block, q: &Tensor<4>, k: &Tensor<4>| {
            attention.observe(block, q, k)
        });
        let recompute = memory::should_recompute(config, encoders.tokens(size));
        let recompute = recompute.then_some(&*attention as &dyn SelfAttention);
        let (loss, gradients) = Pass {
            model,
            rope: &ropes[&size],
            attention: &observed,
            recompute,
        }
        .run(&batch)?;

        let values = read(Tensor::cat(
            vec![loss, optimizer::squared_norm(&gradients)],
            0,
        ))?;
        let (loss, gradient_norm) = (values[0], values[1].sqrt());
        if !(loss + gradient_norm).is_finite() {
            return Err(Error::Diverged(step));
        }
        self.optimizer
            .step(model, &gradients, gradient_norm, &config.train, step);
        let ended = attention.end_step()?;
        self.progress.step = step;
        Ok(Metrics {
            step,
            stage: ended.stage.number(),
            loss,
            density: ended.density,
            sparse_blocks: ended.sparse_blocks,
            seconds: started.elapsed().as_secs_f32(),
            learning_rate: optimizer::learning_rate(&config.train, step),
            gradient_norm,
            predictor_loss: ended.predictor_loss,
            recall: ended.recall,
            skill: ended.skill,
            held_out_loss: None,
        })
    }

    fn write_sample(&self, run: &Run, report: &mut Report) -> Result<(), Error> {
        let example = self
            .dataset
            .held_out
            .first()
            .unwrap_or(&self.dataset.train[0]);
        let prompt = self
            .network
            .config
            .sample
            .prompt
            .as_ref()
            .unwrap_or(&example.caption);
        VideoFile::new(&run.sample_path())?.write(&sample::generate(
            &self.network,
            prompt,
            report,
        )?)?;
        report(Event::Note(format!(
            "wrote {} for {prompt:?}",
            run.sample_path().display()
        )));
        Ok(())
    }
}

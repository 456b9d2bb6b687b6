//! The training loop: when to evaluate, to save and to stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use dsv_comm::Context;
use dsv_data::Dataset;
use dsv_kernels::ExactSizes;

use crate::loader::Loader;
use crate::record::{Gallery, Records};
use crate::run::Run;
use crate::step::Learner;
use crate::{Error, Event, Metrics, Ranks, Report, checkpoint, eval};

/// Skipped steps in a row that stop a run.
const MAX_SKIPS: u64 = 5;

/// Trains to the last step, or until `stop` is set. Returns the step that it ended at, which is
/// saved, and whether it was stopped.
pub(crate) fn train(
    mut learner: Learner,
    run: &Run,
    dataset: &Dataset,
    ranks: &Ranks,
    stop: &AtomicBool,
    report: &mut Report,
) -> Result<(u64, bool), Error> {
    let (config, done) = (learner.network.config.clone(), learner.progress.step);
    let (plan, encoders) = (&config.train, Arc::clone(&learner.network.encoders));
    let mut keeper = Keeper {
        records: ranks
            .leads()
            .then(|| Records::open(run, done, &config, &learner.network.attention))
            .transpose()?,
        run,
        saved: done,
    };
    let gallery = Gallery::new(run, dataset, ranks);
    // A failure on one rank ends the others at once, so only a rank alone can still save then.
    let alone = ranks.count() == 1;
    thread::scope(|scope| {
        let steps = done + 1..=plan.steps;
        let mut loader = Loader::spawn(
            scope,
            &dataset.train,
            &encoders,
            config.clone(),
            learner.network.context.as_ref().map_or(0, Context::replica),
            steps.clone(),
        );
        for step in steps {
            let limit = learner.network.attention.sparse_below();
            let exact = learner
                .exact_sizes
                .then(|| ExactSizes::begin(&learner.network.device));
            let mut measured = match learner.measure(&mut loader, ranks) {
                Err(error @ Error::Data(_)) if alone => {
                    return keeper.save(&learner).and(Err(error));
                }
                measured => measured?,
            };
            let clips = std::mem::take(&mut measured.clips);
            let mut metrics;
            (learner, metrics) = learner.apply(measured, ranks)?;
            if let Some(note) = trouble(&metrics, &clips) {
                report(Event::Note(note));
            }

            let due = |every: u64| step == plan.steps || step.is_multiple_of(every);
            let mut evaluated = Ok(());
            if (step == 1 || due(plan.eval_every)) && !dataset.held_out.is_empty() {
                let (network, model) = (&learner.network, learner.shown_model());
                let (attention, clips) = (&network.attention, &dataset.held_out);
                evaluated =
                    eval::held_out_loss((network, &model), attention, clips, |_, _, _| Ok(()))
                        .map(|loss| metrics.held_out_loss = Some(loss));
            }
            drop(exact);
            if !alone {
                std::mem::replace(&mut evaluated, Ok(()))?;
            }
            keeper.append(&metrics, &learner)?;

            // A timing cannot be made again, so it is saved before any step rests on it. One from
            // the first step is not: without a checkpoint the whole run starts anew.
            let calibrated = step > 1 && limit != learner.network.attention.sparse_below();
            let diverged =
                metrics.skipped && learner.progress.skipped_in_a_row.is_multiple_of(MAX_SKIPS);
            let stopped = ranks.gather(stop.load(Ordering::Relaxed))?.contains(&true);
            // A sampler that fails, for lack of memory perhaps, must not cost any steps.
            let sampled = due(config.sample.every) && step < plan.steps;
            let must = calibrated || diverged || stopped || sampled || evaluated.is_err();
            if due(plan.save_every) || must {
                keeper.save(&learner)?;
            }
            report(Event::Step {
                metrics,
                total: plan.steps,
            });
            evaluated?;
            if diverged {
                let count = learner.progress.skipped_in_a_row;
                return Err(Error::Diverged { step, count });
            }
            if stopped {
                return Ok((step, true));
            }
            if sampled {
                let shown = (&learner.network, &learner.shown_model());
                gallery.add(step, shown, keeper.records.as_mut(), report)?;
            }
        }
        let shown = (&learner.network, &learner.shown_model());
        gallery.add(plan.steps, shown, keeper.records.as_mut(), report)?;
        Ok((plan.steps, false))
    })
}

/// What the user should be told about a step on these `clips`.
fn trouble(metrics: &Metrics, clips: &[String]) -> Option<String> {
    let step = metrics.step;
    if metrics.skipped {
        return Some(format!(
            "step {step} is skipped ({} so far): its loss or gradient is not finite on {}",
            metrics.skipped_steps,
            clips.join(", ")
        ));
    }
    let guard = metrics
        .guard
        .filter(|it| it.gap.min(it.smoothed_gap) > it.tolerance)?;
    Some(format!(
        "step {step}: the sparse loss is {:.1}% above the dense one, so the guard sets the density \
         to {:.2} times that asked for",
        100.0 * guard.smoothed_gap,
        guard.boost
    ))
}

/// Writes the records and the checkpoints, and knows what a failure leaves.
struct Keeper<'a> {
    run: &'a Run,
    /// Only rank 0 has them.
    records: Option<Records>,
    /// The step of the newest checkpoint.
    saved: u64,
}

impl Keeper<'_> {
    fn append(&mut self, metrics: &Metrics, learner: &Learner) -> Result<(), Error> {
        let (records, attention) = (self.records.as_mut(), &learner.network.attention);
        let written = records.map_or(Ok(()), |records| records.append(metrics, attention));
        written.map_err(|error| self.unsaved(error))
    }

    fn save(&mut self, learner: &Learner) -> Result<(), Error> {
        let (progress, network) = (learner.progress, &learner.network);
        if progress.step == self.saved {
            return Ok(());
        }
        let Some(records) = &self.records else {
            self.saved = progress.step;
            return checkpoint::assist(network, &learner.optimizer);
        };
        let path = self.run.checkpoint_path(progress.step);
        records
            .sync()
            .and_then(|()| checkpoint::save(&path, progress, network, &learner.optimizer))
            .map_err(|error| self.unsaved(error))?;
        self.saved = progress.step;
        // While steps fail, the older checkpoints may be the only way back.
        if progress.skipped_in_a_row == 0 {
            self.run.remove_old_checkpoints()?;
        }
        Ok(())
    }

    fn unsaved(&self, cause: Error) -> Error {
        Error::Unsaved {
            cause: cause.to_string(),
            step: self.saved,
        }
    }
}

//! The curves and totals of `metrics.jsonl`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize, Serializer};

use super::Warnings;
use super::parts::{Parts, StageTime};
use crate::Error;
use crate::records::{CHECKPOINTS, checkpoint_step, whole_lines};
use crate::thin::spread;

/// About one for each pixel of a chart's width.
pub const MOST_POINTS: usize = 600;

type Line = crate::records::Step<Guard, Parts>;

#[derive(Default, Deserialize)]
struct Guard {
    gap: Option<f32>,
    smoothed_gap: Option<f32>,
    tolerance: Option<f32>,
    boost: Option<f32>,
}

/// A value at a step, and the training time up to that step's end.
#[derive(Clone, Copy)]
pub struct Point {
    pub step: f64,
    pub seconds: f64,
    pub value: f64,
}

impl Point {
    fn mean(points: &[Self]) -> Self {
        let mean =
            |field: fn(&Self) -> f64| points.iter().map(field).sum::<f64>() / points.len() as f64;
        Self {
            step: mean(|point| point.step),
            seconds: mean(|point| point.seconds),
            value: mean(|point| point.value),
        }
    }
}

impl Serialize for Point {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // The digits of an f32 are enough to draw, and take half the space.
        (self.step, self.seconds as f32, self.value as f32).serialize(serializer)
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Metrics {
    /// The last step.
    pub steps: u64,
    seconds: f64,
    /// The step and the time at which stage 1 ended.
    switch: Option<(u64, f64)>,
    /// The mean over stage 2.
    sparse_density: Option<f64>,
    /// Steps whose loss was not finite.
    bad_steps: u64,
    /// Each field's points, thinned.
    curves: BTreeMap<&'static str, Vec<Point>>,
    stages: BTreeMap<u8, StageTime>,
    /// Every held-out loss.
    #[serde(skip)]
    pub held_out: Vec<Point>,
}

impl Metrics {
    /// Damaged lines are left out, with a warning.
    pub fn read(path: &Path, warnings: &mut Warnings) -> Result<Self, Error> {
        // A step is logged before its checkpoint is written, so those are listed first.
        let saved = fs::read_dir(path.with_file_name(CHECKPOINTS))
            .into_iter()
            .flatten()
            .flatten();
        let saved = saved
            .filter_map(|file| checkpoint_step(file.file_name().to_str()?))
            .max();
        let bytes = fs::read(path).map_err(|error| Error::unreadable(path, error))?;
        let mut metrics = Self::default();
        let damage = whole_lines(&bytes, |line, _| metrics.add(line));
        let cut = saved.filter(|&step| step > metrics.steps);
        let cut = cut.map(|step| {
            format!(
                "it ends at step {}, and the run has reached {step}",
                metrics.steps
            )
        });
        let warning = |cause| format!("{} is damaged: {cause}", path.display());
        warnings
            .0
            .extend(damage.into_iter().chain(cut).map(warning));
        metrics.curves.values_mut().for_each(average_neighbours);
        let held_out = spread(&metrics.held_out, MOST_POINTS);
        metrics.curves.insert("heldOut", held_out);
        Ok(metrics)
    }

    fn add(&mut self, line: Line) {
        if line.stage == 2 && self.stages.contains_key(&1) && !self.stages.contains_key(&2) {
            self.switch = Some((self.steps, self.seconds));
        }
        self.steps = line.step;
        self.seconds += f64::from(line.seconds);
        self.bad_steps += u64::from(line.loss.is_nan());
        let known = |value: f32| value.is_finite().then_some(value);

        let stage = self.stages.entry(line.stage).or_default();
        stage.add(line.seconds.into(), line.parts);
        if let (2, Some(density)) = (line.stage, known(line.density).map(f64::from)) {
            let mean = self.sparse_density.get_or_insert(density);
            *mean += (density - *mean) / stage.steps as f64;
        }

        let (step, seconds) = (line.step as f64, self.seconds);
        let point = |value: f32| Point {
            step,
            seconds,
            value: value.into(),
        };
        self.held_out.extend(line.held_out_loss.map(point));
        let guard = line.guard.unwrap_or_default();
        for (name, value) in [
            ("loss", known(line.loss)),
            ("density", known(line.density)),
            ("recall", line.recall),
            ("skill", line.skill),
            ("gap", guard.gap),
            ("smoothedGap", guard.smoothed_gap),
            ("tolerance", guard.tolerance),
            ("boost", guard.boost),
        ] {
            self.curves
                .entry(name)
                .or_default()
                .extend(value.map(point));
        }
    }
}

/// Replaces neighbouring points by their mean, so that at most `MOST_POINTS` remain.
fn average_neighbours(points: &mut Vec<Point>) {
    let run = points.len().div_ceil(MOST_POINTS).max(1);
    *points = points.chunks(run).map(Point::mean).collect();
}

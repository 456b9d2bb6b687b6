//! The adapters of a LoRA run and of the LoRA runs that it started from, as one set.
//!
//! A run that starts from adapters has them merged into its frozen weights. On the first run's
//! base it needs them all, and a sum of products B A is one product of a higher rank.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::{fs, io};

use dsv_weights::Array;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::Error;
use crate::checkpoint::Checkpoint;
use crate::config::{Config, Weights};
use crate::run::Run;

/// One run's A and B, by layer. A loader that is given no alpha uses a scale of 1, so B holds the scale.
struct Adapters {
    rank: usize,
    layers: BTreeMap<String, [Array; 2]>,
}

/// The names of a model's weights other than adapters.
pub(super) fn frozen_names(checkpoint: &Checkpoint) -> impl Iterator<Item = String> {
    let names = checkpoint.weight_names().into_iter();
    names.filter(|name| !name.contains(".lora_"))
}

pub(super) fn read(checkpoint: &Checkpoint, name: &str, weights: Weights) -> Result<Array, String> {
    let data = checkpoint.weight(name, weights)?;
    Ok(Array {
        shape: data.shape().to_vec(),
        values: data.iter().collect(),
    })
}

impl Adapters {
    fn read(checkpoint: &Checkpoint, config: &Config, weights: Weights) -> Result<Self, String> {
        let mut layers = BTreeMap::new();
        for name in checkpoint.weight_names() {
            if let Some(layer) = name.strip_suffix(".lora_A.weight") {
                let a = read(checkpoint, &name, weights)?;
                let mut b = read(checkpoint, &format!("{layer}.lora_B.weight"), weights)?;
                let scale = config.lora.scale() as f32;
                b.values.iter_mut().for_each(|value| *value *= scale);
                layers.insert(layer.to_owned(), [a, b]);
            }
        }
        let rank = config.lora.rank;
        Ok(Self { rank, layers })
    }

    /// Whether `merged` is `base` plus this set's product for the weight `name`. Training changes
    /// every row of a product, so the first row stands for all.
    fn explains(&self, name: &str, base: &Array, merged: &Array) -> bool {
        let layer = name.strip_suffix(".weight");
        let Some([a, b]) = layer.and_then(|layer| self.layers.get(layer)) else {
            return base == merged;
        };
        let inputs = a.shape[1];
        base.shape == merged.shape
            && (0..inputs).all(|at| {
                let terms = (0..self.rank).map(|r| b.values[r] * a.values[r * inputs + at]);
                let expected = base.values[at] + terms.sum::<f32>();
                (expected - merged.values[at]).abs() <= 1e-6 * (1.0 + expected.abs())
            })
    }
}

/// The newest run's adapters come first.
pub(super) struct Stack(Vec<Adapters>);

impl Stack {
    pub fn of(checkpoint: &Checkpoint, config: &Config) -> Result<Self, String> {
        Ok(Self(vec![Adapters::read(
            checkpoint,
            config,
            config.weights,
        )?]))
    }

    /// Adds the adapters that are merged into the frozen weights, and returns the base under them
    /// all. If a base is gone or has been trained on, nothing is added and the error names it.
    pub fn add_earlier(
        &mut self,
        checkpoint: &Checkpoint,
        config: &Config,
    ) -> Result<PathBuf, PathBuf> {
        let mut earlier = Vec::new();
        let mut seen = BTreeSet::new();
        let mut parent = None;
        let base = loop {
            let (checkpoint, config) = parent
                .as_ref()
                .map_or((checkpoint, config), |(a, b)| (a, b));
            let base = config.model.base.clone().unwrap_or_default();
            // A folder is stored by its absolute path, and anything else is a hub id.
            if (base.is_absolute() && !base.exists()) || !seen.insert(base.clone()) {
                return Err(base);
            } else if !Run::is_at(&base) {
                break base;
            }
            let Some((theirs, settings, adapters)) =
                started_from(&base, checkpoint, config.weights)
            else {
                return Err(base);
            };
            if !settings.lora.is_on() {
                break base;
            }
            earlier.push(adapters);
            parent = Some((theirs, settings));
        };
        self.0.append(&mut earlier);
        Ok(base)
    }

    /// A layer's A and B. A run that did not adapt it adds zeros, so that all layers have one rank.
    fn joined(&self, layer: &str, [outputs, inputs]: [usize; 2]) -> [Array; 2] {
        let rank = self.0.iter().map(|set| set.rank).sum();
        let mut all_a = vec![0.0; rank * inputs];
        let mut all_b = vec![0.0; outputs * rank];
        let mut first = 0;
        for set in &self.0 {
            if let Some([a, b]) = set.layers.get(layer) {
                all_a[first * inputs..][..a.values.len()].copy_from_slice(&a.values);
                for (row, own) in all_b.chunks_mut(rank).zip(b.values.chunks(set.rank)) {
                    row[first..][..set.rank].copy_from_slice(own);
                }
            }
            first += set.rank;
        }
        [(vec![rank, inputs], all_a), (vec![outputs, rank], all_b)]
            .map(|(shape, values)| Array { shape, values })
    }

    pub fn write(&self, path: &Path, base: &Path) -> Result<(), Error> {
        let layers = self.0.iter().flat_map(|set| &set.layers);
        let layers =
            BTreeMap::from_iter(layers.map(|(name, [a, b])| (name, [b.shape[0], a.shape[1]])));
        let mut tensors = Vec::new();
        for (layer, shape) in layers {
            for (letter, array) in ['A', 'B'].into_iter().zip(self.joined(layer, shape)) {
                let bytes =
                    Vec::from_iter(array.values.iter().flat_map(|value| value.to_le_bytes()));
                tensors.push((
                    format!("transformer.{layer}.lora_{letter}.weight"),
                    array.shape,
                    bytes,
                ));
            }
        }
        let write = |partial: &Path| {
            let mut views = Vec::new();
            for (name, shape, bytes) in &tensors {
                let view = TensorView::new(Dtype::F32, shape.clone(), bytes);
                views.push((name, view.map_err(io::Error::other)?));
            }
            let fields = HashMap::from([
                ("format".to_owned(), "pt".to_owned()),
                ("base_model".to_owned(), base.display().to_string()),
            ]);
            let bytes = safetensors::serialize(views, Some(fields));
            fs::write(partial, bytes.map_err(io::Error::other)?)
        };
        dsv_common::write_atomically(path, write).map_err(Error::io(path))
    }
}

/// The newest state of the run `base`, if its model is still the one that `child` has frozen.
fn started_from(
    base: &Path,
    child: &Checkpoint,
    weights: Weights,
) -> Option<(Checkpoint, Config, Adapters)> {
    let run = Run::open(base).ok()?;
    let config = run.settings().ok()?.resolve().ok()?;
    let checkpoint = run.trained_checkpoint(&mut |_| {}).ok()?;
    let adapters = Adapters::read(&checkpoint, &config, weights).ok()?;
    for name in frozen_names(child) {
        let [theirs, frozen] = [&checkpoint, child].map(|file| read(file, &name, weights));
        adapters
            .explains(&name, &theirs.ok()?, &frozen.ok()?)
            .then_some(())?;
    }
    Some((checkpoint, config, adapters))
}

//! The module, and what it does within a step.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use burn::module::Module;
use burn::tensor::{DType, Device, Tensor};
use dsv_kernels::{Error, KernelPath, Pattern};
use dsv_predictor::{OneRank, Optimizer, Predictor, Sample};
use dsv_random::Key;

use crate::nearness::Nearness;
use crate::observe::Pending;
use crate::schedule::{BlockPlan, Schedule};
use crate::{AttentionConfig, Mode, Selector, SelectorKind, Stage};

/// The attention of every block of one model. Its Burn record holds the predictors, the stage and
/// the budgets; a [`snapshot`](Self::snapshot) adds the predictors' optimiser, for an exact resume.
///
/// Tensors are `[batch, heads, tokens, head_dim]`, of any float type.
#[derive(Module, Debug)]
pub struct SparseAttention {
    /// One for each block with the learned selector, and none with any other.
    pub(crate) predictors: Vec<Predictor>,
    pub(crate) run: Run,
}

/// Everything but the predictors' weights.
#[derive(Clone, Debug)]
pub(crate) struct Run {
    pub config: AttentionConfig,
    pub pattern: Pattern,
    pub heads: usize,
    pub seed: u64,
    pub device: Device,
    pub optimizers: Vec<Optimizer>,
    pub schedule: Schedule,
    pub plan: Vec<BlockPlan>,
    pub pending: Shared<Pending>,
    /// Why the schedule of a loaded record could not be used. Burn's loader cannot be told.
    pub refusal: Option<Error>,
    pub nearness: Nearness,
    /// The user's selector, which stands in for the pooled one.
    pub own_selector: Option<Arc<dyn Selector>>,
}

/// What `&self` methods may change. A clone of the module shares it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Shared<T>(Arc<Mutex<T>>);

impl<T> Shared<T> {
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Run {
    pub fn measuring_key(&self, block: usize) -> Key {
        Key::new(self.seed, "measured groups").with(block as u64)
    }

    /// Drops what the current step has gathered, and the cached window.
    pub fn forget_tensors(&mut self) {
        (self.pending, self.nearness) = (Shared::default(), self.nearness.uncached());
    }

    pub fn replan(&mut self) {
        let pattern = self.config.pattern(self.schedule.group(&self.config));
        self.pattern = pattern.expect("validated when the module was made");
        self.plan = self.schedule.plan(&self.config, self.pattern, self.heads);
    }
}

/// How one block's attention compares with dense attention on one batch.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Measurement {
    /// The share of the true attention on the selected keys, over a sample of groups.
    pub recall: f32,
    /// The share of keys attended to, with the tail's.
    pub density: f32,
}

impl AttentionConfig {
    /// The module for `blocks` layers. `seed` sets the predictors' first weights and their samples.
    pub fn init(
        &self,
        blocks: usize,
        heads: usize,
        head_dim: usize,
        seed: u64,
        device: &Device,
    ) -> Result<SparseAttention, Error> {
        self.validate_for(blocks)?;
        if heads == 0 || head_dim == 0 {
            return Err(Error::Setting(format!(
                "attention needs heads and columns, not {heads} x {head_dim}"
            )));
        }
        let learned = self.selector == SelectorKind::Learned;
        let key = Key::new(seed, "predictor weights");
        let predictors = (0..blocks as u64).filter(|_| learned).map(|block| {
            self.predictor
                .init(heads, head_dim, key.with(block), device)
        });
        let predictors: Vec<_> = predictors.collect::<Result<_, _>>()?;
        let mut run = Run {
            config: self.clone(),
            pattern: self.pattern(self.group)?,
            heads,
            seed,
            device: device.clone().without_autodiff(),
            optimizers: predictors.iter().map(Optimizer::new).collect(),
            schedule: Schedule::new(self, blocks),
            plan: Vec::new(),
            pending: Shared::default(),
            refusal: None,
            nearness: Nearness::default(),
            own_selector: None,
        };
        run.replan();
        Ok(SparseAttention { predictors, run })
    }
}

impl SparseAttention {
    /// Chooses keys by `selector`, on the schedule of [`SelectorKind::Pooled`]: with no predictors,
    /// and no stage 1 unless `dense_steps` asks for one. Records and snapshots do not hold it.
    #[must_use]
    pub fn with_selector(mut self, selector: impl Selector + 'static) -> Self {
        (self.predictors, self.run.optimizers) = Default::default();
        self.run.config.selector = SelectorKind::Pooled;
        self.run.own_selector = Some(Arc::new(selector));
        self.run.forget_tensors();
        self.run.replan();
        self
    }

    /// Attention for `block`. When `q` is tracked by autodiff, the predictors learn from it too.
    /// A trainer that recomputes blocks calls [`observe`](Self::observe) and
    /// [`attend`](Self::attend) itself.
    pub fn forward(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        if q.is_tracked() {
            self.observe(block, &q, &k)?;
        }
        self.attend(block, q, k, v)
    }

    /// Differentiable attention that changes nothing. Until the step ends, the same `q` and `k`
    /// select the same keys.
    pub fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, Error> {
        let (given, computed) = (q.dtype(), self.dtype(&q));
        let [q, k, v] = [q, k, v].map(|x| x.cast(computed));
        let selection = self.select_on(block, &self.all_heads(), [&q, &k], &OneRank)?;
        Ok(dsv_kernels::attention(q, k, v, selection.as_ref())?.cast(given))
    }

    /// The recall and the density of what [`attend`](Self::attend) would select.
    pub fn measure(
        &self,
        block: usize,
        q: &Tensor<4>,
        k: &Tensor<4>,
    ) -> Result<Measurement, Error> {
        let [q, k] = self.detached([q, k]);
        let Some(selection) = self.select_on(block, &self.all_heads(), [&q, &k], &OneRank)? else {
            return Ok(Measurement {
                recall: 1.0,
                density: 1.0,
            });
        };
        let key = self.run.measuring_key(block);
        let recall = Sample::for_profiling(&q, &k, self.run.pattern, key)?.recall(&selection)?;
        Ok(Measurement {
            recall,
            density: selection.density().get(),
        })
    }

    /// The stage of the next step.
    pub fn stage(&self) -> Stage {
        self.run.schedule.stage(&self.run.config)
    }

    /// Gives the window and the near tiles each token's frame, row and column, in the sequence's
    /// order. Without them they take the sequence as a line.
    pub fn set_positions(&mut self, positions: &[[u32; 3]]) {
        self.run.nearness.set_positions(positions);
    }

    /// Changes how keys are chosen, to compare the modes on the same weights. The learned
    /// selector stays dense until its predictors have been through stage 1.
    pub fn set_mode(&mut self, mode: Mode) {
        self.run.config.mode = mode;
        self.run.replan();
    }

    /// Tensors as the kernels will see them, outside autodiff.
    pub(crate) fn detached<const N: usize>(&self, tensors: [&Tensor<4>; N]) -> [Tensor<4>; N] {
        tensors.map(|x| x.clone().inner().cast(self.dtype(x)))
    }

    pub(crate) fn check_block(&self, block: usize) -> Result<(), Error> {
        let blocks = self.run.plan.len();
        match &self.run.refusal {
            Some(refusal) => Err(refusal.clone()),
            None if block >= blocks => Err(Error::Shape(format!(
                "there is no block {block}: the attention was made for {blocks}"
            ))),
            None => Ok(()),
        }
    }

    /// The type that attention computes in on the device of `x`.
    pub fn dtype(&self, x: &Tensor<4>) -> DType {
        if self.run.config.tensor_cores {
            KernelPath::fastest(&x.device()).dtype()
        } else {
            DType::F32
        }
    }
}

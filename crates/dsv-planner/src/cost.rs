//! The time and memory of one block's attention under one strategy.

use crate::deal::Load;
use crate::kernels::{CALL_SECONDS, Kernels};
use crate::links::Links;
use crate::traffic::summary_run;
use crate::{Cluster, Job, Routing, Strategy, Work};

/// Activations are bf16.
pub(crate) const VALUE_BYTES: f64 = 2.0;

/// Joining two parts of attention in f32, either way, moves as much as so many copies of the queries.
const MERGE_COPIES: f64 = 10.0;

/// Columns of a low-rank key.
const PREDICTOR_RANK: f64 = 16.0;

/// A strategy laid out on the cluster.
#[derive(Clone, Copy)]
pub(crate) struct Grid<'a> {
    pub job: &'a Job,
    pub strategy: Strategy,
    speed: f64,
    hp_group: Links,
    sp_group: Links,
    /// Tokens of an HP group.
    queries: f64,
    /// Bytes of one token in one head, over the batch.
    row: f64,
}

impl<'a> Grid<'a> {
    pub fn new(job: &'a Job, cluster: &Cluster, strategy: Strategy) -> Self {
        let links = |count: usize, members: fn(Strategy, usize) -> Vec<usize>| {
            let in_replica = |first: usize| {
                let shift = move |set: Vec<usize>| set.iter().map(|rank| first + rank).collect();
                (0..count).map(move |index| shift(members(strategy, index)))
            };
            let firsts = (0..job.gpus).step_by(job.ranks());
            Links::among(cluster, &firsts.flat_map(in_replica).collect::<Vec<_>>())
        };
        Self {
            job,
            strategy,
            speed: cluster.0.gpu.speed,
            hp_group: links(strategy.sequence_ranks, Strategy::hp_group),
            sp_group: links(strategy.head_ranks, Strategy::sp_group),
            queries: job.tokens_of(strategy.head_ranks),
            row: (job.batch * job.model.head_dim) as f64 * VALUE_BYTES,
        }
    }

    /// The all-to-alls' seconds in a step for each head of the fullest SP group. Each pass moves four
    /// tensors, and nothing hides them.
    pub fn seconds_a_head(&self) -> f64 {
        let foreign = self.job.tokens_of(1) * (self.strategy.head_ranks - 1) as f64;
        let bytes = 4.0 * foreign * self.row;
        self.in_a_step([bytes * self.hp_group.spread + self.kernels(false).copy(bytes); 3])
    }

    /// An SP group's seconds in a step, apart from the all-to-alls' bytes.
    pub fn sp_group_seconds(&self, load: Load, sparse: bool) -> f64 {
        let job = self.job;
        let links = self.sp_group;
        let kernels = self.kernels(sparse);
        let keys = job.tokens as f64;
        let hp_groups = self.strategy.sequence_ranks as f64;
        let pairs = job.batch as f64 * self.queries * keys;
        let work = kernels.attention(pairs * load.density, job.model.head_dim as f64);
        let remote = keys - self.queries;
        let pair = 2.0 * self.row;
        let unpacking = kernels.copy(load.heads * keys * pair);
        let merging = kernels.copy(MERGE_COPIES * load.heads * self.queries * self.row);
        // With its attention saved, a recomputed block only fetches the keys for its backward pass.
        let ([forward, backward], fetching) = match self.strategy.routing {
            _ if hp_groups == 1.0 => (work.map(|work| work + CALL_SECONDS), 0.0),
            Routing::Direct => {
                let chunks = self.strategy.chunks(job.model.heads) as f64;
                let bytes = load.reach * remote * pair;
                let wire = bytes * links.spread + chunks * links.latency;
                let pass = |work: f64| {
                    // Attention to local keys overlaps the first chunk's transfer, and each chunk's
                    // attention the next one's.
                    let far = work * (1.0 - 1.0 / hp_groups);
                    let ends = work.max(wire / chunks + far).max(wire + far / chunks);
                    let packing = kernels.copy(bytes) + unpacking + merging;
                    ends + wire * links.interference + packing + (1.0 + chunks) * CALL_SECONDS
                };
                let masks = f64::from(sparse) * links.latency;
                (work.map(pass), masks + kernels.copy(bytes) + wire)
            }
            Routing::Ring => {
                let pass = |(work, tensors): (f64, f64)| {
                    let bytes = load.heads * self.queries * pair;
                    let wire = tensors * (bytes * links.to_next + links.latency);
                    let step = work / hp_groups + CALL_SECONDS + kernels.copy(bytes);
                    let later = (step + merging).max(wire) + wire * links.interference;
                    step + (hp_groups - 1.0) * later
                };
                // On the way back, the keys go round again with their gradients.
                ([(work[0], 1.0), (work[1], 2.0)].map(pass), 0.0)
            }
            Routing::AllGather => {
                let wire = load.heads * remote * pair * links.spread + links.latency;
                let fetching = wire + unpacking;
                (work.map(|work| fetching + work + CALL_SECONDS), fetching)
            }
        };
        let mut choosing = kernels.selection(pairs * load.heads);
        if sparse && hp_groups > 1.0 {
            let rows = job.batch as f64 * load.heads * remote / summary_run(job.grain.unit) as f64;
            choosing += rows * PREDICTOR_RANK * VALUE_BYTES * links.spread + links.latency;
            choosing += f64::from(self.strategy.routing == Routing::Direct) * links.latency;
        }
        let swap = self.hp_group.latency;
        self.in_a_step([
            choosing + forward + 2.0 * swap,
            backward + 2.0 * swap,
            fetching + swap,
        ])
    }

    /// The bytes that an SP group holds at its peak, beyond the block's own activations.
    pub fn sp_group_bytes(&self, load: Load) -> f64 {
        let (keys, pair) = (self.job.tokens as f64, 2.0 * self.row);
        let own = load.heads * self.queries * pair;
        let swapped = f64::from(self.strategy.head_ranks > 1) * 2.0 * own;
        let routed = match self.strategy.routing {
            _ if self.strategy.sequence_ranks == 1 => 0.0,
            Routing::Direct => {
                let chunk = load.heads / self.strategy.chunks(self.job.model.heads) as f64;
                (2.0 * load.reach + chunk) * (keys - self.queries) * pair
            }
            Routing::Ring => 2.0 * own,
            Routing::AllGather => load.heads * keys * pair,
        };
        let with_gradients = 1.0 + f64::from(self.job.work != Work::Sample);
        (swapped + routed) * with_gradients
    }

    fn kernels(&self, sparse: bool) -> Kernels {
        Kernels {
            speed: self.speed,
            unit: sparse.then_some(self.job.grain.unit),
        }
    }

    /// `saved` is a second forward pass that has the first one's output.
    fn in_a_step(&self, [forward, backward, saved]: [f64; 3]) -> f64 {
        match self.job.work {
            Work::TrainSavingAttention => forward + saved + backward,
            Work::Train => 2.0 * forward + backward,
            Work::TrainWithoutRecomputing => forward + backward,
            Work::Sample => forward,
        }
    }
}

//! Chooses each block's plan, and adds up the step.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::cost::Grid;
use crate::deal::{Dealer, Load};
use crate::step::{Fixed, GIB};
use crate::{BlockLoad, BlockPlan, Cluster, Error, Job, Routing, Strategy, Work};

/// One block's plan, and what it is simulated to take.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct PlannedBlock {
    /// How the block's attention is shared.
    #[serde(flatten)]
    pub plan: BlockPlan,
    /// The mean over heads, with the tail.
    pub density: f64,
    /// The slowest rank's attention in a step, with the transfers that it does not hide.
    pub seconds: f64,
    /// What the split adds to the fullest rank's memory.
    pub memory_gib: f64,
}

/// A simulated step. It serialises to JSON and displays as a table.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Plan {
    /// The cluster's name.
    pub cluster: String,
    /// What a step does.
    pub work: Work,
    /// Tokens in a sequence.
    pub tokens: usize,
    /// All GPUs.
    pub gpus: usize,
    /// Copies of the model.
    pub replicas: usize,
    /// The sum of the next three.
    pub step_seconds: f64,
    /// Self-attention, in all blocks.
    pub attention_seconds: f64,
    /// The other layers.
    pub layer_seconds: f64,
    /// Exchanging weights and their gradients.
    pub weight_seconds: f64,
    /// The collectives that this takes for each block. An all-reduce is two.
    pub block_collectives: u32,
    /// Whether the weights are shared out among the GPUs.
    pub sharded: bool,
    /// The fullest GPU's peak.
    pub memory_gib: f64,
    /// What a GPU has.
    pub capacity_gib: f64,
    /// Whether every block is within its share of the memory. If no plan is, this is the fastest.
    pub fits: bool,
    /// Whether some sparse block's union of selections was assumed rather than measured.
    pub assumed_unions: bool,
    /// The step's seconds with `ulysses`, `ring` or `all-gather` in every block, with the same
    /// kernels and densities. [`simulate`] leaves it empty.
    pub baselines: BTreeMap<String, f64>,
    /// Baselines that are left out because they do not fit in memory where the plan does.
    pub out_of_memory: Vec<String>,
    /// Each block's plan.
    pub blocks: Vec<PlannedBlock>,
}

/// The fastest plan that fits in memory, beside the baselines. Every strategy is tried for every
/// block; heads are dealt exactly up to nine, and by a bounded search beyond.
pub fn plan(job: &Job, cluster: &Cluster) -> Result<Plan, Error> {
    job.validate()?;
    cluster.check_holds(job.gpus)?;
    let ranks = job.ranks();
    let heads = job.model.heads;
    let allowed = |it: &Strategy| job.remote_keys.is_none_or(|most| it.remote_keys() <= most);
    let strategies = Strategy::all(ranks, heads).into_iter().filter(allowed);
    let grids: Vec<_> = strategies.map(|it| Grid::new(job, cluster, it)).collect();
    let within = |allowance: f64| -> Option<Vec<BlockPlan>> {
        let mut plans: Vec<BlockPlan> = Vec::new();
        for block in &job.blocks {
            let same = job.blocks[..plans.len()].iter().position(|it| it == block);
            let known = same.map(|index| plans[index].clone());
            plans.push(known.or_else(|| fastest(&grids, block, allowance))?);
        }
        Some(plans)
    };
    let plans = within(Fixed::new(job, cluster).allowance()).or_else(|| within(f64::INFINITY));
    let plans = plans.expect("without a limit on memory every strategy has a finite time");
    let mut best = simulate(job, cluster, &plans)?;

    let mut baselines = Vec::new();
    for (name, strategy) in [
        ("ulysses", Strategy::head_wise(ranks)),
        ("ring", Strategy::sequence_wise(ranks, Routing::Ring)),
        (
            "all-gather",
            Strategy::sequence_wise(ranks, Routing::AllGather),
        ),
    ] {
        let plans = vec![BlockPlan::even(strategy, heads); job.model.layers];
        let baseline = simulate(job, cluster, &plans)?;
        let seconds = baseline.step_seconds;
        let comparable = allowed(&strategy) && (baseline.fits || !best.fits);
        // The same heads, summed in another order, can take longer by a rounding error.
        if comparable && seconds < best.step_seconds && seconds > best.step_seconds * (1.0 - 1e-9) {
            best = baseline;
        }
        baselines.push((name.to_owned(), seconds, comparable));
    }
    for (name, seconds, comparable) in baselines {
        match comparable {
            true => drop(best.baselines.insert(name, seconds)),
            false => best.out_of_memory.push(name),
        }
    }
    Ok(best)
}

/// Searches the most promising strategies first, so that their times rule the others out.
fn fastest(grids: &[Grid], block: &BlockLoad, allowance: f64) -> Option<BlockPlan> {
    let sparse = block.densities().is_some();
    let loads: Vec<_> = grids
        .iter()
        .map(|grid| block.loads(grid.job, grid.strategy))
        .collect();
    let dealers = grids.iter().zip(&loads).map(|(grid, loads)| {
        let dealer = Dealer {
            loads,
            sp_groups: grid.strategy.head_ranks,
            per_head: grid.seconds_a_head(),
            sp_group_cost: move |load| match grid.sp_group_bytes(load) <= allowance {
                true => grid.sp_group_seconds(load, sparse),
                false => f64::INFINITY,
            },
        };
        (dealer.floor(), grid.strategy, dealer)
    });
    let mut dealers: Vec<_> = dealers.collect();
    dealers.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut best = None;
    let mut ceiling = f64::INFINITY;
    for (floor, strategy, dealer) in dealers {
        if floor < ceiling
            && let Some((seconds, heads)) = dealer.best(ceiling)
        {
            (best, ceiling) = (Some(BlockPlan::new(strategy, heads)), seconds);
        }
    }
    best
}

/// The step under plans of your own, one for each block.
pub fn simulate(job: &Job, cluster: &Cluster, plans: &[BlockPlan]) -> Result<Plan, Error> {
    job.validate()?;
    cluster.check_holds(job.gpus)?;
    if plans.len() != job.blocks.len() {
        return Err(Error::Invalid(format!(
            "{} plans were given for {} blocks",
            plans.len(),
            job.blocks.len()
        )));
    }
    let mut blocks = Vec::new();
    for (plan, block) in plans.iter().zip(&job.blocks) {
        plan.check(job.ranks(), job.model.heads)?;
        let grid = Grid::new(job, cluster, plan.strategy);
        let loads = block.loads(job, plan.strategy);
        let sparse = block.densities().is_some();
        let most = |of: &dyn Fn(Load) -> f64| {
            let sp_groups = plan.heads.iter().map(|heads| Load::of(heads, &loads));
            sp_groups.map(of).fold(0.0, f64::max)
        };
        blocks.push(PlannedBlock {
            plan: plan.clone(),
            density: loads.iter().map(|load| load.density).sum::<f64>() / loads.len() as f64,
            seconds: most(&|load| grid.sp_group_seconds(load, sparse))
                + most(&|load| load.heads) * grid.seconds_a_head(),
            memory_gib: most(&|load| grid.sp_group_bytes(load)) / GIB,
        });
    }
    let fixed = Fixed::new(job, cluster);
    let attention_seconds: f64 = blocks.iter().map(|block| block.seconds).sum();
    let largest = blocks.iter().map(|it| it.memory_gib).fold(0.0, f64::max);
    Ok(Plan {
        cluster: cluster.0.name.as_deref().unwrap_or("the cluster").into(),
        work: job.work,
        tokens: job.tokens,
        gpus: job.gpus,
        replicas: job.replicas,
        step_seconds: attention_seconds + fixed.layer_seconds + fixed.weight_seconds,
        attention_seconds,
        layer_seconds: fixed.layer_seconds,
        weight_seconds: fixed.weight_seconds,
        block_collectives: fixed.collectives,
        sharded: fixed.sharded,
        memory_gib: fixed.bytes / GIB + largest * fixed.live_blocks,
        capacity_gib: fixed.capacity / GIB,
        fits: largest * GIB <= fixed.allowance(),
        assumed_unions: job.blocks.iter().any(BlockLoad::is_assumed),
        baselines: BTreeMap::new(),
        out_of_memory: Vec::new(),
        blocks,
    })
}

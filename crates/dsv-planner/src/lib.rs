//! Decides how one long sequence is split over many GPUs, and simulates a step under that plan.
//!
//! - A [`Placement`] says which rank owns which tokens.
//! - A [`BlockPlan`] says how one block's attention is shared: a [`Strategy`], and the heads that
//!   each rank takes.
//! - [`plan()`] finds every block's plan for a [`Job`] on a [`Cluster`].
//! - [`predict_traffic`] gives the exact bytes that a plan moves for a [`Demand`].
//!
//! ```
//! use dsv_planner::{BlockLoad, Cluster, Job, Model, plan};
//!
//! let model = Model::new(32, 16, 128, 12288);
//! let mut job = Job::new(model, 131_072, 32);
//! job.blocks = vec![BlockLoad::sparse(vec![0.125; 16]); 32];
//! let plan = plan(&job, &Cluster::default())?;
//! assert!(plan.step_seconds <= plan.baselines["ring"]);
//! println!("{plan}");
//! # Ok::<(), dsv_planner::Error>(())
//! ```

mod cluster;
mod cost;
mod deal;
mod demand;
mod job;
mod kernels;
mod links;
mod memory;
mod placement;
mod plan;
mod report;
mod step;
mod strategy;
mod traffic;

pub use cluster::Cluster;
pub use deal::deal_heads;
pub use demand::{Demand, Grain};
pub use job::{BlockLoad, Job, Model, Work};
pub use memory::{Memory, Storage};
pub use placement::{Layout, Placement};
pub use plan::{Plan, PlannedBlock, plan, simulate};
pub use strategy::{BlockPlan, Order, Routing, Strategy};
pub use traffic::{Kind, Passes, Tensors, Traffic, predict_traffic};

/// The most ranks that one run can have.
pub const MAX_RANKS: usize = 1024;

/// Why nothing could be planned.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A cluster's description cannot be read or is out of range.
    #[error("{0}")]
    Cluster(String),
    /// A size is out of range, or the arguments do not fit together.
    #[error("{0}")]
    Invalid(String),
}

/// Refuses a count of zero or over `limit`.
fn check_count(what: &str, count: usize, limit: usize) -> Result<(), Error> {
    if (1..=limit).contains(&count) {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "the number of {what} is {count}; use 1 to {limit}"
    )))
}

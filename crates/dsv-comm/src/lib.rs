//! Attention over one sequence that several ranks share, and the collectives of data parallelism.
//!
//! - A [`World`] is one rank's membership of a run, as a thread or as a process.
//! - A [`Group`] is some of its ranks, with their collectives and byte counters.
//! - A [`Context`] places tokens, plans each block, and runs a `SparseAttention` across ranks.
//!   Under it lies [`attention`], for a plan and a selection of your own.
//!
//! Every rank of a group makes the same calls in the same order, from one thread at a time, and
//! has its own model: ranks must share no tensor that autodiff tracks.
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use dsv_attention::AttentionConfig;
//! use dsv_comm::{Context, ContextConfig, Error, Timeouts, World};
//! use dsv_planner::Model;
//!
//! fn train(world: World) -> Result<(), Error> {
//!     let device = Device::flex().autodiff();
//!     let mut attention = AttentionConfig::default().init(1, 2, 16, 0, &device)?;
//!     let context = Context::new(&world, Model::new(1, 2, 16, 64), ContextConfig::default())?;
//!     let positions: Vec<_> = (0..512).map(|at| [at / 256, at / 16 % 16, at % 16]).collect();
//!
//!     let split = context.split(&attention, &positions, 1)?;
//!     let shape = [1, 2, split.tokens().len(), 16];
//!     let x = Tensor::<4>::random(shape, Distribution::Default, &device).require_grad();
//!     split.observe(0, &x, &x)?;
//!     let _gradients = split.attend(0, x.clone(), x.clone(), x)?.sum().backward();
//!     context.end_step(&mut attention).map(drop)
//! }
//!
//! let worlds = World::threads(2, Timeouts::default())?.into_iter();
//! let ranks: Vec<_> = worlds.map(|world| std::thread::spawn(|| train(world))).collect();
//! ranks.into_iter().try_for_each(|rank| rank.join().unwrap())?;
//! # Ok::<(), Error>(())
//! ```

mod attention;
mod collectives;
mod context;
mod cuda;
mod error;
mod group;
mod link;
mod node;
mod planning;
mod rows;
mod split;
mod tensors;
mod transport;
mod world;

pub use attention::{SavedShare, attention};
pub use collectives::Pending;
pub use context::{Context, ContextConfig};
pub use cuda::CudaTransport;
#[doc(hidden)]
pub use cuda::{Activity, Span};
pub use error::Error;
pub use group::{Counts, Group};
pub use link::{Launch, Timeouts};
pub use planning::describe;
pub use split::Split;
pub use world::World;

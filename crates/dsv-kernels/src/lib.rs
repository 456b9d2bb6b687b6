//! Sparse and dense attention as a differentiable Burn operation, with the kernels that choose and
//! profile its keys. Nothing here allocates a queries x keys matrix.
//!
//! Queries come in groups of neighbours that share one [`Selection`] of keys. Make it with
//! [`select`], from low-rank summaries, or from lists of your own:
//!
//! ```
//! use burn::tensor::{Device, Distribution, Tensor};
//! use dsv_kernels::{Pattern, Selection, Unit, attention};
//!
//! let device = Device::flex().autodiff();
//! let random = || Tensor::<4>::random([1, 2, 512, 32], Distribution::Default, &device);
//! let (q, k, v) = (random().require_grad(), random(), random());
//!
//! // Each group of 128 queries attends to the first tile of keys and to its own.
//! let pattern = Pattern::new(128, Unit::Tile128)?;
//! let selection =
//!     Selection::from_lists(pattern, [1, 2, 512, 512], &device, |_, _, group| vec![0, group])?;
//! let gradients = attention(q.clone(), k, v, Some(&selection))?.sum().backward();
//! assert_eq!(q.grad(&gradients).unwrap().dims(), [1, 2, 512, 32]);
//! # Ok::<(), dsv_kernels::Error>(())
//! ```
//!
//! The device and the tensors' type pick the [`KernelPath`]. A program that has Burn's fusion on,
//! as Burn's default features do, needs this crate's `fusion` feature.

mod attention;
mod autodiff;
mod backend;
pub mod check;
mod cpu;
#[cfg(test)]
mod devices;
mod error;
#[cfg(test)]
#[path = "../../../tests/fake_cuda/mod.rs"]
mod fake_cuda;
#[cfg(feature = "fusion")]
mod fusion;
mod gpu;
mod memory;
mod path;
mod pattern;
mod problem;
mod scoring;
mod selection;

pub use attention::{Attended, Gradients, Occupancy, attention, backward, forward};
pub use error::Error;
pub use path::KernelPath;
pub use pattern::{Density, Pattern, Unit};
pub use scoring::{MAX_PROXIES, Summary, attention_mass, critical_keys, select, select_including};
pub use selection::Selection;

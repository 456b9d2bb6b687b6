//! A run's settings, complete and checked. `docs/config.md` says what each one means.

mod changes;
mod defaults;
mod inherited;
mod limits;
mod lora;
mod mistakes;
mod parallel;
mod recipe;
mod resolve;
mod schema;
mod settings;
mod sizes;

pub(crate) use inherited::SHAPE;
pub(crate) use lora::Target;
pub(crate) use schema::{Config, Decay, OptimizerKind, Train, Weights};
pub use settings::Settings;

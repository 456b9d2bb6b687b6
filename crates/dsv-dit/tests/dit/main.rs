//! The model, the token order and the flow, through the crate's public interface.

mod block_model;
#[path = "../../../../tests/devices.rs"]
mod devices;
mod diffusers;
mod flow;
mod order;
mod sparse;

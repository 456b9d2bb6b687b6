//! The model, the token order and the flow, through the crate's public interface.

mod diffusers;
mod flow;
mod order;

//! A transformer's step apart from attention: linear layers, norms, the activation and the optimisers.
//!
//! On a GPU each is one fused kernel in each direction, and on CUDA the products go to cuBLASLt.
//! The CPU fuses the norms, the residual and the activation. Widths that are no multiple of 4 get
//! the same in plain Burn operations.
//!
//! Activations are f32, or bf16 on CUDA, and a result has the type of its `x`. Parameters, their
//! gradients and every sum are f32. Like Burn's operations, these panic on shapes that do not fit.
//!
//! ```
//! use burn::tensor::{Device, Tensor};
//! use dsv_layers::{gelu, project, with_gradient};
//!
//! let device = Device::flex().autodiff();
//! let weight = Tensor::<2>::ones([8, 4], &device).require_grad();
//! let x = Tensor::<3>::ones([1, 5, 8], &device);
//! let [hidden] = project(x, [(weight.clone(), Tensor::zeros([4], &device))]);
//! let y = gelu(hidden);
//! let gradients = with_gradient(y.clone(), y.inner().ones_like()).backward();
//! assert_eq!(weight.grad(&gradients).unwrap().dims(), [8, 4]);
//! ```

mod adamw;
pub mod check;
mod cpu;
#[cfg(test)]
mod devices;
#[cfg(test)]
#[path = "../../../tests/fake_cuda/mod.rs"]
mod fake_cuda;
mod gpu;
mod interleave;
mod layer;
mod muon;
mod node;
mod ops;
mod path;
mod plain;
mod rotation;

pub use adamw::{AdamWState, AdamWStep, squared_norm};
pub use interleave::{deinterleave, interleave};
pub use muon::{MuonStep, orthogonalise};
pub use ops::{
    Projected, feed_forward_fp8, gelu, head_norm, layer_norm, merge_heads, modulated_norm,
    pre_norm, project, project_adapted, project_fp8, residual, split_heads, trace_adapted, unbind,
    with_gradient,
};
pub use path::{LayerPath, has_fp8};
pub use rotation::Rotation;

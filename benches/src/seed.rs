//! Starts a backward pass from a given gradient, as `torch.autograd.grad` does for the peers. Burn
//! starts only from ones, and reaching another gradient through a product would add three passes
//! over the output that are no part of attention.

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::NoCheckpointing;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::tensor::Tensor;
use burn_cubecl::CubeBackend;
use burn_cubecl::tensor::CubeTensor;

#[derive(Debug)]
struct Seed;

impl Backward<CubeBackend, 1> for Seed {
    type State = CubeTensor;

    fn backward(self, ops: Ops<CubeTensor, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        if let [Some(parent)] = ops.parents {
            grads.register::<CubeBackend>(parent.id, ops.state);
        }
    }
}

/// Both tensors are on a CubeCL device, and only `output` is tracked.
pub fn backward_from(output: Tensor<4>, gradient: Tensor<4>) -> burn::tensor::Gradients {
    const ON_CUBE: &str = "a tensor on a CubeCL device";
    let root = Tensor::<1>::empty([1], &gradient.device())
        .try_into_primitive::<CubeBackend>()
        .expect(ON_CUBE);
    let output = output
        .try_into_primitive::<Autodiff<CubeBackend>>()
        .expect(ON_CUBE);
    let OpsKind::Tracked(node) = Seed
        .prepare::<NoCheckpointing>([output.node()])
        .compute_bound()
        .stateful()
    else {
        panic!("the output is not tracked");
    };
    let root = node.finish(
        gradient.try_into_primitive::<CubeBackend>().expect(ON_CUBE),
        root,
    );
    Tensor::<1>::from_primitive::<Autodiff<CubeBackend>>(root).backward()
}

//! Joins the plain forward and backward kernels into one node of Burn's autodiff graph.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::{FloatTensor, IntTensor};
use burn::backend::{Autodiff, Backend, backend_extension};

use crate::backend::Kernels;
use crate::problem::Problem;

#[backend_extension(Autodiff, Cube, Flex)]
pub(crate) trait Differentiable: Backend {
    fn attend(
        q: FloatTensor<Self>,
        k: FloatTensor<Self>,
        v: FloatTensor<Self>,
        bits: IntTensor<Self>,
        problem: Problem,
    ) -> FloatTensor<Self>;
}

/// Without autodiff, the operation is the forward kernel.
macro_rules! forward_only {
    ($($backend:ty),*) => {$(
        impl Differentiable for $backend {
            fn attend(
                q: FloatTensor<Self>,
                k: FloatTensor<Self>,
                v: FloatTensor<Self>,
                bits: IntTensor<Self>,
                problem: Problem,
            ) -> FloatTensor<Self> {
                <Self as Kernels>::forward(q, k, v, bits, problem).0
            }
        }
    )*};
}

forward_only!(burn_cubecl::Cube, burn_flex::Flex);

impl<B: Kernels, C: CheckpointStrategy> Differentiable for Autodiff<B, C> {
    fn attend(
        q: FloatTensor<Self>,
        k: FloatTensor<Self>,
        v: FloatTensor<Self>,
        bits: IntTensor<Self>,
        problem: Problem,
    ) -> FloatTensor<Self> {
        let node = Node.prepare::<C>([q.node(), k.node(), v.node()]);
        let (q, k, v) = (q.into_primitive(), k.into_primitive(), v.into_primitive());
        let (output, log_sum_exp) =
            B::forward(q.clone(), k.clone(), v.clone(), bits.clone(), problem);
        match node.compute_bound().stateful() {
            OpsKind::Tracked(node) => node.finish(
                ([q, k, v, output.clone(), log_sum_exp], bits, problem),
                output,
            ),
            OpsKind::UnTracked(node) => node.finish(output),
        }
    }
}

#[derive(Debug)]
struct Node;

impl<B: Kernels> Backward<B, 3> for Node {
    type State = ([FloatTensor<B>; 5], IntTensor<B>, Problem);

    fn backward(self, ops: Ops<Self::State, 3>, grads: &mut Gradients, _: &mut Checkpointer) {
        let ([q, k, v, output, log_sum_exp], bits, problem) = ops.state;
        let d_output = grads.consume::<B>(&ops.node);
        let (dq, dk, dv) = B::backward(q, k, v, bits, output, log_sum_exp, d_output, problem);
        for (parent, gradient) in ops.parents.into_iter().zip([dq, dk, dv]) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, gradient);
            }
        }
    }
}

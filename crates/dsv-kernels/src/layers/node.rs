//! One node of Burn's autodiff graph that serves every fused layer.

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, DispatchTensor, backend_extension};
use burn::tensor::Tensor;

/// A fused layer. Each comment lists its inputs.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Layer {
    /// `x`, the weight, the bias.
    Linear,
    /// `x`, the scale, the shift.
    CentredNorm,
    /// `x`, the weight, and to rotate, the cosines and the sines.
    HeadNorm { heads: usize },
    /// `x`, whose two middle axes change places.
    Transpose,
    /// `x`, `y`, the gate.
    GatedAdd,
    /// `x`.
    Gelu,
    /// An output, and the gradient that it is to receive. The result means nothing.
    Seed,
}

impl Layer {
    /// The first input that the backward pass reads. Those before it are not kept.
    fn kept_from(self) -> usize {
        usize::from(matches!(
            self,
            Self::Transpose | Self::GatedAdd | Self::Seed
        ))
    }
}

/// The two plain passes of the layers.
#[diagnostic::on_unimplemented(
    message = "Burn's fusion is on: add `features = [\"fusion\"]` to each `dsv-*` dependency"
)]
pub(crate) trait Layers: Backend {
    fn layer(layer: Layer, inputs: Vec<FloatTensor<Self>>) -> FloatTensor<Self>;

    /// The inputs' gradients in order. Those not `wanted`, and those of constants, may be absent.
    fn layer_gradients(
        layer: Layer,
        kept: Vec<FloatTensor<Self>>,
        d_output: FloatTensor<Self>,
        wanted: &[bool],
    ) -> Vec<Option<FloatTensor<Self>>>;
}

/// Runs `layer` on one to four inputs, and records it if any is tracked.
pub(super) fn apply<const D: usize>(layer: Layer, inputs: Vec<DispatchTensor>) -> Tensor<D> {
    let count = inputs.len();
    let [a, b, c, d] = [0, 1, 2, 3].map(|at| inputs[at % count].clone());
    Tensor::from_dispatch(<Dispatch as Differentiable>::apply(
        a, b, c, d, count, layer,
    ))
}

#[backend_extension(Autodiff, Cube, Flex)]
trait Differentiable: Backend {
    /// An extension cannot take a list, so this takes four tensors and uses the first `count`.
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        count: usize,
        layer: Layer,
    ) -> FloatTensor<Self>;
}

impl Differentiable for burn_cubecl::Cube {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        count: usize,
        layer: Layer,
    ) -> FloatTensor<Self> {
        <Self as Layers>::layer(layer, [a, b, c, d][..count].to_vec())
    }
}

impl Differentiable for burn_flex::Flex {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        count: usize,
        layer: Layer,
    ) -> FloatTensor<Self> {
        <Self as Layers>::layer(layer, [a, b, c, d][..count].to_vec())
    }
}

impl<B: Layers, C: CheckpointStrategy> Differentiable for Autodiff<B, C> {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        count: usize,
        layer: Layer,
    ) -> FloatTensor<Self> {
        match count {
            1 => record::<B, C, 1>(vec![a], layer),
            2 => record::<B, C, 2>(vec![a, b], layer),
            3 => record::<B, C, 3>(vec![a, b, c], layer),
            _ => record::<B, C, 4>(vec![a, b, c, d], layer),
        }
    }
}

fn record<B: Layers, C: CheckpointStrategy, const N: usize>(
    inputs: Vec<FloatTensor<Autodiff<B, C>>>,
    layer: Layer,
) -> FloatTensor<Autodiff<B, C>> {
    let parents = std::array::from_fn(|at| inputs[at].node());
    let node = <Node as Backward<B, N>>::prepare::<C>(Node(layer), parents);
    let inputs: Vec<_> = inputs.into_iter().map(|x| x.into_primitive()).collect();
    match node.compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish(
            inputs[layer.kept_from()..].to_vec(),
            B::layer(layer, inputs),
        ),
        OpsKind::UnTracked(node) => node.finish(B::layer(layer, inputs)),
    }
}

#[derive(Debug)]
struct Node(Layer);

impl<B: Layers, const N: usize> Backward<B, N> for Node {
    type State = Vec<FloatTensor<B>>;

    fn backward(self, ops: Ops<Self::State, N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let wanted = ops.parents.each_ref().map(Option::is_some);
        let found = B::layer_gradients(self.0, ops.state, grads.consume::<B>(&ops.node), &wanted);
        for (parent, gradient) in ops.parents.into_iter().zip(found) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                grads.register::<B>(parent.id, gradient);
            }
        }
    }
}

//! Makes a result that was computed outside autodiff, with its exchanges, one node of the graph.
//! All of its backward exchanges then happen together, in an order that Burn cannot change.

use std::fmt;
use std::sync::Arc;

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{Autodiff, Backend, Dispatch, backend_extension};
use burn::tensor::Tensor;

use crate::tensors::Form;
use crate::{Error, Group};

/// Maps the gradient of an output to those of its `N` inputs.
pub(crate) type Pullback<const N: usize> =
    Box<dyn Fn(Tensor<4>) -> Result<[Tensor<4>; N], Error> + Send + Sync>;

/// `output` as a function of one to three `inputs` of one shape.
pub(crate) fn attach<const N: usize>(
    group: &Group,
    inputs: [Tensor<4>; N],
    output: Tensor<4>,
    pullback: Pullback<N>,
) -> Tensor<4> {
    let group = group.clone();
    let form = Form::of(&inputs[0]);
    let shape = inputs[0].dims();
    let rule = Rule(Arc::new(move |gradient| {
        let gradients = pullback(gradient).unwrap_or_else(|error| {
            group.abort(error);
            std::array::from_fn(|_| Tensor::zeros(shape, form.options()))
        });
        gradients.into()
    }));
    // A repeated input gets no second gradient, since the rule returns only N.
    let [a, b, c] = [0, 1, 2].map(|at| inputs[at % N].clone().into_dispatch());
    Tensor::from_dispatch(<Dispatch as Attach>::attach(a, b, c, Known(output), rule))
}

#[derive(Clone, Debug)]
struct Known(Tensor<4>);

#[derive(Clone)]
struct Rule(Arc<dyn Fn(Tensor<4>) -> Vec<Tensor<4>> + Send + Sync>);

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rule")
    }
}

#[backend_extension(Autodiff, Cube, Flex)]
trait Attach: Backend {
    fn attach(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        output: Known,
        rule: Rule,
    ) -> FloatTensor<Self>;
}

/// A backend without autodiff.
trait Plain: Backend {
    fn lift(x: FloatTensor<Self>) -> Tensor<4>;
    fn lower(x: Tensor<4>) -> FloatTensor<Self>;
}

macro_rules! plain {
    ($($backend:ty),*) => {$(
        impl Plain for $backend {
            fn lift(x: FloatTensor<Self>) -> Tensor<4> {
                Tensor::from_primitive::<Self>(x)
            }

            fn lower(x: Tensor<4>) -> FloatTensor<Self> {
                x.inner().try_into_primitive::<Self>().expect("results stay on their inputs' device")
            }
        }

        impl Attach for $backend {
            fn attach(
                _: FloatTensor<Self>,
                _: FloatTensor<Self>,
                _: FloatTensor<Self>,
                output: Known,
                _: Rule,
            ) -> FloatTensor<Self> {
                Self::lower(output.0)
            }
        }
    )*};
}

plain!(burn_cubecl::Cube, burn_flex::Flex);

impl<B: Plain, C: CheckpointStrategy> Attach for Autodiff<B, C> {
    fn attach(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        output: Known,
        rule: Rule,
    ) -> FloatTensor<Self> {
        let node = <Node as Backward<B, 3>>::prepare::<C>(Node, [a.node(), b.node(), c.node()]);
        match node.compute_bound().stateful() {
            OpsKind::Tracked(node) => node.finish(rule, B::lower(output.0)),
            OpsKind::UnTracked(node) => node.finish(B::lower(output.0)),
        }
    }
}

#[derive(Debug)]
struct Node;

impl<B: Plain> Backward<B, 3> for Node {
    type State = Rule;

    fn backward(self, ops: Ops<Rule, 3>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradients = (ops.state.0)(B::lift(grads.consume::<B>(&ops.node)));
        for (parent, gradient) in ops.parents.into_iter().zip(gradients) {
            if let Some(parent) = parent {
                grads.register::<B>(parent.id, B::lower(gradient));
            }
        }
    }
}

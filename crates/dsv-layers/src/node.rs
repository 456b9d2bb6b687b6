//! The nodes of Burn's autodiff graph that serve every fused layer.
//!
//! A node has one output. A layer with several gets a child node for each, which hands its
//! gradient to the layer's node. Burn runs deeper nodes first, so the children have all run by then.

use std::any::Any;
use std::sync::{Arc, Mutex};

use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops, OpsKind};
use burn::backend::tensor::FloatTensor;
use burn::backend::{
    Autodiff, Backend, Dispatch, DispatchTensor, TensorMetadata, backend_extension,
};
use burn::tensor::{DType, Shape, Tensor};

use crate::layer::{Forward, Layer, Layers};

/// Runs `layer` on one to four inputs, and records it if any is tracked.
pub fn apply<const D: usize, const N: usize>(
    layer: Layer,
    inputs: Vec<DispatchTensor>,
) -> [Tensor<D>; N] {
    let count = inputs.len();
    let rest = Rest::default();
    let [a, b, c, d] = [0, 1, 2, 3].map(|at| inputs[at % count].clone());
    let first = <Dispatch as Differentiable>::apply(a, b, c, d, count, layer, rest.clone());
    std::array::from_fn(|at| {
        Tensor::from_dispatch(match at {
            0 => first.clone(),
            _ => <Dispatch as Differentiable>::next(first.clone(), rest.clone()),
        })
    })
}

/// A layer's outputs after the first, last first, as tensors of the backend that made them.
type Rest = Arc<Mutex<Vec<Box<dyn Any + Send>>>>;

fn first_of<T: Send + 'static>(mut outputs: Vec<T>, rest: &Rest) -> T {
    let later = outputs.drain(1..).rev().map(|it| Box::new(it) as _);
    rest.lock().expect("no panic holds it").extend(later);
    outputs.remove(0)
}

/// A backend extension can neither take nor return a list.
#[backend_extension(Autodiff, Cube, Flex)]
#[allow(clippy::too_many_arguments)]
trait Differentiable: Backend {
    /// Uses the first `count` tensors, and returns the first output.
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        count: usize,
        layer: Layer,
        rest: Rest,
    ) -> FloatTensor<Self>;

    /// The next output. The first one selects the backend.
    fn next(first: FloatTensor<Self>, rest: Rest) -> FloatTensor<Self> {
        drop(first);
        let next = rest.lock().expect("no panic holds it").pop();
        let next = next.and_then(|it| it.downcast().ok());
        *next.expect("the layer has as many outputs as its caller takes")
    }
}

macro_rules! forward_only {
    ($($backend:ty),*) => {$(
        impl Differentiable for $backend {
            fn apply(
                a: FloatTensor<Self>,
                b: FloatTensor<Self>,
                c: FloatTensor<Self>,
                d: FloatTensor<Self>,
                count: usize,
                layer: Layer,
                rest: Rest,
            ) -> FloatTensor<Self> {
                let inputs = [a, b, c, d].into_iter().take(count).collect();
                first_of(<Self as Layers>::forward(layer, inputs).outputs, &rest)
            }
        }
    )*};
}

forward_only!(burn_cubecl::Cube, burn_flex::Flex);

impl<B: Layers, C: CheckpointStrategy> Differentiable for Autodiff<B, C> {
    fn apply(
        a: FloatTensor<Self>,
        b: FloatTensor<Self>,
        c: FloatTensor<Self>,
        d: FloatTensor<Self>,
        count: usize,
        layer: Layer,
        rest: Rest,
    ) -> FloatTensor<Self> {
        let outputs = match count {
            1 => record::<B, C, 1>([a], layer),
            2 => record::<B, C, 2>([a, b], layer),
            3 => record::<B, C, 3>([a, b, c], layer),
            _ => record::<B, C, 4>([a, b, c, d], layer),
        };
        first_of(outputs, &rest)
    }
}

/// For each output of a layer, its shape, its type and any gradient that has arrived.
type Inbox<B> = Arc<Mutex<Vec<(Shape, DType, Option<FloatTensor<B>>)>>>;

fn record<B: Layers, C: CheckpointStrategy, const N: usize>(
    inputs: [FloatTensor<Autodiff<B, C>>; N],
    layer: Layer,
) -> Vec<FloatTensor<Autodiff<B, C>>> {
    let parents = inputs.each_ref().map(|x| x.node());
    let node = <Node as Backward<B, N>>::prepare::<C>(Node(layer), parents);
    let Forward { outputs, kept } = B::forward(layer, inputs.map(|x| x.into_primitive()).into());
    let inbox: Option<Inbox<B>> = (outputs.len() > 1).then(|| {
        let slots = outputs.iter().map(|x| (x.shape(), x.dtype(), None));
        Arc::new(Mutex::new(slots.collect()))
    });
    let whole = match node.compute_bound().stateful() {
        OpsKind::Tracked(node) => node.finish((kept, inbox.clone()), outputs[0].clone()),
        OpsKind::UnTracked(node) => node.finish(outputs[0].clone()),
    };
    let Some(inbox) = inbox else {
        return vec![whole];
    };
    let child = |(index, output)| {
        let node = <Output as Backward<B, 1>>::prepare::<C>(Output(index), [whole.node()]);
        match node.compute_bound().stateful() {
            OpsKind::Tracked(node) => node.finish(inbox.clone(), output),
            OpsKind::UnTracked(node) => node.finish(output),
        }
    };
    outputs.into_iter().enumerate().map(child).collect()
}

#[derive(Debug)]
struct Output(usize);

impl<B: Backend> Backward<B, 1> for Output {
    type State = Inbox<B>;

    fn backward(self, ops: Ops<Self::State, 1>, grads: &mut Gradients, _: &mut Checkpointer) {
        let gradient = grads.consume::<B>(&ops.node);
        ops.state.lock().expect("no panic holds it")[self.0].2 = Some(gradient);
    }
}

#[derive(Debug)]
struct Node(Layer);

impl<B: Layers, const N: usize> Backward<B, N> for Node {
    type State = (Vec<FloatTensor<B>>, Option<Inbox<B>>);

    fn backward(self, ops: Ops<Self::State, N>, grads: &mut Gradients, _: &mut Checkpointer) {
        let (kept, inbox) = ops.state;
        let d_outputs = match inbox {
            Some(inbox) => arrived::<B>(&inbox),
            None => vec![grads.consume::<B>(&ops.node)],
        };
        let wanted = ops.parents.each_ref().map(Option::is_some);
        let found = B::backward(self.0, kept, d_outputs, &wanted);
        for (parent, gradient) in ops.parents.into_iter().zip(found) {
            if let Some((parent, gradient)) = parent.zip(gradient) {
                grads.register::<B>(parent.id, gradient);
            }
        }
    }
}

/// An output that the loss does not depend on gets zeros.
fn arrived<B: Backend>(inbox: &Inbox<B>) -> Vec<FloatTensor<B>> {
    let slots = std::mem::take(&mut *inbox.lock().expect("no panic holds it"));
    let any = slots.iter().find_map(|(.., gradient)| gradient.as_ref());
    let device = any.expect("a child led here").device();
    let or_zeros = |(shape, dtype, gradient): (Shape, DType, Option<_>)| {
        gradient.unwrap_or_else(|| B::float_zeros(shape, &device, dtype.into()))
    };
    slots.into_iter().map(or_zeros).collect()
}

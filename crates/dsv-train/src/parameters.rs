//! The parameters that train, or their gradients, as a list of flat tensors in one fixed order.
//! Those that LoRA has frozen are left out.

use std::vec::IntoIter;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{DType, Gradients, Shape, Tensor};

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    tensor.reshape([len])
}

/// Burn shows that a parameter is frozen only under autodiff.
fn trains<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    param.is_require_grad() || param.valid().train().is_require_grad()
}

struct Values(Vec<Tensor<1>>);

impl ModuleVisitor for Values {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if trains(param) {
            self.0.push(flat(param.val()));
        }
    }
}

pub(crate) fn values(module: &impl Module) -> Vec<Tensor<1>> {
    let mut values = Values(Vec::new());
    module.visit(&mut values);
    values.0
}

type TakeGradient = Box<dyn FnOnce(&mut Gradients) -> Tensor<1>>;

/// What finds a module's gradients. It holds none of the frozen weights, which may be decoded or
/// streamed copies.
pub(crate) struct Trainable(Vec<TakeGradient>);

impl ModuleVisitor for Trainable {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if trains(param) {
            let leaf = param.val();
            let take =
                move |found: &mut Gradients| flat(take_gradient(&leaf, found)).cast(DType::F32);
            self.0.push(Box::new(take));
        }
    }
}

impl Trainable {
    pub fn of(module: &impl Module) -> Self {
        let mut trainable = Self(Vec::new());
        module.visit(&mut trainable);
        trainable
    }

    pub fn gradients(self, found: &mut Gradients) -> Vec<Tensor<1>> {
        self.0.into_iter().map(|take| take(found)).collect()
    }
}

/// The gradient of a leaf; zeros when the loss did not depend on it.
pub(crate) fn take_gradient<const D: usize>(
    leaf: &Tensor<D>,
    gradients: &mut Gradients,
) -> Tensor<D> {
    leaf.grad_remove(gradients)
        .unwrap_or_else(|| leaf.clone().inner().zeros_like())
}

/// A module whose parameters that train have been taken out, so that nothing else holds them.
pub(crate) struct Hollow<M> {
    module: M,
    /// For each parameter, its shape if it was taken.
    taken: Vec<Option<Shape>>,
    ranks: Vec<usize>,
}

#[derive(Default)]
struct Take {
    taken: Vec<Option<Shape>>,
    values: Vec<Tensor<1>>,
    stand_in: Option<Tensor<1>>,
}

impl ModuleMapper for Take {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !trains(&param) {
            self.taken.push(None);
            return param;
        }
        param.map(|value| {
            let one_value = || Tensor::empty([1], &value.device());
            let stand_in = self.stand_in.get_or_insert_with(one_value).clone();
            self.taken.push(Some(value.shape()));
            self.values.push(flat(value));
            stand_in.reshape([1; D])
        })
    }
}

struct Fill(IntoIter<Option<Shape>>, IntoIter<Tensor<1>>);

impl ModuleMapper for Fill {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        let Some(shape) = self.0.next().flatten() else {
            return param;
        };
        param.map(|_| self.1.next().expect("one for each").reshape(shape))
    }
}

impl<M: Module> Hollow<M> {
    /// With the [`values`] that were taken.
    pub fn of(module: M) -> (Self, Vec<Tensor<1>>) {
        let mut take = Take::default();
        let hollow = Self {
            module: module.map(&mut take),
            ranks: take.taken.iter().flatten().map(Shape::num_dims).collect(),
            taken: take.taken,
        };
        (hollow, take.values)
    }

    /// The number of axes of the parameter at this place in the order.
    pub fn rank(&self, at: usize) -> usize {
        self.ranks[at]
    }

    pub fn fill(self, values: Vec<Tensor<1>>) -> M {
        let mut fill = Fill(self.taken.into_iter(), values.into_iter());
        self.module.map(&mut fill)
    }
}

/// A module like this one that holds `values`. Nothing is copied.
pub(crate) fn with_values<M: Module>(module: &M, values: &[Tensor<1>]) -> M {
    Hollow::of(module.clone()).0.fill(values.to_vec())
}

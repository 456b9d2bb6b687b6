//! The parameters that train, or their gradients, as a list of flat tensors in one fixed order.
//! Those that LoRA has frozen are left out.

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::{Gradients, Tensor};

fn flat<const D: usize>(tensor: Tensor<D>) -> Tensor<1> {
    let len = tensor.shape().num_elements();
    tensor.reshape([len])
}

/// Burn shows that a parameter is frozen only under autodiff.
fn trains<const D: usize>(param: &Param<Tensor<D>>) -> bool {
    param.is_require_grad() || param.valid().train().is_require_grad()
}

struct Collect<'a> {
    /// When present, gradients are collected in place of values.
    gradients: Option<&'a mut Gradients>,
    tensors: Vec<Tensor<1>>,
}

impl ModuleVisitor for Collect<'_> {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        if trains(param) {
            let value = param.val();
            self.tensors.push(flat(match &mut self.gradients {
                Some(gradients) => take_gradient(&value, gradients),
                None => value,
            }));
        }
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

fn collect(module: &impl Module, gradients: Option<&mut Gradients>) -> Vec<Tensor<1>> {
    let mut collect = Collect {
        gradients,
        tensors: Vec::new(),
    };
    module.visit(&mut collect);
    collect.tensors
}

pub(crate) fn values(module: &impl Module) -> Vec<Tensor<1>> {
    collect(module, None)
}

pub(crate) fn gradients(module: &impl Module, gradients: &mut Gradients) -> Vec<Tensor<1>> {
    collect(module, Some(gradients))
}

struct Update<F>(usize, F);

impl<F: FnMut(usize, usize, Tensor<1>) -> Tensor<1>> ModuleMapper for Update<F> {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if !trains(&param) {
            return param;
        }
        let Self(next, function) = self;
        *next += 1;
        param.map(|value| {
            let shape = value.shape();
            function(*next - 1, D, flat(value)).reshape(shape)
        })
    }
}

/// Replaces each parameter by `function(its place in the order, its rank, its values)`.
pub(crate) fn update<M: Module>(
    module: M,
    function: impl FnMut(usize, usize, Tensor<1>) -> Tensor<1>,
) -> M {
    module.map(&mut Update(0, function))
}

/// A module like this one that holds `values`. Nothing is copied.
pub(crate) fn with_values<M: Module>(module: &M, values: &[Tensor<1>]) -> M {
    update(module.clone(), |at, _, _| values[at].clone())
}

//! Dense attention with a backward pass that never forms the queries x keys matrix, beside Burn's
//! own, which does. On `Device::cuda(0)`, bf16 tensors take the same call to the tensor cores.

use burn::tensor::{Device, Distribution, Tensor, module};
use dsv_kernels::{Error, attention};

fn main() -> Result<(), Error> {
    let device = Device::flex().autodiff();
    let random = |tokens| {
        let shape = [1, 4, tokens, 64];
        Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), &device).require_grad()
    };
    let (q, k, v) = (random(300), random(1000), random(1000));
    let key_gradient = |output: Tensor<4>| {
        let gradients = output.square().sum().backward();
        k.grad(&gradients).expect("the keys are tracked")
    };

    let ours = key_gradient(attention(q.clone(), k.clone(), v.clone(), None)?);

    let burns = key_gradient(module::attention(
        q,
        k.clone(),
        v,
        None,
        None,
        Default::default(),
    ));
    let difference: f32 = (ours - burns).abs().max().into_scalar();
    println!("dK differs from Burn's by at most {difference:.1e}");
    assert!(difference < 1e-4);
    Ok(())
}

//! What the example holds itself to.

use burn::prelude::*;
use burn::tensor::ops::AttentionModuleOptions;
use burn::tensor::{DType, Distribution, module};
use dsv_attention::{Density, Stage, kernel_path};

use crate::model::{HEAD_DIM, HEADS};
use crate::{Outcome, TOKENS, config};

/// Prints the claim, and fails unless it holds.
pub fn check(holds: bool, claim: String) -> Outcome<()> {
    if !holds {
        return Err(format!("not true: {claim}").into());
    }
    println!("ok: {claim}");
    Ok(())
}

/// The root of the squared difference, as a share of that of `expected`.
pub fn error<const D: usize>(found: Tensor<D>, expected: Tensor<D>) -> f32 {
    let size = |x: Tensor<D>| x.square().sum().into_scalar::<f32>().sqrt();
    size(found - expected.clone()) / size(expected)
}

/// Compares the sparse kernels, with every key selected, with Burn's own attention.
pub fn full_density_is_burns_attention(device: &Device) -> Outcome<()> {
    let mut config = config();
    (config.dense_steps, config.density) = (Some(0), Some(Density::FULL));
    let attention = config.init(1, HEADS, HEAD_DIM, 0, device)?;
    check(
        attention.stage() == Stage::Sparse,
        "with no dense steps, attention starts in stage 2".into(),
    )?;

    let [q, k, v, upstream] = [(); 4].map(|()| {
        let shape = [1, HEADS, TOKENS, HEAD_DIM];
        Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), device)
    });
    let both_passes = |attend: &dyn Fn([Tensor<4>; 3]) -> Outcome<Tensor<4>>| {
        let inputs = [&q, &k, &v].map(|x| x.clone().detach().require_grad());
        let output = attend(inputs.clone())?;
        let gradients = (output.clone() * upstream.clone()).sum().backward();
        let [dq, dk, dv] = inputs.map(|x| x.grad(&gradients).expect("each input is used"));
        Outcome::Ok([output.inner(), dq, dk, dv])
    };
    let ours = both_passes(&|[q, k, v]| Ok(attention.attend(0, q, k, v)?))?;
    let options = AttentionModuleOptions::default;
    let burns = both_passes(&|[q, k, v]| Ok(module::attention(q, k, v, None, None, options())))?;

    // Burn's own products may round to TF32 on any GPU with tensor cores.
    let bound = match kernel_path(device).dtype() {
        DType::BF16 => 2e-2,
        _ => 2e-3,
    };
    for (name, (ours, burns)) in ["output", "dQ", "dK", "dV"]
        .iter()
        .zip(ours.into_iter().zip(burns))
    {
        let error = error(ours, burns);
        check(
            error < bound,
            format!("at density 1, {name} is Burn's to {error:.1e}"),
        )?;
    }
    Ok(())
}

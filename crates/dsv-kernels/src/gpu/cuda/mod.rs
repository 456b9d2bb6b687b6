//! Attention on tensor cores, in bf16. The `mma` and Hopper kernels share their jobs, their tiles
//! and their softmax, and differ in how they multiply and how they keep the loads ahead.

mod fixed_point;
mod hopper;
mod job;
mod mma;
mod pass;
mod plan;
mod ptx;
mod results;
mod selection;
mod softmax;
mod sums;
mod tile;

use burn::tensor::DType;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{buffer, empty, launch, zeros};

use super::inputs::{Inputs, KeyGradients, Upstream};
use super::lists::Expanded;
use fixed_point::QuerySums;
use hopper::{
    hopper_backward, hopper_forward, hopper_key_gradient, hopper_query_gradient, hopper_scatter,
};
use mma::{mma_forward, mma_key_gradient, mma_query_gradient};
use pass::Launch;
use plan::Pass;
use results::KeyTargetsLaunch;
pub use selection::{scores_on_tensor_cores, select_on_tensor_cores};

/// Runs a pass on a Hopper kernel, which takes the `$arg`s after those that all of them do.
macro_rules! on_hopper {
    ($it:ident, $kernel:ident, $($arg:expr),*) => {{
        let (cubes, units) = hopper::shape(&$it);
        launch!($kernel, &$it.inputs.q.client, cubes, units, hopper::maps(&$it), hopper::queue(&$it),
            $it.sources(), $it.work(), $($arg,)* $it.plan);
    }};
}

/// Runs a pass on its plan's kernel. Both kernels take the same `$arg`s.
macro_rules! run {
    ($launch:expr, $mma:ident, $hopper:ident, $($arg:expr),*) => {{
        let it: Launch = $launch;
        let (client, plan) = (&it.inputs.q.client, it.plan);
        if it.jobs > 0 && plan.hopper {
            on_hopper!(it, $hopper, $($arg),*);
        } else if it.jobs > 0 {
            let cubes = CubeCount::new_2d(it.jobs as u32, plan.head_dim / plan.result_dim());
            launch!($mma, client, cubes, plan.consumers(), it.sources(), it.work(), $($arg,)* plan);
        }
    }};
}

pub fn forward(inputs: &Inputs, output: &CubeTensor, log_sum_exp: &CubeTensor) {
    let lists = Expanded::by_group(inputs);
    let pass = Launch::new(Pass::Forward, inputs, [&inputs.q; 2], &lists);
    run!(
        pass,
        mma_forward,
        hopper_forward,
        buffer(output),
        buffer(log_sum_exp)
    );
}

pub fn backward(inputs: &Inputs, upstream: &Upstream, dq: &CubeTensor) -> KeyGradients {
    let problem = &inputs.problem;
    match plan::fused_pass(problem) {
        Some(Pass::KeyGradient) => return fused_backward(inputs, upstream, dq),
        Some(_) => return scattering_backward(inputs, upstream, dq),
        None => {}
    }
    let given = [&upstream.d_output, &upstream.output];
    let padded_queries = problem.queries.next_multiple_of(problem.pattern.group());
    let statistics = empty(dq, [problem.heads, padded_queries, 2], DType::F32);
    let by_group = Expanded::by_group(inputs);
    let pass = Launch::new(Pass::QueryGradient, inputs, given, &by_group);
    let gathered = pass.plan.gathered;
    run!(
        pass,
        mma_query_gradient,
        hopper_query_gradient,
        buffer(&upstream.log_sum_exp),
        buffer(&statistics),
        buffer(dq)
    );

    let (lists, gradients) = match gathered {
        true => (
            by_group,
            KeyGradients::new(inputs, |shape| zeros(dq, shape, DType::F32)),
        ),
        false => (
            Expanded::by_unit(inputs),
            KeyGradients::new(inputs, |shape| empty(dq, shape, DType::BF16)),
        ),
    };
    let pass = Launch::new(Pass::KeyGradient, inputs, given, &lists);
    run!(
        pass,
        mma_key_gradient,
        hopper_key_gradient,
        buffer(&statistics),
        targets(&gradients)
    );
    gradients
}

fn fused_backward(inputs: &Inputs, upstream: &Upstream, dq: &CubeTensor) -> KeyGradients {
    let queries = QuerySums::new(inputs, upstream);
    let lists = Expanded::by_unit(inputs);
    let gradients = KeyGradients::new(inputs, |shape| empty(dq, shape, DType::BF16));
    let given = [&upstream.d_output, &upstream.output];
    let pass = Launch::new(Pass::KeyGradient, inputs, given, &lists);
    let [statistics, sums] = [&queries.statistics, &queries.sums].map(buffer);
    on_hopper!(pass, hopper_backward, statistics, targets(&gradients), sums);
    queries.finish(inputs, dq);
    gradients
}

fn scattering_backward(inputs: &Inputs, upstream: &Upstream, dq: &CubeTensor) -> KeyGradients {
    let lists = Expanded::by_group(inputs);
    let gradients = KeyGradients::new(inputs, |shape| zeros(dq, shape, DType::F32));
    let given = [&upstream.d_output, &upstream.output];
    let pass = Launch::new(Pass::QueryGradient, inputs, given, &lists);
    let [log_sum_exp, dq] = [&upstream.log_sum_exp, dq].map(buffer);
    on_hopper!(pass, hopper_scatter, log_sum_exp, dq, targets(&gradients));
    gradients
}

fn targets(gradients: &KeyGradients) -> KeyTargetsLaunch {
    let [dk, dv] = gradients.keys.each_ref().map(buffer);
    let [tail_dk, tail_dv] = gradients.tail.each_ref().map(buffer);
    KeyTargetsLaunch::new(dk, dv, tail_dk, tail_dv)
}

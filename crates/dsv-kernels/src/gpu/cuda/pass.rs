//! The host's side of one pass.

use burn_cubecl::tensor::CubeTensor;
use dsv_compute::launch::{buffer, multiprocessors};

use super::job::{self, WorkLaunch};
use super::plan::{Pass, Plan};
use super::results::SourcesLaunch;
use crate::gpu::dims::dims;
use crate::gpu::inputs::Inputs;
use crate::gpu::lists::Expanded;

/// One pass, ready to launch.
pub struct Launch<'a> {
    pub inputs: &'a Inputs,
    /// dO and O.
    upstream: [&'a CubeTensor; 2],
    lists: &'a Expanded,
    pub plan: Plan,
    pub jobs: usize,
    pub wave: usize,
}

impl<'a> Launch<'a> {
    pub fn new(
        pass: Pass,
        inputs: &'a Inputs,
        upstream: [&'a CubeTensor; 2],
        lists: &'a Expanded,
    ) -> Self {
        let hardware = &inputs.q.client.properties().hardware;
        let plan = Plan::new(pass, &inputs.problem, hardware.max_shared_memory_size);
        let wave = multiprocessors(&inputs.q.client);
        let wave = (wave - inputs.problem.spare_multiprocessors).max(1);
        Self {
            inputs,
            upstream,
            lists,
            plan,
            jobs: job::count(plan, &inputs.problem, wave),
            wave,
        }
    }

    /// In the order of [`Sources`](super::results::Sources).
    pub fn matrices(&self) -> [&CubeTensor; 7] {
        let Inputs { q, k, v, tail, .. } = self.inputs;
        [
            q,
            self.upstream[0],
            self.upstream[1],
            k,
            v,
            &tail[0],
            &tail[1],
        ]
    }

    pub fn sources(&self) -> SourcesLaunch {
        let [q, d_output, output, k, v, tail_k, tail_v] = self.matrices().map(buffer);
        SourcesLaunch::new(q, d_output, output, k, v, tail_k, tail_v)
    }

    pub fn work(&self) -> WorkLaunch {
        let Inputs { problem, bits, .. } = self.inputs;
        let rate = problem.scale * std::f32::consts::LOG2_E;
        WorkLaunch::new(
            dims(problem),
            self.lists.arg(),
            buffer(bits),
            self.jobs as u32,
            self.wave as u32,
            rate,
        )
    }
}

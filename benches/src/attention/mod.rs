//! Forward plus backward of attention alone, beside PyTorch's kernels.

mod case;
mod chart;
mod peers;
mod report;
mod workload;

use anyhow::Context;
use burn::tensor::Device;

pub use case::{Case, cases};
use report::Report;

use crate::Arguments;
use crate::timing::Timer;

pub fn run(cases: &[Case], arguments: &Arguments) -> anyhow::Result<()> {
    let device = Device::cuda(0);
    let out = &arguments.out;
    // The peers go first, so that they have the whole of the device's memory.
    let peers = peers::time(&arguments.python, &arguments.peers, cases)?;
    let mut timer = Timer::new(&device, &out.join("criterion"), arguments.quick);
    let mut report = Report::new(&device, peers.versions.clone());
    for case in cases {
        let measured =
            workload::measure(case, &device, &mut timer).with_context(|| case.to_string())?;
        report.add(case, measured, peers.beside(case));
        crate::save(&report, &out.join("attention.json"))?;
    }
    print!("{report}");
    chart::draw(&report, &out.join("attention.svg"))
}

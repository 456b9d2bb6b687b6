//! Measures the ranks' devices and links, and writes them down as a cluster file.

use std::path::Path;
use std::time::Instant;

use burn::tensor::{DType, Device, Tensor};
use dsv_comm::Group;
use dsv_planner::{Cluster, Job, Model, Work};

use crate::device::read;
use crate::memory::{GIB, free_bytes};
use crate::{DeviceChoice, Error, Ranks, Settings};

const REPEATS: usize = 5;
/// Small exchanges that are timed in a row.
const ROUND_TRIPS: usize = 20;
const HEAD_DIM: usize = 128;
/// The heads and tokens at which the simulator's kernels are compared with these.
const REFERENCE: [usize; 2] = [16, 32_768];

/// Writes the file `out`, which must not exist, and returns its text. All ranks call it, and measure
/// at the same time. `settings` choose the device.
pub fn measure_cluster(settings: &Settings, out: &Path, ranks: &Ranks) -> Result<String, Error> {
    ranks.run(|| {
        let Some(all) = ranks.group() else {
            return Err(Error::Config(
                "links can be measured only between 2 or more ranks".into(),
            ));
        };
        if ranks.leads() && out.exists() {
            return Err(Error::file(out, "it exists already; choose another --out"));
        }
        let locals = ranks.gather(ranks.local())?;
        let gpus = locals.iter().max().map_or(1, |last| last + 1);
        if !all.ranks().is_multiple_of(gpus)
            || (0..all.ranks()).any(|rank| locals[rank] != rank % gpus)
        {
            return Err(Error::Config(
                "the ranks must fill the hosts in order, as many on each".into(),
            ));
        }
        let compute = ranks.open(&settings.resolve()?)?;
        let memory = free_bytes(&compute).ok_or_else(|| {
            Error::Device(format!(
                "{compute} does not tell its memory; write the file by hand"
            ))
        })?;
        let on_cuda = compute.kind == DeviceChoice::Cuda;
        let device = &compute.device;
        let link = |members: Vec<usize>| {
            let group = all.subgroup(&members)?;
            let values = if on_cuda { 1 << 26 } else { 1 << 21 };
            (members.len() > 1)
                .then(|| link(&group, values, device))
                .transpose()
        };
        let first = all.rank() / gpus * gpus;
        let host = link((first..first + gpus).collect())?;
        let network = link((ranks.local()..all.ranks()).step_by(gpus).collect())?;
        let speed = speed(if on_cuda { REFERENCE } else { [1, 1024] }, device)?;

        // The slowest rank sets the pace.
        let least = |value: f64| {
            Ok::<_, Error>(rounded(
                ranks.gather(value)?.into_iter().fold(value, f64::min),
            ))
        };
        let worst = |[rate, latency]: [f64; 2]| Ok::<_, Error>([least(rate)?, -least(-latency)?]);
        let gpu = [
            least(memory as f64 / GIB / compute.sharers as f64)?,
            least(speed)?,
        ];
        let network = network.map(worst).transpose()?;
        let host = host
            .map(worst)
            .transpose()?
            .or(network)
            .expect("there are two ranks");
        let name = format!("{} ranks on {compute}", all.ranks());
        let text = Cluster::measured(&name, gpu, gpus, host, network)?.to_toml();
        if ranks.leads() {
            dsv_common::write_atomically(out, |partial| std::fs::write(partial, &text))
                .map_err(Error::io(out))?;
        }
        Ok(text)
    })
}

/// To three digits.
fn rounded(value: f64) -> f64 {
    format!("{value:.2e}").parse().unwrap_or(value)
}

/// The median seconds of `work`, after a call that compiles its kernels.
fn seconds(work: impl Fn() -> Result<Tensor<4>, Error>) -> Result<f64, Error> {
    let once = |_| {
        let started = Instant::now();
        read(work()?.slice([0..1, 0..1, 0..1, 0..1]))?;
        Ok(started.elapsed().as_secs_f64())
    };
    let mut times = (0..=REPEATS)
        .map(once)
        .collect::<Result<Vec<_>, Error>>()?
        .split_off(1);
    times.sort_by(f64::total_cmp);
    Ok(times[REPEATS / 2])
}

/// GB/s out of this rank in an all-to-all of about so many `values`, and the microseconds of a tiny one.
fn link(group: &Group, values: usize, device: &Device) -> Result<[f64; 2], Error> {
    let ranks = group.ranks();
    let ones = vec![1; ranks];
    let time = |each: usize, count: usize| {
        let x = Tensor::zeros([1, ranks, 1, each], (device, DType::F32));
        let swap = || group.all_to_all(x.clone(), (1, &ones), (0, &ones));
        let swaps = || Ok((1..count).try_fold(swap()?, |_, _| swap())?);
        Ok::<_, Error>(seconds(swaps)? / count as f64)
    };
    let each = values / ranks;
    let bytes = ((ranks - 1) * each * size_of::<f32>()) as f64;
    Ok([bytes / time(each, 1)? / 1e9, time(4, ROUND_TRIPS)? * 1e6])
}

/// Dense attention's pace, forward and backward, over that of the simulator's GPU.
fn speed([heads, tokens]: [usize; 2], device: &Device) -> Result<f64, Error> {
    let dtype = dsv_attention::kernel_path(device).dtype();
    // Constant inputs would draw less power, and so run at a higher clock.
    let values =
        dsv_compute::check::normals(dsv_random::Key::new(0, "speed"), tokens * HEAD_DIM, 1.0);
    let x = dsv_compute::check::upload(&values, [1, 1, tokens, HEAD_DIM], device, dtype)
        .repeat_dim(1, heads);
    let measured = seconds(|| {
        let attended = dsv_kernels::forward(x.clone(), x.clone(), x.clone(), None)?;
        Ok(dsv_kernels::backward(x.clone(), x.clone(), x.clone(), None, attended, x.clone())?.q)
    })?;
    let mut job = Job::new(Model::new(1, REFERENCE[0], HEAD_DIM, 1), REFERENCE[1], 1);
    job.work = Work::TrainWithoutRecomputing;
    let simulated = dsv_planner::plan(&job, &Cluster::default())?.attention_seconds;
    let pairs = |[heads, tokens]: [usize; 2]| (heads * tokens * tokens) as f64;
    Ok(simulated / pairs(REFERENCE) * pairs([heads, tokens]) / measured)
}

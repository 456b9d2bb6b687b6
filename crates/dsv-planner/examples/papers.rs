//! Prints the simulated tables of `docs/parallel.md`, and the time that planning takes.
//! With a cluster file as its argument, it prints one whole plan on that cluster instead.

use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;

use dsv_planner::{BlockLoad, Cluster, Error, Job, Model, Work, plan};
use dsv_random::Key;

/// The first three blocks and the last are dense, as in DSV's benchmark. In the others, densities
/// are drawn log-uniformly from 0.02 to 0.3.
fn job(model: Model, tokens: usize, gpus: usize) -> Job {
    let mut job = Job::new(model, tokens, gpus);
    job.work = Work::TrainSavingAttention;
    for block in 3..model.layers - 1 {
        let key = Key::new(block as u64, "densities");
        let draw = |head| 0.02 * 15_f64.powf(key.below(head as u64, 1001) as f64 / 1000.0);
        job.blocks[block] = BlockLoad::sparse((0..model.heads).map(draw).collect());
    }
    job
}

fn row(name: &str, job: &Job, cluster: &Cluster) -> Result<(), Error> {
    let started = Instant::now();
    let found = plan(job, cluster)?;
    let planning = started.elapsed().as_secs_f64();
    let dense = vec![BlockLoad::dense(); job.blocks.len()];
    let mut all_dense = job.clone();
    all_dense.blocks = dense;
    print!("| {name} | {} | {} ", job.tokens, job.gpus);
    print!("| {:.2} ", found.step_seconds);
    for baseline in ["ulysses", "ring", "all-gather"] {
        match found.baselines.get(baseline) {
            Some(seconds) => print!("| {seconds:.2} "),
            None => print!("| no room "),
        }
    }
    print!("| {:.2} ", plan(&all_dense, cluster)?.step_seconds);
    println!("| {:.0} | planned in {planning:.3} s", found.memory_gib);
    Ok(())
}

fn run() -> Result<(), Error> {
    let (small, large) = (
        Model::new(32, 16, 128, 12288),
        Model::new(42, 24, 256, 32768),
    );
    if let Some(path) = std::env::args_os().nth(1) {
        let cluster = Cluster::read(path.as_ref())?;
        println!("{}", plan(&job(small, 65_536, 8), &cluster)?);
        return Ok(());
    }
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../clusters");
    println!("| Model | Tokens | GPUs | Plan | Ulysses | Ring | All-gather | Dense plan | GiB |");
    let cluster = Cluster::read(&folder.join("h100-infiniband.toml"))?;
    for (name, model) in [("`2.7b`", small), ("`30b`", large)] {
        for (tokens, gpus) in [(131_072, 32), (262_144, 64), (524_288, 128)] {
            row(name, &job(model, tokens, gpus), &cluster)?;
        }
    }
    for file in ["pcie.toml", "pcie-copy-engine.toml"] {
        let cluster = Cluster::read(&folder.join(file))?;
        for tokens in [32_760, 75_600] {
            let mut job = job(Model::new(30, 12, 128, 8960), tokens, 8);
            job.work = Work::Sample;
            row(file, &job, &cluster)?;
        }
    }
    Ok(())
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

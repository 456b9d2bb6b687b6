//! Plans a training step of a small model on 16 GPUs, and sets it beside the usual strategies.

use dsv_planner::{BlockLoad, Cluster, Error, Job, Model, plan};

fn main() -> Result<(), Error> {
    let (layers, heads, head_dim, ffn_dim) = (4, 12, 128, 8960);
    let mut job = Job::new(Model::new(layers, heads, head_dim, ffn_dim), 131_072, 16);
    // The first block stays dense. In the others, each head has its own density.
    let densities: Vec<f64> = (1..=heads).map(|head| 0.02 * head as f64).collect();
    job.blocks[1..].fill(BlockLoad::sparse(densities));

    let plan = plan(&job, &Cluster::default())?;
    println!("{plan}");
    for (name, seconds) in &plan.baselines {
        assert!(plan.step_seconds <= *seconds, "{name} is faster");
    }
    Ok(())
}

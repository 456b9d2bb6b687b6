//! What each way of scoring keys costs, for one block of `small` at 28,160 tokens.

use anyhow::Result;
use burn::tensor::{DType, Device, Distribution, Tensor};
use dsv_kernels::{Density, Pattern, backward, forward, select};
use dsv_predictor::{Loss, Optimizer, PredictorConfig, Sample, pooled};
use dsv_random::Key;

use crate::Arguments;
use crate::timing::Timer;

const SHAPE: [usize; 4] = [1, 6, 28_160, 128];
const DENSITY: f32 = 0.125;

pub fn run(arguments: &Arguments) -> Result<()> {
    let device = Device::cuda(0);
    let mut timer = Timer::new(&device, &arguments.out.join("criterion"), arguments.quick);
    let times = measure(SHAPE, (&device, DType::BF16), &mut timer)?;
    println!("| Work | ms |\n|---|---|");
    for (name, ms) in times {
        println!("| {name} | {ms:.2} |");
    }
    Ok(())
}

fn measure(
    shape: [usize; 4],
    (device, dtype): (&Device, DType),
    timer: &mut Timer,
) -> Result<Vec<(String, f64)>> {
    let [q, k] =
        [(); 2].map(|()| Tensor::random(shape, Distribution::Normal(0.0, 1.0), (device, dtype)));
    let pattern = Pattern::default();
    let key = Key::new(0, "bench");
    let budgets = vec![Density::new(DENSITY - pattern.tail_density())?; shape[1]];
    let mut times = Vec::new();
    let mut time = |name: String, call: &mut dyn FnMut() -> Result<()>| {
        let ms = timer.median_ms(&name, call)?;
        times.push((name, ms));
        anyhow::Ok(())
    };

    for (name, loss) in [("kl", Loss::Kl), ("cosine", Loss::Cosine)] {
        let mut config = PredictorConfig::default();
        config.loss = loss;
        let mut predictor = config.init(shape[1], shape[3], key, device)?;
        let mut optimizer = Optimizer::new(&predictor);
        time(format!("{name}/select"), &mut || {
            Ok(predictor.select(&q, &k, pattern, &budgets).map(drop)?)
        })?;
        time(format!("{name}/learn"), &mut || {
            let lesson = predictor.study(&q, &k, &Sample::for_learning(&q, &k, pattern, key)?)?;
            optimizer.step(&mut predictor, lesson.gradient, config.learning_rate);
            Ok(())
        })?;
    }
    time("pooled/select".into(), &mut || {
        let [queries, keys] = pooled(&q, &k, pattern)?;
        Ok(select(&queries, &keys, pattern, &budgets).map(drop)?)
    })?;
    time("dense/attention".into(), &mut || {
        let attended = forward(q.clone(), k.clone(), k.clone(), None)?;
        Ok(backward(q.clone(), k.clone(), k.clone(), None, attended, q.clone()).map(drop)?)
    })?;
    Ok(times)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_of_scoring_runs() {
        let device = Device::flex();
        let folder = tempfile::tempdir().unwrap();
        let mut timer = Timer::new(&device, folder.path(), true);
        let times = measure([1, 2, 1024, 32], (&device, DType::F32), &mut timer).unwrap();
        let selections = times.iter().filter(|(name, _)| name.ends_with("/select"));
        assert_eq!(selections.count(), 3);
    }
}

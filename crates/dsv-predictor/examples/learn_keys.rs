//! Trains one layer's predictor on its Q and K, and measures how much of the true attention the
//! predicted keys hold.

use burn::tensor::{Device, Distribution, Tensor};
use dsv_predictor::{Density, Error, Key, Optimizer, Pattern, PredictorConfig, Sample, Unit};

const HEADS: usize = 2;
const TOKENS: usize = 2048;
const HEAD_DIM: usize = 32;

/// Tokens in runs of 64 that share a topic. Keys use only four of the columns, and the predictor
/// has to learn to ignore the rest of each query.
fn queries_and_keys(device: &Device) -> (Tensor<4>, Tensor<4>) {
    let shape = [HEADS, TOKENS / 64, 1, HEAD_DIM];
    let topics = Tensor::<4>::random(shape, Distribution::Normal(0.0, 1.0), device);
    let q = topics
        .repeat_dim(2, 64)
        .reshape([1, HEADS, TOKENS, HEAD_DIM]);
    let used = (0..HEAD_DIM).map(|column| if column < 4 { 6.0 } else { 0.0 });
    let used = Tensor::<1>::from_floats(used.collect::<Vec<f32>>().as_slice(), device);
    (q.clone(), q * used.unsqueeze())
}

fn main() -> Result<(), Error> {
    let device = Device::flex();
    device.seed(0);
    let (pattern, budgets) = (
        Pattern::new(64, Unit::Tile64)?,
        [Density::new(0.125)?; HEADS],
    );
    let mut config = PredictorConfig::default();
    config.rank = 4;
    let mut predictor = config.init(HEADS, HEAD_DIM, Key::new(0, "weights"), &device)?;
    let mut optimizer = Optimizer::new(&predictor);

    let mut recalls = Vec::new();
    for step in 0..600 {
        let ((q, k), key) = (queries_and_keys(&device), Key::new(step, "sample"));
        let sample = Sample::for_learning(&q, &k, pattern, key)?;
        recalls.push(sample.recall(&predictor.select(&q, &k, pattern, &budgets)?)?);
        let loss = predictor.study(&q, &k, &sample)?;
        optimizer.step(&mut predictor, loss.gradient, config.learning_rate);
    }
    let [first, last] = [&recalls[..20], &recalls[580..]].map(|it| it.iter().sum::<f32>() / 20.0);
    println!("an eighth of the keys held {first:.2} of the attention, and now holds {last:.2}");
    assert!(last > first + 0.2);
    Ok(())
}

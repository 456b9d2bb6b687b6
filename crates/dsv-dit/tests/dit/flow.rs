//! Guards against a training target and a sampler that disagree on the direction of time.

use burn::tensor::{Device, Tensor};
use dsv_dit::{FlowSample, Sampler, TokenOrder, training_time};
use dsv_random::Key;

#[test]
fn the_path_runs_from_the_latent_to_noise_that_ignores_the_order() {
    let latent: Vec<f32> = (0..4 * 16 * 16).map(|at| (at % 7) as f32).collect();
    let key = Key::new(0, "noise");
    for group in [32, 128] {
        let order = TokenOrder::new([1, 4, 16, 16], group).unwrap();
        let sample = FlowSample::new(&latent, &order, 0.25, key).unwrap();
        let [noisy, velocity] =
            [sample.noisy, sample.velocity].map(|tokens| order.to_latent(&tokens).unwrap());
        for at in 0..latent.len() {
            assert!((noisy[at] - 0.25 * velocity[at] - latent[at]).abs() < 1e-5);
            assert!((noisy[at] + 0.75 * velocity[at] - key.normal(at as u64)).abs() < 1e-5);
        }
    }
}

#[test]
fn a_shift_of_three_moves_the_median_time_to_three_quarters() {
    let times = (0..10_000).map(|draw| training_time(Key::new(0, "time").with(draw), 3.0));
    assert!((4850..5150).contains(&times.filter(|&time| time < 0.75).count()));
}

/// When a caption has one latent `c`, the exact velocity is `(x - c) / t`, and guidance `g` leads
/// to `empty + g (prompt - empty)` from any noise.
#[test]
fn the_sampler_lands_on_the_known_solution() {
    let order = TokenOrder::new([1, 2, 4, 4], 32).unwrap();
    for (guidance, expected) in [(1.0, 3.0), (2.5, 6.0)] {
        let text = [3.0, 1.0].map(|value| Tensor::<3>::full([1, 1, 1], value, &Device::flex()));
        let velocity = |x: Tensor<3>, time: f32, target: Tensor<3>| Ok((x - target) / time);
        let latent = Sampler::new(5, guidance, 3.0)
            .sample(&order, text, 0, velocity, |_| {})
            .unwrap();
        assert!(
            latent.iter().all(|value| (value - expected).abs() < 1e-4),
            "{latent:?}"
        );
    }
}

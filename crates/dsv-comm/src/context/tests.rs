//! Guards against ranks that measure heads, size groups or judge the gap unlike one rank.

use burn::tensor::{Device, Int, Tensor, TensorData};
use dsv_attention::{AttentionConfig, Density, HeadMeasurement, SparseAttention, Unit};
use dsv_planner::Model;
use dsv_random::Key;

use crate::{Context, Timeouts, World};

const HEADS: usize = 3;
const TOKENS: usize = 2100;

/// Runs of 64 tokens share a topic.
fn tokens(seed: u64) -> Tensor<4> {
    let (topics, noise) = (Key::new(0, "topics"), Key::new(seed, "noise"));
    let value = |at: usize| {
        let head = at / 16 / TOKENS;
        let token = at / 16 % TOKENS;
        let column = at % 16;
        let topic = topics
            .with(head as u64)
            .normal((token / 64 * 16 + column) as u64);
        1.5 * topic + 0.1 * noise.normal(at as u64)
    };
    let values = (0..HEADS * TOKENS * 16).map(value).collect();
    Tensor::from_data(
        TensorData::new(values, [1, HEADS, TOKENS, 16]),
        &Device::flex(),
    )
}

fn module() -> SparseAttention {
    let mut config = AttentionConfig::default();
    (config.dense_steps, config.ramp_steps, config.guard.every) = (Some(1), 0, 1);
    (config.unit, config.group_overlap) = (Unit::Tile64, Some(0.6));
    config.sparse_below = Some(Density::FULL);
    config.init(1, HEADS, 16, 7, &Device::flex()).unwrap()
}

fn numbers(heads: Vec<HeadMeasurement>) -> Vec<f32> {
    let of_head = |it: HeadMeasurement| {
        [
            it.recall,
            it.density,
            it.error,
            it.skill(),
            it.pooled_skill(),
        ]
    };
    heads.into_iter().flat_map(of_head).collect()
}

/// What a dense step and then a sparse one find on one rank.
fn run(world: World) -> Vec<f32> {
    let positions: Vec<_> = (0..TOKENS as u32)
        .map(|at| [at / 225, at / 15 % 15, at % 15])
        .collect();
    let context = Context::new(&world, Model::new(1, HEADS, 16, 32), Default::default()).unwrap();
    let mut attention = module();
    let mut found = Vec::new();
    for _ in 0..2 {
        let split = context.split(&attention, &positions, 1).unwrap();
        let own: Vec<i32> = split.tokens().iter().map(|&it| it as i32).collect();
        let own = Tensor::<1, Int>::from_data(own.as_slice(), &Device::flex());
        let [q, k, v] = [1, 2, 3].map(|seed| tokens(seed).select(2, own.clone()));
        split.observe(0, &q, &k).unwrap();
        found.extend(numbers(split.measure_heads(0, &q, &k, &v).unwrap()));
        let attended = split.attended_keys(0, 1500, &q, &k).unwrap();
        found.extend(attended.heads.concat().iter().map(|&key| key as f32));
        // The ranks' sparse losses differ, and their mean is 1.5.
        let offset = world.rank() as f32 - (world.ranks() - 1) as f32 / 2.0;
        attention.compare(1.5 + 0.25 * offset, 1.0);
        let comparison = context.end_step(&mut attention).unwrap().comparison;
        found.extend(comparison.iter().flat_map(|it| [it.gap, it.boost]));
    }
    assert_eq!(attention.pattern().group(), 64);
    assert_eq!(found[found.len() - 2..], [0.5, 2.0]);
    found
}

#[test]
fn ranks_see_each_head_as_one_does() {
    let on = |ranks| -> Vec<_> {
        let worlds = World::threads(ranks, Timeouts::default()).unwrap();
        let spawn = |world| std::thread::spawn(|| run(world));
        let threads: Vec<_> = worlds.into_iter().map(spawn).collect();
        threads.into_iter().map(|it| it.join().unwrap()).collect()
    };
    let expected = on(1).remove(0);
    for ranks in [2, 3, 4] {
        let found = on(ranks);
        assert!(found.iter().all(|it| *it == found[0]));
        assert_eq!(found[0].len(), expected.len());
        for (found, expected) in found[0].iter().zip(&expected) {
            assert!(
                (found - expected).abs() < 1e-3,
                "{ranks} ranks: {found} is not {expected}"
            );
        }
    }
}

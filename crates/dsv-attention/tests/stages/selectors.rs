//! Guards the selectors, the near tiles and the blocks that are pinned dense.

use burn::module::Module;
use burn::tensor::activation::softmax;
use burn::tensor::{Device, Tensor};
use dsv_attention::{
    AttentionConfig, Density, Error, Ranking, Selector, SelectorInput, SelectorKind,
    SparseAttention, Stage, Summary, Unit,
};
use dsv_random::Key;

use crate::{DIM, TOKENS, density_of, module, random, tokens, train};

const TILES: usize = TOKENS / 64;

/// Sparse from the start, with so many of the 16 tiles.
fn fixed(selector: SelectorKind, near: usize, tiles: usize) -> SparseAttention {
    module(|config| {
        (config.selector, config.near, config.tail) = (selector, near, false);
        config.density = Some(Density::saturating(tiles as f32 / TILES as f32));
        config.dense_steps = Some(0);
    })
}

/// The tiles that the first head of `group` takes.
fn tiles_of(attention: &SparseAttention, group: usize, [q, k]: [&Tensor<4>; 2]) -> Vec<usize> {
    let keys = attention.attended_keys(0, 64 * group, q, k).unwrap();
    keys.heads[0]
        .iter()
        .step_by(64)
        .map(|key| key / 64)
        .collect()
}

fn unrelated() -> [Tensor<4>; 2] {
    [tokens(1, 0), tokens(2, 0)]
}

#[test]
fn pooling_takes_the_near_tiles_and_then_those_with_most_pooled_attention() {
    let [q, k] = unrelated();
    let means = |x: &Tensor<4>, run: usize| {
        let runs = x.clone().narrow(1, 0, 1).reshape([TOKENS / run, run, DIM]);
        runs.mean_dim(1).squeeze_dim::<2>(1)
    };
    let logits = means(&q, 8).matmul(means(&k, 64).transpose()) / (DIM as f32).sqrt();
    let mass = softmax(logits, 1).reshape([TILES, 8, TILES]).sum_dim(1);
    let mass: Vec<f32> = mass.into_data().iter().collect();

    for (group, near) in [
        (0, vec![]),
        (0, vec![0, 1, 2]),
        (7, vec![7, 6]),
        (15, vec![15]),
    ] {
        let mut order = Vec::from_iter((0..TILES).filter(|tile| !near.contains(tile)));
        order.sort_by(|a, b| mass[group * TILES + b].total_cmp(&mass[group * TILES + a]));
        let mut expected = [&near, &order[..5 - near.len()]].concat();
        expected.sort();
        let attention = fixed(SelectorKind::Pooled, near.len(), 5);
        assert_eq!(tiles_of(&attention, group, [&q, &k]), expected);
    }
}

#[test]
fn near_tiles_follow_the_positions_and_stay_inside_the_budget_of_any_selector() {
    let [q, k] = unrelated();
    // Tile t and tile t + 8 lie side by side, far from all others.
    let place = |token: u32| [token / 64 % 8 * 100, token / 512, token % 64];
    let positions: Vec<_> = (0..TOKENS as u32).map(place).collect();
    for selector in [
        SelectorKind::Learned,
        SelectorKind::Pooled,
        SelectorKind::Window,
    ] {
        let mut attention = fixed(selector, 99, 2);
        assert_eq!(tiles_of(&attention, 11, [&q, &k]), [10, 11]);
        attention.set_positions(&positions);
        assert_eq!(tiles_of(&attention, 11, [&q, &k]), [3, 11]);
        assert_eq!(attention.measure(0, &q, &k).unwrap().density, 0.125);
    }
}

#[test]
fn with_single_keys_a_near_tile_is_64_of_them() {
    let attention = module(|config| {
        (config.selector, config.near, config.unit) = (SelectorKind::Pooled, 1, Unit::Key);
        (config.density, config.tail) = (Some(Density::saturating(0.1)), false);
    });
    // The last tile is short.
    let [q, k] = unrelated().map(|x| x.narrow(2, 0, 1000));
    for (token, near) in [(130, 128..192), (999, 960..1000)] {
        let keys = &attention.attended_keys(0, token, &q, &k).unwrap().heads[1];
        assert_eq!(keys.len(), 100);
        assert!(near.into_iter().all(|key| keys.contains(&key)), "{keys:?}");
    }
}

#[test]
fn the_profile_counts_the_near_tiles() {
    // All groups hold the same queries, so it does not matter which are sampled.
    let q = random(Key::new(0, "q"), [1, 2, 64, DIM]).repeat_dim(2, TILES) + 1.0;
    let k = tokens(2, 0);
    let skill = |near| {
        let heads = fixed(SelectorKind::Pooled, near, 4).measure_heads(0, &q, &k, &k);
        heads.unwrap()[0]
    };
    let [free, near] = [0, 4].map(skill);
    assert!(free.recall > near.recall + 0.1, "{free:?} {near:?}");
    // Both gains are shares of the same best one.
    let [of_free, of_near] = [free, near].map(|it| (it.recall - 0.25) / it.skill());
    assert!((of_free - of_near).abs() < 1e-3, "{free:?} {near:?}");
}

#[test]
fn pooling_has_no_parameters_and_no_first_stage() {
    let pooled = |config: &mut AttentionConfig| {
        (config.selector, config.ramp_steps) = (SelectorKind::Pooled, 0)
    };
    let mut attention = module(pooled);
    assert!(attention.snapshot().tensors.is_empty());
    assert!(attention.num_params() < 1000, "only the schedule's text");
    for report in train(&mut attention, 0..3) {
        assert_eq!((report.stage, report.sparse_blocks), (Stage::Sparse, 2));
        assert!(report.predictor_loss.is_none() && report.skill.unwrap() > 0.9);
    }

    let (mut resumed, mut learned) = (module(pooled), module(|_| {}));
    resumed.restore(attention.snapshot()).unwrap();
    learned.restore(attention.snapshot()).unwrap();
    assert_eq!(train(&mut resumed, 3..5), train(&mut attention, 3..5));
    assert_eq!(learned.stage(), Stage::Dense);
    resumed.restore(learned.snapshot()).unwrap();
    assert_eq!(resumed.stage(), Stage::Sparse);
}

#[test]
fn pooling_is_sparse_until_the_device_is_timed_after_the_first_step() {
    let mut attention = module(|config| {
        (config.selector, config.sparse_below) = (SelectorKind::Pooled, None);
        config.ramp_steps = 0;
    });
    assert!(attention.sparse_below().is_none());
    assert_eq!(train(&mut attention, 0..1)[0].sparse_blocks, 2);
    assert!(attention.sparse_below().is_some());
}

#[test]
fn a_pinned_block_stays_dense_and_the_others_have_the_whole_mean() {
    for selector in [
        SelectorKind::Learned,
        SelectorKind::Pooled,
        SelectorKind::Window,
    ] {
        let mut attention = module(|config| {
            (config.selector, config.dense_blocks) = (selector, vec![1]);
            (config.dense_steps, config.ramp_steps, config.tail) = (Some(2), 0, false);
        });
        assert_eq!(train(&mut attention, 0..4)[3].sparse_blocks, 1);
        let budgets = &attention.status()[0].density;
        assert!((budgets[0] + budgets[1] - 0.5).abs() < 1e-6, "{budgets:?}");
        assert_eq!(density_of(&attention, 1), 1.0);
    }
    let mut config = AttentionConfig::default();
    config.dense_blocks = vec![2];
    let refused = config.init(2, 2, DIM, 0, &Device::flex()).unwrap_err();
    assert!(refused.to_string().contains("names block 2"), "{refused}");
}

#[test]
fn a_ranking_for_other_tokens_is_refused() {
    #[derive(Debug)]
    struct Short;

    impl Selector for Short {
        fn rank(&self, input: &SelectorInput) -> Result<Ranking, Error> {
            Ok(Ranking::Products {
                queries: Summary::means(input.q, 64)?,
                keys: Summary::means(&input.k.clone().narrow(2, 0, 128), 64)?,
            })
        }
    }

    let (attention, [q, k]) = (
        fixed(SelectorKind::Learned, 0, 4).with_selector(Short),
        unrelated(),
    );
    let refused = attention.attend(0, q, k.clone(), k).unwrap_err();
    assert!(refused.to_string().contains("and 128 keys"), "{refused}");
}

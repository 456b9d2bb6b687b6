//! The collectives against sums and slices taken on one rank.

use burn::tensor::Device;
use dsv_planner::Kind;

use crate::{assert_close, normal, on_ranks, read};

#[test]
fn sums_and_shards_work_for_any_length() {
    for (ranks, len) in [(1, 5), (2, 8), (3, 1000), (4, 1), (8, 13)] {
        let of_rank = |rank: usize| normal(rank as u64, [len], &Device::flex());
        let expected = read((0..ranks).map(of_rank).reduce(|a, b| a + b).unwrap());
        on_ranks(ranks, |world| {
            let sum = world.all_reduce(of_rank(world.rank())).unwrap();
            assert_eq!(read(sum.clone()), expected);
            let sent = 2 * (ranks - 1) * len.div_ceil(ranks) * 4;
            assert_eq!(world.traffic()[Kind::Collectives], sent as u64);

            let shard = world.reduce_scatter(of_rank(world.rank())).unwrap();
            assert_eq!(read(shard.clone()), read(world.shard(sum)));
            assert!(world.all_gather(shard.clone(), len + ranks).is_err());
            assert_eq!(read(world.all_gather(shard, len).unwrap()), expected);
        });
    }
}

#[test]
fn subgroups_keep_apart() {
    on_ranks(4, |world| {
        let rank = world.rank();
        let pair = world.subgroup(&[rank % 2 + 2, rank % 2]).unwrap();
        let first = pair.broadcast_bytes(&[rank as u8]).unwrap();
        assert_eq!(first, [rank as u8 % 2 + 2]);
        for wrong in [vec![rank, rank], vec![rank, 4], vec![(rank + 1) % 4]] {
            assert!(world.subgroup(&wrong).is_err());
        }
    });
}

#[test]
fn an_uneven_all_to_all_carries_its_gradient_back() {
    let (heads, tokens, device) = ([1, 4, 2], [5, 2, 3], Device::flex());
    let [whole, weights] = [1, 2].map(|seed| normal(seed, [2, 7, 10, 3], &device));
    on_ranks(3, |world| {
        let (rank, start) = (world.rank(), |sizes: &[usize]| {
            sizes[..world.rank()].iter().sum()
        });
        let own_tokens = |x: &burn::Tensor<4>| x.clone().narrow(2, start(&tokens), tokens[rank]);
        let own_heads = |x: &burn::Tensor<4>| x.clone().narrow(1, start(&heads), heads[rank]);
        let x = own_tokens(&whole).autodiff().require_grad();
        assert!(
            world
                .all_to_all(x.clone(), (2, &heads), (1, &tokens))
                .is_err()
        );
        let swapped = world
            .all_to_all(x.clone(), (1, &heads), (2, &tokens))
            .unwrap();
        assert_eq!(read(swapped.clone()), read(own_heads(&whole)));
        let found = (swapped * own_heads(&weights).autodiff()).sum().backward();
        let found = read(x.grad(&found).unwrap());
        assert_close(&found, &read(own_tokens(&weights)), 0.0, "the gradient");
    });
}

#[test]
fn ranks_with_different_configs_are_all_refused() {
    on_ranks(3, |world| {
        world.agree("seed = 1\nsteps = 5").unwrap();
        let config = format!("seed = 1\nsteps = {}", 5 + world.rank() / 2);
        let refusal = world.agree(&config).unwrap_err().to_string();
        assert!(refusal.starts_with("rank 2 has \"steps = 6\" where rank 0 has \"steps = 5\""));
    });
}

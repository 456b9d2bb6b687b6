//! Guards against a recomputed block whose saved attention gives other gradients, or is made again.

use burn::tensor::{Device, Tensor};
use dsv_attention::{AttentionConfig, Density};
use dsv_comm::{Context, ContextConfig};
use dsv_planner::{Kind, Model, Order, Routing, Strategy};

use crate::{normal, on_ranks, positions, read, rows};

const HEADS: usize = 3;
const TOKENS: usize = 1100;
const RANKS: usize = 4;

#[test]
fn saved_attention_gives_the_same_bits_without_selecting_again() {
    let device = Device::flex();
    let routings = [Routing::Direct, Routing::Ring, Routing::AllGather];
    let mut strategies = Vec::from(routings.map(|it| Strategy::sequence_wise(RANKS, it)));
    strategies.push(Strategy::new(2, 2, Order::HeadsInside, Routing::Direct));
    // One rank is dealt no head.
    strategies.push(Strategy::head_wise(RANKS));
    on_ranks(RANKS, |world| {
        for (&strategy, dense_steps) in strategies.iter().flat_map(|it| [(it, 0), (it, 1)]) {
            let (mut config, mut settings) = (AttentionConfig::default(), ContextConfig::default());
            (config.dense_steps, config.density) =
                (Some(dense_steps), Some(Density::saturating(0.3)));
            settings.strategy = Some(strategy);
            let attention = config.init(1, HEADS, 8, 0, &device).unwrap();
            let context = Context::new(&world, Model::new(1, HEADS, 8, 32), settings).unwrap();
            let split = context.split(&attention, &positions(TOKENS), 2).unwrap();
            let own = |seed| {
                rows(
                    &normal(seed, [2, HEADS, TOKENS, 8], &device),
                    2,
                    &split.tokens(),
                )
            };
            let results = |attend: &mut dyn FnMut([Tensor<4>; 3]) -> Tensor<4>| {
                let leaves = [0, 1, 2].map(|seed| own(seed).autodiff().require_grad());
                let before = world.traffic();
                let output = attend(leaves.clone());
                let sent = world.traffic() - before;
                let found = (output.clone() * own(3).autodiff()).sum().backward();
                let gradients = leaves.map(|leaf| read(leaf.grad(&found).unwrap()));
                ((read(output), gradients), sent)
            };

            let (expected, first) = results(&mut |[q, k, v]| split.attend(0, q, k, v).unwrap());
            let mut saved = Some(split.attend_saving(0, [0, 1, 2].map(own), None).unwrap().1);
            let (found, again) =
                results(&mut |all| split.attend_saving(0, all, saved.take()).unwrap().0);
            assert!(found == expected, "{strategy}");
            let selects = dense_steps == 0 && strategy.sequence_ranks > 1;
            assert_eq!(
                [first[Kind::Summaries] > 0, again[Kind::Summaries] > 0],
                [selects, false]
            );
            let keys = first[Kind::Keys] * u64::from(strategy.routing != Routing::Ring);
            assert_eq!(again[Kind::Keys], keys, "{strategy}");
        }
    });
}

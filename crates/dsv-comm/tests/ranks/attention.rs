//! Guards against a strategy that computes anything but one rank's attention, or that moves other
//! bytes than the planner says.

use std::collections::BTreeSet;

use burn::tensor::{DType, Device, DeviceKind, Tensor};
use dsv_comm::{Group, attention};
use dsv_kernels::{Pattern, Selection, Unit};
use dsv_planner::{
    BlockPlan, Demand, Kind, Layout, Placement, Routing, Strategy, Tensors, deal_heads,
    predict_traffic,
};

use crate::{assert_close, grain, has, normal, on_ranks, pinned, positions, read, rows};

/// Neither divides by any number of ranks below, and the last span has 76 tokens.
const HEADS: usize = 5;
const TOKENS: usize = 1100;
const SHAPE: [usize; 4] = [2, HEADS, TOKENS, 8];

pub fn patterns() -> [Option<Pattern>; 5] {
    let sparse = |group, unit, tail| Some(Pattern::new(group, unit).unwrap().with_tail(tail));
    [
        None,
        sparse(128, Unit::Tile128, true),
        sparse(32, Unit::Tile64, false),
        sparse(64, Unit::Key, true),
        sparse(32, Unit::Key, false),
    ]
}

/// One rank's inputs and results.
pub struct Case {
    /// Q, K, V and the output's gradient.
    inputs: [Tensor<4>; 4],
    selection: Option<Selection>,
    expected: [Tensor<4>; 4],
    /// The host's waits for an exchange of tensors.
    pub waits_for_each: u64,
}

/// The same values, after a model has merged their heads. Their gradient then lies in memory as a model's does.
fn through_a_model(x: Tensor<4>) -> Tensor<4> {
    let [batch, heads, tokens, width] = x.dims();
    let merged = dsv_layers::merge_heads(x);
    merged
        .reshape([batch, tokens, heads, width])
        .swap_dims(1, 2)
}

/// The output and the three gradients. `between` runs after the forward pass.
fn both_passes(
    [q, k, v, gradient]: [Tensor<4>; 4],
    attend: impl FnOnce([Tensor<4>; 3]) -> Tensor<4>,
    between: impl FnOnce(),
) -> [Tensor<4>; 4] {
    let leaves = [q, k, v].map(|x| x.autodiff().require_grad());
    let output = attend(leaves.clone());
    between();
    let found = (output.clone() * gradient.autodiff()).sum().backward();
    let [q, k, v] = leaves.map(|leaf| leaf.grad(&found).unwrap());
    [output.inner(), q, k, v]
}

impl Case {
    pub fn new(pattern: Option<Pattern>, dtype: DType, device: &Device) -> Self {
        let inputs = [1, 2, 3, 4].map(|seed| normal(seed, SHAPE, device).cast(dtype));
        let selection = pattern.map(|it| pinned(it, [SHAPE[0], HEADS, TOKENS], device));
        let alone =
            |[q, k, v]: [_; 3]| dsv_kernels::attention(q, k, v, selection.as_ref()).unwrap();
        Self {
            expected: both_passes(inputs.clone(), alone, || ()),
            inputs,
            selection,
            waits_for_each: 1,
        }
    }

    /// Compares this rank's results with the case's, and its bytes and counts with the planner's.
    pub fn check(&self, group: &Group, strategy: Strategy, layout: Layout) {
        let (selection, dtype) = (self.selection.as_ref(), self.inputs[0].dtype());
        let grain = selection.map(|it| grain(it.pattern()));
        let span = grain.map_or(100, |it| it.span());
        let placement = Placement::new(&positions(TOKENS), span, group.ranks(), layout).unwrap();
        let heads = deal_heads(&[1.0, 2.0, 9.0, 3.0, 4.0], strategy.head_ranks).unwrap();
        let (plan, own) = (
            BlockPlan::new(strategy, heads),
            placement.held(group.rank(), 1),
        );
        let what = format!("{strategy}, {grain:?}, rank {}", group.rank());

        let (before, mut between) = (group.traffic(), group.traffic());
        let (first, mut turning) = (group.counts(), group.counts());
        let found = both_passes(
            self.inputs.each_ref().map(|x| rows(x, 2, &own)),
            |inputs| {
                through_a_model(attention(group, &placement, &plan, inputs, selection).unwrap())
            },
            || (between, turning) = (group.traffic(), group.counts()),
        );
        group.check().unwrap();
        let tolerance = if dtype == DType::BF16 { 3e-2 } else { 2e-5 };
        for (found, expected) in found.into_iter().zip(&self.expected) {
            assert_eq!(found.dtype(), dtype);
            assert_close(
                &read(found),
                &read(rows(expected, 2, &own)),
                tolerance,
                &what,
            );
        }

        let lists = selection.map(|it| it.to_lists().unwrap());
        let demand = grain.zip(lists);
        let demand = demand.map(|(grain, it)| Demand::from_lists(&placement, grain, &it).unwrap());
        let tensors = Tensors::new(SHAPE[0], HEADS, SHAPE[3], dtype.size());
        let predicted = predict_traffic(tensors, &placement, &plan, demand.as_ref()).unwrap();
        let predicted = predicted[group.rank()];
        assert_eq!(between - before, predicted.forward, "{what}");
        assert_eq!(group.traffic() - between, predicted.backward, "{what}");
        let passes = [turning - first, group.counts() - turning];
        assert_eq!(passes.map(|it| it.exchanges), predicted.exchanges, "{what}");
        let each = self.waits_for_each;
        let [forward, backward] = predicted.exchanges;
        let of_masks = u64::from(predicted.forward[Kind::Demands] > 0);
        let waits = [
            each * (forward - of_masks) + predicted.host_waits,
            each * backward,
        ];
        assert_eq!(passes.map(|it| it.host_waits), waits, "{what}");
    }
}

#[test]
fn every_strategy_gives_one_ranks_results_and_the_planners_bytes() {
    let layouts = [Layout::Boxes, Layout::Strips, Layout::Runs];
    for pattern in patterns() {
        let case = Case::new(pattern, DType::F32, &Device::flex());
        for ranks in [2, 3, 4, 8] {
            on_ranks(ranks, |world| {
                let strategies = Strategy::all(ranks, HEADS).into_iter();
                for (strategy, &layout) in strategies.zip(layouts.iter().cycle().skip(ranks)) {
                    case.check(&world, strategy, layout);
                }
            });
        }
    }
}

#[test]
fn bf16_travels_as_bf16() {
    for pattern in [patterns()[1], patterns()[3]] {
        let case = Case::new(pattern, DType::BF16, &Device::flex());
        on_ranks(4, |world| {
            for strategy in Strategy::all(4, HEADS) {
                case.check(&world, strategy, Layout::Patches);
            }
        });
    }
}

#[test]
fn the_gpu_kernels_compose_in_the_same_way() {
    let present = cubecl::Device::wgpu(cubecl::wgpu::WgpuDeviceKind::DefaultDevice).is_ok();
    if has(present, "a wgpu device", "DSV_REQUIRE_WGPU") {
        let device = Device::wgpu(DeviceKind::DefaultDevice);
        let strategy = Strategy::new(2, 2, Default::default(), Routing::Direct);
        for &pattern in &patterns()[1..4] {
            let case = Case::new(pattern, DType::F32, &device);
            on_ranks(4, |world| case.check(&world, strategy, Layout::Patches));
        }
    }
}

/// The results are right, so every key that was asked for came; the count leaves room for no other.
#[test]
fn no_key_travels_that_was_not_asked_for() {
    for pattern in patterns().into_iter().flatten() {
        let case = Case::new(Some(pattern), DType::F32, &Device::flex());
        let placement = Placement::runs(TOKENS, grain(pattern).span(), 4).unwrap();
        let (groups, unit) = (pattern.groups(TOKENS), pattern.unit().keys());
        let lists = case.selection.as_ref().unwrap().to_lists().unwrap();
        let mut asked = BTreeSet::new();
        for (index, list) in lists.iter().enumerate() {
            let consumer = placement.owner(index % groups * pattern.group());
            let keys = list
                .iter()
                .flat_map(|it| it * unit..TOKENS.min((it + 1) * unit));
            let remote = keys.filter(|&key| placement.owner(key) != consumer);
            asked.extend(remote.map(|key| (consumer, index / groups, key)));
        }
        assert!(asked.len() < 3 * SHAPE[0] * HEADS * TOKENS * 4 / 5);
        on_ranks(4, |world| {
            let direct = Strategy::sequence_wise(4, Routing::Direct);
            case.check(&world, direct, Layout::Runs);
            let own = asked
                .iter()
                .filter(|it| placement.owner(it.2) == world.rank());
            assert_eq!(
                world.traffic()[Kind::Keys],
                (own.count() * 2 * SHAPE[3] * 4) as u64
            );
        });
    }
}

#[test]
fn arguments_that_do_not_fit_are_refused_before_anything_is_sent() {
    on_ranks(2, |world| {
        let refusal = |tokens, span, ranks, heads| {
            let (x, device) = ([1, 2, tokens, 8], Device::flex());
            let placement = Placement::runs(512, span, ranks).unwrap();
            let plan = BlockPlan::even(Strategy::sequence_wise(2, Routing::Direct), heads);
            let selection = pinned(Pattern::default(), [1, 2, 512], &device);
            let inputs = [1, 2, 3].map(|seed| normal(seed, x, &device));
            let result = attention(&world, &placement, &plan, inputs, Some(&selection));
            result.unwrap_err().to_string()
        };
        assert!(refusal(200, 128, 2, 2).contains("[batch, heads, 256, head_dim]"));
        assert!(refusal(256, 64, 2, 2).contains("a multiple of 128"));
        assert!(refusal(256, 128, 4, 2).contains("placed on 4 ranks"));
        assert!(refusal(256, 128, 2, 3).contains("does not deal 2 heads"));
        assert_eq!(world.traffic().total(), 0);
    });
}

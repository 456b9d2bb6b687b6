//! Guards against a placement that loses tokens, or that does not keep a region on one rank.

use dsv_planner::{
    BlockPlan, Demand, Grain, Kind, Layout, Placement, Routing, Strategy, Tensors, predict_traffic,
};

const LAYOUTS: [Layout; 5] = [
    Layout::Runs,
    Layout::Frames,
    Layout::Strips,
    Layout::Patches,
    Layout::Boxes,
];

/// Spans of 32 tokens, each at one place of a grid, frame after frame.
fn video([frames, rows, columns]: [u32; 3]) -> Vec<[u32; 3]> {
    let cell = |at: u32| [at / columns / rows, at / columns % rows, at % columns];
    (0..32 * frames * rows * columns)
        .map(|at| cell(at / 32))
        .collect()
}

#[test]
fn every_token_has_one_owner_and_shares_are_even() {
    let positions = &video([3, 5, 7])[..3333];
    for layout in LAYOUTS {
        for ranks in [1, 2, 3, 7, 8, 105] {
            let placement = Placement::new(positions, 32, ranks, layout).unwrap();
            let mut all = Vec::new();
            for rank in 0..ranks {
                let (held, spans) = (placement.held(rank, 1), placement.held(rank, 32).len());
                assert!(held.is_sorted() && held.iter().all(|&it| placement.owner(it) == rank));
                assert_eq!(held.len(), placement.count(rank));
                assert!((105 / ranks..=105_usize.div_ceil(ranks)).contains(&spans));
                all.extend(held);
            }
            all.sort_unstable();
            assert!(all.into_iter().eq(0..3333));
        }
    }
}

/// Under each layout, the spans that ranks send when a span of a 16 x 16 x 16 video attends to those
/// at a distance of 1 or less along these `axes`.
fn spans_moved(axes: &[usize], ranks: usize) -> [u64; 5] {
    let positions = video([16, 16, 16]);
    let spans: Vec<_> = positions.iter().step_by(32).collect();
    let list = |at: &&[u32; 3]| {
        let apart = |to: usize| {
            axes.iter()
                .map(|&it| at[it].abs_diff(spans[to][it]))
                .sum::<u32>()
        };
        (0..spans.len()).filter(|&to| apart(to) <= 1).collect()
    };
    let lists: Vec<_> = spans.iter().map(list).collect();
    let plan = BlockPlan::even(Strategy::sequence_wise(ranks, Routing::Direct), 1);
    LAYOUTS.map(|layout| {
        let placement = Placement::new(&positions, 32, ranks, layout).unwrap();
        let demand = Demand::from_lists(&placement, Grain::new(32, 32, false), &lists).unwrap();
        let sent = predict_traffic(Tensors::new(1, 1, 1, 1), &placement, &plan, Some(&demand));
        let bytes: u64 = sent.unwrap().iter().map(|it| it.forward[Kind::Keys]).sum();
        bytes / (2 * 32)
    })
}

#[test]
fn patches_move_the_fewest_keys_for_heads_that_see_one_place_in_every_frame() {
    // 15 cuts between strips and 6 between patches, each 16 long, with two sides, in 16 frames.
    let expected = [15 * 4096, 15 * 4096, 15 * 512, 6 * 512];
    let moved = spans_moved(&[1, 2], 16);
    assert_eq!(moved[..4], expected);
    assert!(moved[4] > moved[3]);
}

#[test]
fn boxes_move_the_fewest_keys_for_heads_that_see_their_neighbours() {
    // A cut through the whole video has 16 x 16 spans on each side.
    assert_eq!(
        spans_moved(&[0, 1, 2], 8),
        [7, 7, 7, 4, 3].map(|cuts| cuts * 512)
    );
}

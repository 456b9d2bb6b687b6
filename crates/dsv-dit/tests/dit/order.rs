//! Guards against lost tokens, and against groups that are scattered over the video.

use std::collections::HashSet;

use dsv_dit::TokenOrder;

fn order([frames, rows, columns]: [usize; 3], group: usize) -> TokenOrder {
    TokenOrder::new([2, frames, 2 * rows, 2 * columns], group).unwrap()
}

/// The sides of the smallest box around the tokens.
fn sides(run: &[[u32; 3]]) -> [usize; 3] {
    [0, 1, 2].map(|axis| {
        let along = || run.iter().map(|position| position[axis] as usize);
        along().max().unwrap() - along().min().unwrap() + 1
    })
}

#[test]
fn any_grid_keeps_each_token_once() {
    for grid in [[1, 1, 1], [1, 1, 113], [3, 5, 7], [21, 30, 52], [5, 9, 33]] {
        for group in [32, 64, 128] {
            let (order, tokens) = (order(grid, group), grid.iter().product::<usize>());
            assert_eq!(
                order.positions().iter().collect::<HashSet<_>>().len(),
                tokens
            );
            assert_eq!(sides(order.positions()), grid);
            let latent: Vec<f32> = (0..8 * tokens).map(|at| at as f32).collect();
            assert_eq!(
                order.to_latent(&order.to_tokens(&latent).unwrap()).unwrap(),
                latent
            );
        }
    }
}

#[test]
fn groups_and_the_runs_within_them_are_full_boxes() {
    for (group, run, longest) in [
        (128, 128, 8),
        (128, 64, 4),
        (128, 16, 4),
        (32, 4, 2),
        (32, 64, 8),
        (64, 8, 2),
    ] {
        for tokens in order([16, 16, 32], group).positions().chunks(run) {
            let sides = sides(tokens);
            assert_eq!(sides.iter().product::<usize>(), run);
            assert!(
                sides.iter().all(|&side| side <= longest),
                "{group} {run}: {sides:?}"
            );
        }
    }
}

#[test]
fn whole_voxels_come_first_and_the_leftovers_stay_close() {
    let order = order([21, 30, 52], 128);
    let volume = |run: &[[u32; 3]]| sides(run).iter().product::<usize>();
    let (whole, rest) = order.positions().split_at(20 * 24 * 52);
    assert!(whole.chunks(128).all(|run| volume(run) == 128));
    // In the order of rows, a run of 128 would span all 52 columns.
    let mut longest: Vec<_> = rest
        .chunks(128)
        .map(|run| sides(run).into_iter().max().unwrap())
        .collect();
    longest.sort_unstable();
    assert!(
        longest[longest.len() / 2] <= 10 && longest[longest.len() - 1] <= 26,
        "{longest:?}"
    );
}

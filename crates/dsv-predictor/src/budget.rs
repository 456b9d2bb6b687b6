//! Shares a mean density out among heads.

use dsv_kernels::Density;

use crate::HeadProfile;
use crate::profile::GRID;

/// Budgets that average `mean` and recall as much attention as they can. Every head first gets 1/64,
/// or `mean` if that is less; the rest goes, stretch by stretch, to the head whose recall it raises
/// fastest.
pub fn share_density(heads: &[&HeadProfile], mean: Density) -> Vec<Density> {
    let mut budgets = vec![GRID[1].min(mean.get()); heads.len()];
    let mut left = (mean.get() - GRID[1]) * heads.len() as f32;
    let mut stretches: Vec<_> = heads
        .iter()
        .enumerate()
        .flat_map(|(index, head)| concave_stretches(head).map(move |it| (index, it)))
        .collect();
    stretches.sort_by(|(_, a), (_, b)| b.slope.total_cmp(&a.slope));
    for (index, stretch) in stretches {
        let given = stretch.width.min(left.max(0.0));
        budgets[index] += given;
        left -= given;
    }
    budgets.into_iter().map(Density::saturating).collect()
}

struct Stretch {
    width: f32,
    slope: f32,
}

/// The upper hull of a head's recall curve from the grid's first step on. Its slopes only fall, so
/// taking stretches by slope takes each head's in order.
fn concave_stretches(head: &HeadProfile) -> impl Iterator<Item = Stretch> {
    let mut from = 1;
    std::iter::from_fn(move || {
        let slope = |to: usize| (head.recall[to] - head.recall[from]) / (GRID[to] - GRID[from]);
        let to = (from + 1..GRID.len())
            .rev()
            .max_by(|&a, &b| slope(a).total_cmp(&slope(b)))?;
        let stretch = Stretch {
            width: GRID[to] - GRID[from],
            slope: slope(to),
        };
        from = to;
        Some(stretch)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn budgets_keep_the_mean_and_match_a_search_over_every_split() {
        let heads = [0.1, 0.6].map(|power| HeadProfile::from_curve(|density| density.powf(power)));
        let recalled = |budgets: [f32; 2]| {
            heads[0].recall(Density::saturating(budgets[0]))
                + heads[1].recall(Density::saturating(budgets[1]))
        };
        for mean in [0.02, 0.125, 0.4] {
            let budgets = share_density(&[&heads[0], &heads[1]], Density::saturating(mean));
            let budgets = [budgets[0].get(), budgets[1].get()];
            assert!((budgets[0] + budgets[1] - 2.0 * mean).abs() < 1e-6);
            let splits = (0..=1000).map(|i| GRID[1] + 2.0 * (mean - GRID[1]) * i as f32 / 1000.0);
            let best = splits
                .map(|first| recalled([first, 2.0 * mean - first]))
                .fold(0.0, f32::max);
            assert!(recalled(budgets) >= best - 1e-5, "{budgets:?}");
        }
    }

    #[test]
    fn the_ends_of_the_range_give_every_head_the_same() {
        let heads = [0.1, 0.6].map(|power| HeadProfile::from_curve(|density| density.powf(power)));
        for mean in [0.01, 1.0].map(Density::saturating) {
            assert_eq!(share_density(&[&heads[0], &heads[1]], mean), [mean; 2]);
        }
    }

    #[test]
    fn the_mass_budget_inverts_the_recall_curve() {
        let head = HeadProfile::from_curve(|density| (4.0 * density).min(1.0));
        assert!((head.density_for(0.9).get() - 0.225).abs() < 1e-6);
    }
}

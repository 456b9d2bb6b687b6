//! The baseline: each group attends to the keys nearest to it in time and space.

use burn::tensor::Device;
use dsv_kernels::{Density, Error, Pattern, Selection};

/// The selection for `[batch, heads, queries, keys]`, the same in every head. `positions` has each
/// token's frame, row and column; when it is empty, the sequence is taken as a line. The queries
/// are the whole sequence, or the `groups` of it that a rank holds.
pub(crate) fn nearest(
    positions: &[[u32; 3]],
    pattern: Pattern,
    budget: Density,
    sizes: [usize; 4],
    groups: Option<&[usize]>,
    device: &Device,
) -> Result<Selection, Error> {
    let keys = sizes[3];
    let queries = groups.map_or(sizes[2], |_| keys);
    if !positions.is_empty() && [queries, keys] != [positions.len(); 2] {
        return Err(Error::Shape(format!(
            "the window has positions for {} tokens, but there are {queries} queries and {keys} keys",
            positions.len()
        )));
    }
    let centres = |tokens: usize, run: usize| -> Vec<[f64; 3]> {
        let place = |token: usize, axis: usize| {
            positions
                .get(token)
                .map_or(token as f64, |it| it[axis].into())
        };
        let centre = |first: usize| {
            let members = first..tokens.min(first + run);
            [0, 1, 2].map(|axis| {
                members.clone().map(|token| place(token, axis)).sum::<f64>() / members.len() as f64
            })
        };
        (0..tokens).step_by(run).map(centre).collect()
    };
    let (units, count) = (
        centres(keys, pattern.unit().keys()),
        pattern.units_within(budget, keys),
    );
    let around = |group: [f64; 3]| {
        let distance = |unit: usize| {
            (0..3)
                .map(|axis| (units[unit][axis] - group[axis]).powi(2))
                .sum::<f64>()
        };
        let mut order: Vec<usize> = (0..units.len()).collect();
        if count < order.len() {
            order.select_nth_unstable_by(count, |&a, &b| {
                distance(a).total_cmp(&distance(b)).then(a.cmp(&b))
            });
        }
        order[..count].to_vec()
    };
    let all = centres(queries, pattern.group());
    let lists: Vec<_> = match groups {
        Some(groups) => groups.iter().map(|&group| around(all[group])).collect(),
        None => all.into_iter().map(around).collect(),
    };
    Selection::from_lists(pattern, sizes, device, |_, _, group| lists[group].clone())
}

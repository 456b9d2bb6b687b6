//! The Fréchet distance between two Gaussians.

mod matrix;
mod singular;

use crate::Error;
use matrix::Matrix;

/// The Fréchet distance between Gaussians fitted to two sets of features, each `[rows, dim]`:
/// |m_a - m_b|² + tr(C_a + C_b - 2 (C_a C_b)^½), with unbiased covariances. As in FID, no root of
/// this sum is taken.
///
/// A set may have fewer rows than `dim`, but needs two, and every value must be finite.
///
/// ```
/// let moved_by_three = dsv_report::frechet_distance(&[0.0, 2.0], &[3.0, 5.0], 1)?;
/// assert!((moved_by_three - 9.0).abs() < 1e-9);
/// # Ok::<(), dsv_report::Error>(())
/// ```
pub fn frechet_distance(a: &[f32], b: &[f32], dim: usize) -> Result<f64, Error> {
    check("first", a, dim)?;
    check("second", b, dim)?;
    let (a, b) = (Gaussian::fit(a, dim), Gaussian::fit(b, dim));
    let means: f64 = a
        .mean
        .iter()
        .zip(&b.mean)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    // With C = RᵀR, the eigenvalues of (C_a C_b)^½ are the singular values of R_a R_bᵀ. No root of
    // a rounding error is taken this way, so singular covariances lose no accuracy.
    let shared = singular::sum(a.root.times_transposed(&b.root));
    Ok((means + a.root.squared_norm() + b.root.squared_norm() - 2.0 * shared).max(0.0))
}

fn check(which: &str, features: &[f32], dim: usize) -> Result<(), Error> {
    let count = features.len();
    let cause = if dim == 0 || !count.is_multiple_of(dim) {
        format!("has {count} values, which are not whole rows of {dim}")
    } else if count / dim < 2 {
        format!("needs at least 2 rows, and has {}", count / dim)
    } else if let Some(index) = features.iter().position(|value| !value.is_finite()) {
        format!("holds {} in row {}", features[index], index / dim)
    } else {
        return Ok(());
    };
    Err(Error::Invalid(format!(
        "the {which} set of features {cause}"
    )))
}

struct Gaussian {
    mean: Vec<f64>,
    /// R, `[min(rows, dim), dim]`, where the covariance is RᵀR.
    root: Matrix,
}

impl Gaussian {
    fn fit(features: &[f32], dim: usize) -> Self {
        let rows = features.len() / dim;
        let value = |row: usize, column: usize| f64::from(features[row * dim + column]);
        let mean: Vec<f64> = (0..dim)
            .map(|column| (0..rows).map(|row| value(row, column)).sum::<f64>() / rows as f64)
            .collect();
        let scale = ((rows - 1) as f64).sqrt();
        let centred = |row: usize, column: usize| (value(row, column) - mean[column]) / scale;
        let root = if rows <= dim {
            Matrix::from_fn(rows, dim, centred)
        } else {
            // Reflections keep the inner products of the columns, and leave `dim` rows of them.
            let mut columns = Matrix::from_fn(dim, rows, |column, row| centred(row, column));
            (0..dim).for_each(|index| columns.clear_right_of(index, index));
            Matrix::from_fn(dim, dim, |row, column| columns.at(column, row))
        };
        Self { mean, root }
    }
}

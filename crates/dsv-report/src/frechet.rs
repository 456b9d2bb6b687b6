//! The Fréchet distance between two Gaussians.

use nalgebra::{DMatrix, RowDVector};

use crate::Error;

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
    let means = (a.mean - b.mean).norm_squared();
    // With C = RᵀR, the eigenvalues of (C_a C_b)^½ are the singular values of R_a R_bᵀ. No root of
    // a rounding error is taken this way, so singular covariances lose no accuracy.
    let shared = (&a.root * b.root.transpose()).singular_values().sum();
    Ok((means + a.root.norm_squared() + b.root.norm_squared() - 2.0 * shared).max(0.0))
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
    mean: RowDVector<f64>,
    /// R, `[min(rows, dim), dim]`, where the covariance is RᵀR.
    root: DMatrix<f64>,
}

impl Gaussian {
    fn fit(features: &[f32], dim: usize) -> Self {
        let rows = features.len() / dim;
        let mut centred =
            DMatrix::from_row_iterator(rows, dim, features.iter().map(|&it| f64::from(it)));
        let mean = centred.row_mean();
        centred.row_iter_mut().for_each(|mut row| row -= &mean);
        let root = centred.qr().unpack_r() / ((rows - 1) as f64).sqrt();
        Self { mean, root }
    }
}

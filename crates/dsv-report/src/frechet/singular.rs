//! Singular values, by Golub and Kahan's reduction to two diagonals and then bisection.

use super::matrix::Matrix;

/// The sum of a matrix's singular values.
pub fn sum(matrix: Matrix) -> f64 {
    let count = matrix.rows.min(matrix.columns);
    let chain = bidiagonal(matrix);
    // Gershgorin's bound on the largest.
    let bound = 2.0 * chain.iter().fold(0.0, |most, value| value.abs().max(most));
    if bound == 0.0 {
        return 0.0;
    }
    let squares: Vec<f64> = chain.iter().map(|value| (value / bound).powi(2)).collect();
    (0..count).map(|rank| bound * bisect(&squares, rank)).sum()
}

/// Reduces the matrix to a diagonal and the one above it, and returns their values in turns. Put
/// beside a diagonal of zeros, these make a symmetric matrix whose eigenvalues are plus and minus
/// the singular values.
fn bidiagonal(mut matrix: Matrix) -> Vec<f64> {
    let mut chain = Vec::new();
    for index in 0..matrix.rows.min(matrix.columns) {
        matrix.clear_below(index, index);
        chain.push(matrix.at(index, index));
        if index + 1 < matrix.columns {
            matrix.clear_right_of(index, index + 1);
            chain.push(matrix.at(index, index + 1));
        }
    }
    chain
}

/// The eigenvalue that has `rank` others above it, known to lie between 0 and 1.
fn bisect(squares: &[f64], rank: usize) -> f64 {
    let (mut low, mut high) = (0.0, 1.0);
    while high - low > f64::EPSILON {
        let middle = f64::midpoint(low, high);
        if count_above(squares, middle) > rank {
            low = middle;
        } else {
            high = middle;
        }
    }
    low
}

/// Sturm's count: the negative pivots of `limit` times the identity less the matrix.
fn count_above(squares: &[f64], limit: f64) -> usize {
    let (mut pivot, mut count) = (limit, 0);
    for square in squares {
        pivot = limit - square / pivot;
        if pivot == 0.0 {
            pivot = f64::MIN_POSITIVE;
        }
        count += usize::from(pivot < 0.0);
    }
    count
}

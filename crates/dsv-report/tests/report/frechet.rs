//! Guards against a wrong distance, above all where a covariance is singular.

use dsv_random::Key;
use dsv_report::frechet_distance;

/// The same whole numbers as in `make_frechet.py`.
fn features(rows: usize, dim: usize, salt: usize) -> Vec<f32> {
    let value = |index: usize| {
        (index + salt).pow(2) % 1009 % 41 + (index / dim * salt % 7) * (index % dim % 5)
    };
    (0..rows * dim).map(|index| value(index) as f32).collect()
}

fn assert_close(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found - expected).abs() <= tolerance * expected,
        "{found} is not {expected}"
    );
}

#[test]
fn it_agrees_with_scipy_in_either_order() {
    let cases: Vec<(usize, usize, usize, f64)> =
        serde_json::from_str(include_str!("../fixtures/frechet.json")).unwrap();
    assert_eq!(cases.len(), 5);
    for (first, second, dim, expected) in cases {
        let (a, b) = (features(first, dim, 3), features(second, dim, 500));
        // Where a covariance is singular, SciPy takes the roots of rounding errors.
        let tolerance = if first.min(second) > dim { 1e-11 } else { 1e-5 };
        assert_close(frechet_distance(&a, &b, dim).unwrap(), expected, tolerance);
        assert_close(frechet_distance(&b, &a, dim).unwrap(), expected, tolerance);
    }
}

/// For b = 2a, the distance is |mean|² + tr C, which needs no matrix root.
#[test]
fn a_doubled_set_has_its_closed_form_at_any_rank() {
    for (rows, dim) in [(2, 1), (2, 768), (64, 768), (40, 40), (41, 40), (300, 37)] {
        let key = Key::new(rows as u64, "features");
        // Columns of very different sizes, and one that is always zero.
        let size = |column: usize| {
            if column == 3 {
                0.0
            } else {
                0.1f32.powi(column as i32 % 6)
            }
        };
        let a: Vec<f32> = (0..rows * dim)
            .map(|index| key.normal(index as u64) * size(index % dim))
            .collect();
        let b: Vec<f32> = a.iter().map(|value| 2.0 * value).collect();
        let of_column = |column| {
            let values = || {
                a[column..]
                    .iter()
                    .step_by(dim)
                    .map(|&value| f64::from(value))
            };
            let mean = values().sum::<f64>() / rows as f64;
            mean * mean
                + values().map(|value| (value - mean).powi(2)).sum::<f64>() / (rows - 1) as f64
        };
        let expected: f64 = (0..dim).map(of_column).sum();
        assert_close(frechet_distance(&a, &b, dim).unwrap(), expected, 1e-11);
        let to_itself = frechet_distance(&a, &a, dim).unwrap();
        assert!((0.0..1e-11 * expected).contains(&to_itself), "{to_itself}");
    }
}

#[test]
fn sets_that_share_no_direction_or_do_not_vary_add_their_variances() {
    let (along_x, along_y) = ([1.0, 0.0, -1.0, 0.0], [0.0, 3.0, 0.0, -3.0]);
    assert_close(
        frechet_distance(&along_x, &along_y, 2).unwrap(),
        2.0 + 18.0,
        1e-14,
    );
    assert_close(
        frechet_distance(&[2.0; 10], &along_y, 2).unwrap(),
        8.0 + 18.0,
        1e-14,
    );
    assert_eq!(frechet_distance(&[2.0; 10], &[2.0; 4], 2), Ok(0.0));
}

#[test]
fn unusable_features_are_refused() {
    let good = [0.0, 1.0, 2.0, 3.0];
    for (a, b, dim, cause) in [
        (
            &good[..2],
            &good[..],
            2,
            "first set of features needs at least 2 rows, and has 1",
        ),
        (
            &good,
            &[],
            2,
            "second set of features needs at least 2 rows, and has 0",
        ),
        (&good, &good, 3, "4 values, which are not whole rows of 3"),
        (&[], &[], 0, "not whole rows of 0"),
        (&good, &[0.0, 1.0, f32::NAN, 3.0], 2, "holds NaN in row 1"),
        (&[f32::INFINITY; 4], &good, 2, "holds inf in row 0"),
    ] {
        let error = frechet_distance(a, b, dim).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

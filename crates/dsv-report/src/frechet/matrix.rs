//! A dense matrix, with Householder reflections from either side.

/// Values row after row.
pub struct Matrix {
    pub rows: usize,
    pub columns: usize,
    values: Vec<f64>,
}

impl Matrix {
    pub fn from_fn(rows: usize, columns: usize, value: impl Fn(usize, usize) -> f64) -> Self {
        let values = (0..rows * columns)
            .map(|index| value(index / columns, index % columns))
            .collect();
        Self {
            rows,
            columns,
            values,
        }
    }

    pub fn at(&self, row: usize, column: usize) -> f64 {
        self.values[row * self.columns + column]
    }

    pub fn squared_norm(&self) -> f64 {
        dot(&self.values, &self.values)
    }

    pub fn times_transposed(&self, other: &Self) -> Self {
        Self::from_fn(self.rows, other.rows, |i, j| dot(self.row(i), other.row(j)))
    }

    /// Reflects the rows from `row` on, so that `row` has only zeros after `column`.
    pub fn clear_right_of(&mut self, row: usize, column: usize) {
        let normal = mirror(self.row(row)[column..].to_vec());
        for values in self.corner(row, column) {
            add_scaled(values, -dot(values, &normal), &normal);
        }
    }

    /// Reflects the columns from `column` on, so that `column` has only zeros below `row`.
    pub fn clear_below(&mut self, row: usize, column: usize) {
        let normal = mirror(self.corner(row, column).map(|values| values[0]).collect());
        let mut along = vec![0.0; self.columns - column];
        for (values, &weight) in self.corner(row, column).zip(&normal) {
            add_scaled(&mut along, weight, values);
        }
        for (values, &weight) in self.corner(row, column).zip(&normal) {
            add_scaled(values, -weight, &along);
        }
    }

    fn row(&self, row: usize) -> &[f64] {
        &self.values[row * self.columns..][..self.columns]
    }

    /// The rows of the block from (`row`, `column`) to the last value.
    fn corner(&mut self, row: usize, column: usize) -> impl Iterator<Item = &mut [f64]> {
        let rows = self.values[row * self.columns..].chunks_exact_mut(self.columns);
        rows.map(move |values| &mut values[column..])
    }
}

/// The v for which I - v vᵀ turns `vector` onto the first axis.
fn mirror(mut vector: Vec<f64>) -> Vec<f64> {
    let length = dot(&vector, &vector).sqrt();
    let half_square = length * (length + vector[0].abs());
    // A vector whose square underflows counts as zero, and nothing is reflected.
    let scale = if half_square.is_normal() {
        half_square.sqrt().recip()
    } else {
        0.0
    };
    vector[0] += length.copysign(vector[0]);
    vector.iter().map(|value| value * scale).collect()
}

// Both loops take four values at a time, so that they are fast even where nothing is vectorised.

fn dot(a: &[f64], b: &[f64]) -> f64 {
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<4>(), b.as_chunks::<4>());
    let mut sums = [0.0; 4];
    for (a, b) in a.iter().zip(b) {
        sums[0] += a[0] * b[0];
        sums[1] += a[1] * b[1];
        sums[2] += a[2] * b[2];
        sums[3] += a[3] * b[3];
    }
    a_rest
        .iter()
        .zip(b_rest)
        .map(|(a, b)| a * b)
        .chain(sums)
        .sum()
}

fn add_scaled(sum: &mut [f64], scale: f64, term: &[f64]) {
    let ((sum, sum_rest), (term, term_rest)) = (sum.as_chunks_mut::<4>(), term.as_chunks::<4>());
    for (sum, term) in sum.iter_mut().zip(term) {
        sum[0] += scale * term[0];
        sum[1] += scale * term[1];
        sum[2] += scale * term[2];
        sum[3] += scale * term[3];
    }
    for (sum, term) in sum_rest.iter_mut().zip(term_rest) {
        *sum += scale * term;
    }
}

//! A linear layer with f32 parameters, computed in the type of its input.

use burn::backend::TensorMetadata;
use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{cast, into_contiguous};
use burn_cubecl::tensor::CubeTensor;

use super::sums::column_sums;
use super::{cublaslt, len, path, view};
use crate::layers::LayerPath;

/// `scale · a · b`, plus a bias or a multiple of another matrix. All are contiguous and of one type,
/// and are matrices or equal batches of them.
pub struct Product<'a> {
    pub a: &'a CubeTensor,
    pub b: &'a CubeTensor,
    /// Whether `a`, and whether `b`, enters transposed.
    pub transposed: [bool; 2],
    pub scale: f32,
    pub bias: Option<&'a CubeTensor>,
    /// With the result's shape and type, and its factor.
    pub addend: Option<(&'a CubeTensor, f32)>,
    pub result: DType,
}

impl<'a> Product<'a> {
    /// The product alone, in the operands' type.
    pub fn new(a: &'a CubeTensor, b: &'a CubeTensor, transposed: [bool; 2]) -> Self {
        Self {
            a,
            b,
            transposed,
            scale: 1.0,
            bias: None,
            addend: None,
            result: a.dtype,
        }
    }

    pub fn run(&self) -> CubeTensor {
        let library = path(&self.a.device) == LayerPath::CublasLt;
        let found = library.then(|| cublaslt::multiply(self)).flatten();
        found.unwrap_or_else(|| self.by_burn())
    }

    fn by_burn(&self) -> CubeTensor {
        let last = self.a.rank() - 1;
        let [a, b] = [0, 1].map(|at| {
            let matrix = [self.a, self.b][at].clone();
            match self.transposed[at] {
                true => CubeBackend::float_swap_dims(matrix, last - 1, last),
                false => matrix,
            }
        });
        let times = |x, factor: f32| CubeBackend::float_mul_scalar(x, factor.into());
        let mut product = CubeBackend::float_matmul(a, b);
        if self.scale != 1.0 {
            product = times(product, self.scale);
        }
        if let Some(bias) = self.bias {
            product = CubeBackend::float_add(product, view(bias, [1, len(bias)]));
        }
        if let Some((addend, factor)) = self.addend {
            product = CubeBackend::float_add(product, times(addend.clone(), factor));
        }
        into_contiguous(cast(product, self.result))
    }
}

/// Rounding the parameters again for each pass costs less than the memory to keep them rounded.
fn rounded<const D: usize>(parameter: &CubeTensor, dtype: DType) -> CubeTensor {
    // Burn pads the rows of a matrix that it allocates, and leaves a vector as it is.
    let flat = cast(view(parameter, [len(parameter)]), dtype);
    view(&flat, parameter.shape().dims::<D>())
}

fn as_matrix(x: &CubeTensor) -> CubeTensor {
    let [batch, tokens, width] = x.shape().dims();
    view(x, [batch * tokens, width])
}

pub fn forward(x: &CubeTensor, weight: &CubeTensor, bias: &CubeTensor) -> CubeTensor {
    let [batch, tokens, _] = x.shape().dims();
    let (rows, weight) = (as_matrix(x), rounded::<2>(weight, x.dtype));
    let product = Product {
        bias: Some(&rounded::<1>(bias, x.dtype)),
        ..Product::new(&rows, &weight, [false, false])
    };
    view(&product.run(), [batch, tokens, len(bias)])
}

pub fn backward(
    x: &CubeTensor,
    weight: &CubeTensor,
    d_output: &CubeTensor,
    wanted: &[bool],
) -> Vec<Option<CubeTensor>> {
    let dy = &as_matrix(d_output);
    let [rows, outputs] = dy.shape().dims();
    let dx = || {
        let weight = rounded::<2>(weight, x.dtype);
        let product = Product::new(dy, &weight, [false, true]);
        view(&product.run(), x.shape().dims::<3>())
    };
    let d_weight = || {
        let rows = as_matrix(x);
        let product = Product {
            result: DType::F32,
            ..Product::new(&rows, dy, [true, false])
        };
        product.run()
    };
    let d_bias = || view(&column_sums(&view(dy, [1, rows, outputs])), [outputs]);
    vec![
        wanted[0].then(dx),
        wanted[1].then(d_weight),
        wanted[2].then(d_bias),
    ]
}

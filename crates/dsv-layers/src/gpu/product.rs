//! One matrix product, on cuBLASLt or in Burn's operations.

use burn::backend::ops::FloatTensorOps;
use burn::tensor::DType;
use burn_cubecl::CubeBackend;
use burn_cubecl::kernel::{cast, into_contiguous};
use burn_cubecl::tensor::CubeTensor;

/// `scale · a · b`, plus a multiple of another matrix. All are contiguous and of one type, and are
/// matrices or equal batches of them.
pub struct Product<'a> {
    pub a: &'a CubeTensor,
    pub b: &'a CubeTensor,
    /// Whether `a`, and whether `b`, enters transposed.
    pub transposed: [bool; 2],
    pub scale: f32,
    /// With the result's shape and type, and its factor.
    pub addend: Option<(&'a CubeTensor, f32)>,
    pub result: DType,
    /// Where `a` and `b` are bytes of FP8, the scale of each.
    pub fp8: Option<[&'a CubeTensor; 2]>,
}

impl<'a> Product<'a> {
    /// The product alone, in the operands' type.
    pub fn new(a: &'a CubeTensor, b: &'a CubeTensor, transposed: [bool; 2]) -> Self {
        Self {
            a,
            b,
            transposed,
            scale: 1.0,
            addend: None,
            result: a.dtype,
            fp8: None,
        }
    }

    pub fn plus(self, addend: &'a CubeTensor, factor: f32) -> Self {
        let addend = Some((addend, factor));
        Self { addend, ..self }
    }

    /// On cuBLASLt where that can.
    pub fn run(self) -> CubeTensor {
        super::cublaslt::multiply(&self).unwrap_or_else(|| self.by_burn())
    }

    fn by_burn(&self) -> CubeTensor {
        assert!(
            self.fp8.is_none(),
            "cuBLASLt has no FP8 product of these shapes; set precision to mixed"
        );
        let last = self.a.meta.rank() - 1;
        let [a, b] = [0, 1].map(|at| {
            let matrix = [self.a, self.b][at].clone();
            match self.transposed[at] {
                true => CubeBackend::float_swap_dims(matrix, last - 1, last),
                false => matrix,
            }
        });
        let times = |x, factor: f32| match factor {
            1.0 => x,
            _ => CubeBackend::float_mul_scalar(x, factor.into()),
        };
        let mut product = times(CubeBackend::float_matmul(a, b), self.scale);
        if let Some((addend, factor)) = self.addend {
            product = CubeBackend::float_add(product, times(addend.clone(), factor));
        }
        into_contiguous(cast(product, self.result))
    }
}

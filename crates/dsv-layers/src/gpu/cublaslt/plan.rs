//! The library's description of one shape of product, and the algorithm that computes it. No choice
//! rests on a timing, so runs repeat exactly.

use std::ffi::c_void;
use std::ops::RangeInclusive;

use burn::tensor::DType;
use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulAlgoConfigAttributes_t as Config,
    cublasLtMatmulDescAttributes_t as Attribute,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as Layout,
};

/// What NVIDIA advises for Hopper.
pub const WORKSPACE_BYTES: usize = 32 << 20;

/// On Hopper the library ranks this tile about seventh for a long sequence times a weight, where it
/// is up to a sixth faster than the first.
const LONG_TILE: u32 = sys::cublasLtMatmulTile_t::CUBLASLT_MATMUL_TILE_128x160 as u32;
/// The library does not offer it at every length, so it is asked at this one.
const LONG_TOKENS: usize = 32_768;
/// The tokens from which it was timed as faster, and the weights' shorter sides.
const LEAST_TOKENS: usize = 28_000;
const WIDTHS: RangeInclusive<usize> = 768..=1536;
const CANDIDATES: usize = 8;

type Layouts = [sys::cublasLtMatrixLayout_t; 3];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Shapes {
    /// Of `b`, `a` and the result as they are stored, in the library's order of operands.
    pub matrices: [([usize; 2], DType); 3],
    pub batch: usize,
    pub transposed: [bool; 2],
}

#[derive(Clone, Copy)]
pub struct Plan {
    handle: sys::cublasLtHandle_t,
    description: sys::cublasLtMatmulDesc_t,
    layouts: Layouts,
    algorithm: sys::cublasLtMatmulAlgo_t,
}

// SAFETY: once made, a plan is used by CubeCL's thread alone. Threads may share the handle.
unsafe impl Send for Plan {}

impl Shapes {
    fn layouts(self) -> Result<Layouts, CublasError> {
        let [b, a, out] = self.matrices.map(|matrix| layout(matrix, self.batch));
        Ok([b?, a?, out?])
    }

    /// The same product on [`LONG_TOKENS`], if it is one that [`LONG_TILE`] suits.
    fn long(mut self) -> Option<Self> {
        let [([inputs, outputs], _), ([tokens, _], _), (_, result)] = self.matrices;
        let timed = tokens >= LEAST_TOKENS && WIDTHS.contains(&inputs.min(outputs));
        let suits = timed && result == DType::BF16 && self.batch == 1 && !self.transposed[1];
        (self.matrices[1].0[0], self.matrices[2].0[0]) = (LONG_TOKENS, LONG_TOKENS);
        suits.then_some(self)
    }
}

/// Of `batch` row-major matrices that lie end to end.
fn layout(
    ([rows, columns], dtype): ([usize; 2], DType),
    batch: usize,
) -> Result<sys::cublasLtMatrixLayout_t, CublasError> {
    let element = match dtype {
        DType::U8 => sys::cudaDataType::CUDA_R_8F_E4M3,
        DType::BF16 => sys::cudaDataType::CUDA_R_16BF,
        _ => sys::cudaDataType::CUDA_R_32F,
    };
    let layout =
        result::create_matrix_layout(element, columns as u64, rows as u64, columns as i64)?;
    if batch > 1 {
        let count = batch as i32;
        let stride = (rows * columns) as i64;
        // SAFETY: the layout was just made, and each value has the type of its attribute.
        unsafe {
            result::set_matrix_layout_attribute(
                layout,
                Layout::CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                (&raw const count).cast(),
                size_of_val(&count),
            )?;
            result::set_matrix_layout_attribute(
                layout,
                Layout::CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                (&raw const stride).cast(),
                size_of_val(&stride),
            )?;
        }
    }
    Ok(layout)
}

fn describe<T>(
    on: sys::cublasLtMatmulDesc_t,
    name: Attribute,
    value: &T,
) -> Result<(), CublasError> {
    let value = std::ptr::from_ref(value).cast();
    // SAFETY: descriptions are never destroyed, and the library checks the value's size.
    unsafe { result::set_matmul_desc_attribute(on, name, value, size_of::<T>()) }
}

/// The library's algorithms for a product, the one that it expects to be fastest first. They assume
/// addresses aligned to 256 bytes, as CubeCL's are.
fn candidates(
    handle: sys::cublasLtHandle_t,
    description: sys::cublasLtMatmulDesc_t,
    [b, a, out]: Layouts,
) -> Result<Vec<sys::cublasLtMatmulAlgo_t>, CublasError> {
    let preference = result::create_matmul_pref()?;
    let bytes = WORKSPACE_BYTES as u64;
    // A product that is split along its inner axis must add its parts in f32 too.
    let schemes = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
    let mut results = Vec::with_capacity(CANDIDATES);
    let mut count = 0;
    // SAFETY: the library made every object, and each value has the type of its attribute. It fills
    // `count` results, and no more than it is asked for.
    unsafe {
        result::set_matmul_pref_attribute(
            preference,
            Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
            (&raw const bytes).cast(),
            size_of_val(&bytes),
        )?;
        result::set_matmul_pref_attribute(
            preference,
            Preference::CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
            (&raw const schemes).cast(),
            size_of_val(&schemes),
        )?;
        let (wanted, first) = (CANDIDATES as i32, results.as_mut_ptr());
        let status = sys::cublasLtMatmulAlgoGetHeuristic(
            handle,
            description,
            b,
            a,
            out,
            out,
            preference,
            wanted,
            first,
            &raw mut count,
        );
        result::destroy_matmul_pref(preference)?;
        if status != sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED {
            status.result()?;
            results.set_len(count as usize);
        }
    }
    Ok(results.iter().map(|it| it.algo).collect())
}

/// Whether `algorithm` has [`LONG_TILE`], and can compute the product in the workspace.
fn is_long_and_fits(
    handle: sys::cublasLtHandle_t,
    description: sys::cublasLtMatmulDesc_t,
    [b, a, out]: Layouts,
    algorithm: &sys::cublasLtMatmulAlgo_t,
) -> bool {
    let (mut tile, mut written) = (0u32, 0);
    // SAFETY: the library made every object, and a tile's id is a u32. Zeros are a valid result.
    unsafe {
        let mut found: sys::cublasLtMatmulHeuristicResult_t = std::mem::zeroed();
        let name = Config::CUBLASLT_ALGO_CONFIG_TILE_ID;
        let target = (&raw mut tile).cast();
        sys::cublasLtMatmulAlgoConfigGetAttribute(algorithm, name, target, 4, &raw mut written);
        let check =
            |it| sys::cublasLtMatmulAlgoCheck(handle, description, b, a, out, out, algorithm, it);
        tile == LONG_TILE
            && check(&raw mut found).result().is_ok()
            && found.workspaceSize <= WORKSPACE_BYTES
    }
}

impl Plan {
    /// `None` if the library has no kernel for these shapes.
    pub fn new(
        handle: sys::cublasLtHandle_t,
        shapes: Shapes,
        hopper: bool,
    ) -> Result<Option<Self>, CublasError> {
        let description = result::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cudaDataType::CUDA_R_32F,
        )?;
        let [first, second] = shapes.transposed.map(i32::from);
        describe(description, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &first)?;
        describe(description, Attribute::CUBLASLT_MATMUL_DESC_TRANSB, &second)?;
        if let [(_, DType::U8), _, (_, DType::BF16)] = shapes.matrices {
            // A sum over a layer's width may skip its periodic promotion to f32, as one over all
            // tokens may not.
            describe(
                description,
                Attribute::CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                &1i8,
            )?;
        }
        let layouts = shapes.layouts()?;
        let mut algorithm = None;
        if let Some(long) = shapes.long().filter(|_| hopper) {
            let mut offered = candidates(handle, description, long.layouts()?)?.into_iter();
            algorithm = offered.find(|it| is_long_and_fits(handle, description, layouts, it));
        }
        let first = candidates(handle, description, layouts)?.first().copied();
        Ok(algorithm.or(first).map(|algorithm| Self {
            handle,
            description,
            layouts,
            algorithm,
        }))
    }

    /// `addresses` are those of `b`, `a`, the addend and the result, then of any scales of `b` and
    /// `a`. The factors are the product's and the addend's.
    pub fn enqueue(
        &self,
        addresses: &[u64],
        [alpha, beta]: [f32; 2],
        (stream, workspace): (sys::cudaStream_t, u64),
    ) -> Result<(), CublasError> {
        let [b, a, addend, out] = [0, 1, 2, 3].map(|at| addresses[at] as *mut c_void);
        let scales = [
            Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
        ];
        for (name, address) in scales.into_iter().zip(&addresses[4..]) {
            describe(self.description, name, address)?;
        }
        // SAFETY: the layouts were made from these tensors' shapes, and the stream is the one that
        // orders all other uses of their memory and of the workspace.
        unsafe {
            result::matmul(
                self.handle,
                self.description,
                (&raw const alpha).cast(),
                (&raw const beta).cast(),
                b,
                self.layouts[0],
                a,
                self.layouts[1],
                addend,
                self.layouts[2],
                out,
                self.layouts[2],
                &raw const self.algorithm,
                workspace as *mut c_void,
                WORKSPACE_BYTES,
                stream,
            )
        }
    }
}

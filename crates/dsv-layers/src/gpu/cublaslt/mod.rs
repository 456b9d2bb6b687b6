//! Matrix products on cuBLASLt, summed in f32.
//!
//! The library is column-major, where a row-major matrix reads as its transpose. So it is asked for
//! `bᵀ · aᵀ`, which it writes as the row-major `a · b`.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;
use std::sync::{LazyLock, Mutex, PoisonError};

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cudarc::cublaslt::result::{self, CublasError};
use cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Attribute,
    cublasLtMatmulPreferenceAttributes_t as Preference, cublasLtMatrixLayoutAttribute_t as Layout,
};
use dsv_compute::launch::empty;

use super::fp8::Format;
use super::product::Product;
use super::stream::{Call, Failure, SideStream};

/// What NVIDIA advises for Hopper.
const WORKSPACE_BYTES: usize = 32 << 20;

pub fn has_cublaslt(device: &CubeDevice) -> bool {
    // SAFETY: this only loads NVIDIA's library, as any later call would.
    static FOUND: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    matches!(device, CubeDevice::Cuda(_)) && *FOUND
}

/// Products on one device that are planned, and not yet on its stream.
#[derive(Default)]
pub struct Queue {
    device: Option<(usize, Client)>,
    calls: Vec<Call>,
}

impl Queue {
    /// The result to be, or `None` if there is no library or it has no kernel for these shapes.
    pub fn push(&mut self, product: &Product) -> Option<CubeTensor> {
        let (CubeDevice::Cuda(device), true) = (&product.a.device, has_cublaslt(&product.a.device))
        else {
            return None;
        };
        let own = || (device.index, product.a.client.clone());
        let device = self.device.get_or_insert_with(own);
        let (call, out) = with_library(device, |library| library.plan(product))?;
        self.calls.push(call);
        Some(out)
    }

    pub fn submit(&mut self) {
        if let Some(device) = self.device.take() {
            let calls = std::mem::take(&mut self.calls);
            with_library(&device, |library| library.side.submit(calls));
        }
    }
}

fn with_library<T>(
    (index, client): &(usize, Client),
    work: impl FnOnce(&mut Library) -> Result<T, Failure>,
) -> T {
    static LIBRARIES: LazyLock<Mutex<HashMap<usize, Library>>> = LazyLock::new(Mutex::default);
    let mut libraries = LIBRARIES.lock().unwrap_or_else(PoisonError::into_inner);
    let done = match libraries.entry(*index) {
        Entry::Occupied(known) => work(known.into_mut()),
        Entry::Vacant(new) => Library::new(*index, client).and_then(|it| work(new.insert(it))),
    };
    // A Burn operation has no way to return an error.
    done.unwrap_or_else(|error| panic!("a matrix product failed: {error}"))
}

/// One device's handle, workspace and plans. They last as long as the process.
struct Library {
    side: SideStream,
    handle: sys::cublasLtHandle_t,
    workspace: u64,
    plans: HashMap<Shapes, Option<Plan>>,
}

// SAFETY: the library's objects belong to no thread, and the mutex lets one use them at a time.
unsafe impl Send for Library {}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shapes {
    /// Of `b`, `a` and the result as they are stored, in the library's order of operands.
    matrices: [([usize; 2], DType); 3],
    batch: usize,
    transposed: [bool; 2],
    /// Of the matrices that are FP8.
    formats: [Option<Format>; 3],
}

#[derive(Clone, Copy)]
struct Plan {
    handle: sys::cublasLtHandle_t,
    workspace: u64,
    description: sys::cublasLtMatmulDesc_t,
    layouts: [sys::cublasLtMatrixLayout_t; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

// SAFETY: once made, a plan is used by CubeCL's thread alone. Threads may share the handle.
unsafe impl Send for Plan {}

impl Library {
    fn new(index: usize, client: &Client) -> Result<Self, Failure> {
        let side = SideStream::new(index, client)?;
        Ok(Self {
            handle: result::create_handle()?,
            workspace: side.stream().alloc_zeros::<u8>(WORKSPACE_BYTES)?.leak(),
            side,
            plans: HashMap::new(),
        })
    }

    fn plan(&mut self, product: &Product) -> Result<Option<(Call, CubeTensor)>, Failure> {
        let Product { a, b, .. } = *product;
        let [flip_a, flip_b] = product.transposed;
        let [rows, columns] = [
            sides(a)[usize::from(flip_a)],
            sides(b)[usize::from(!flip_b)],
        ];
        let batch = (a.meta.rank() == 3).then(|| a.meta.shape()[0]);
        let out = match batch {
            Some(batch) => empty(a, [batch, rows, columns], product.result),
            None => empty(a, [rows, columns], product.result),
        };
        let [a_format, b_format] = [0, 1].map(|at| product.fp8.map(|both| both[at].0));
        let shapes = Shapes {
            formats: [b_format, a_format, None],
            matrices: [b, a, &out].map(|x| (sides(x), x.dtype)),
            batch: batch.unwrap_or(1),
            transposed: [flip_b, flip_a],
        };
        let plan = match self.plans.entry(shapes) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                self.side.stream().context().bind_to_thread()?;
                *new.insert(Plan::new(self.handle, self.workspace, shapes)?)
            }
        };
        let Some(plan) = plan else {
            return Ok(None);
        };
        let (addend, factor) = product.addend.unwrap_or((&out, 0.0));
        let factors = [product.scale, factor];
        let mut tensors = vec![b, a, addend, &out];
        tensors.extend(product.fp8.iter().flatten().rev().map(|it| it.1));
        let call = Call::new(&tensors, move |stream, addresses| {
            Ok(plan.enqueue(addresses, factors, stream.cu_stream().cast())?)
        });
        Ok(Some((call, out)))
    }
}

/// The rows and columns of a matrix, or of each in a batch.
fn sides(x: &CubeTensor) -> [usize; 2] {
    [2, 1].map(|back| x.meta.shape()[x.meta.rank() - back])
}

/// Of `batch` row-major matrices that lie end to end.
fn layout(
    ([rows, columns], dtype): ([usize; 2], DType),
    format: Option<Format>,
    batch: usize,
) -> Result<sys::cublasLtMatrixLayout_t, CublasError> {
    let element = match (format, dtype) {
        (Some(Format::E4M3), _) => sys::cudaDataType::CUDA_R_8F_E4M3,
        (Some(Format::E5M2), _) => sys::cudaDataType::CUDA_R_8F_E5M2,
        (_, DType::BF16) => sys::cudaDataType::CUDA_R_16BF,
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

impl Plan {
    /// The library's choice assumes addresses aligned to 256 bytes, as CubeCL's are.
    fn new(
        handle: sys::cublasLtHandle_t,
        workspace: u64,
        shapes: Shapes,
    ) -> Result<Option<Self>, CublasError> {
        let description = result::create_matmul_desc(
            sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
            sys::cudaDataType::CUDA_R_32F,
        )?;
        let [first, second] = shapes.transposed.map(i32::from);
        describe(description, Attribute::CUBLASLT_MATMUL_DESC_TRANSA, &first)?;
        describe(description, Attribute::CUBLASLT_MATMUL_DESC_TRANSB, &second)?;
        if shapes.formats[..2] == [Some(Format::E4M3); 2] {
            // Forward products may skip the periodic promotion of their sums, as gradients may not.
            describe(
                description,
                Attribute::CUBLASLT_MATMUL_DESC_FAST_ACCUM,
                &1i8,
            )?;
        }
        let [b, a, out] =
            [0, 1, 2].map(|at| layout(shapes.matrices[at], shapes.formats[at], shapes.batch));
        let layouts @ [b, a, out] = [b?, a?, out?];

        let preference = result::create_matmul_pref()?;
        let bytes = WORKSPACE_BYTES as u64;
        // A product that is split along its inner axis must add its parts in f32 too.
        let schemes = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
        // SAFETY: every object was made above, and each value has the type of its attribute.
        let found = unsafe {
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
            let found =
                result::get_matmul_algo_heuristic(handle, description, b, a, out, out, preference);
            result::destroy_matmul_pref(preference)?;
            found
        };
        match found {
            Err(CublasError(sys::cublasStatus_t::CUBLAS_STATUS_NOT_SUPPORTED)) => Ok(None),
            found => Ok(Some(Self {
                handle,
                workspace,
                description,
                layouts,
                algorithm: found?.algo,
            })),
        }
    }

    /// `addresses` are those of `b`, `a`, the addend and the result, then of any scales of `b` and
    /// `a`. The factors are the product's and the addend's.
    fn enqueue(
        &self,
        addresses: &[u64],
        [alpha, beta]: [f32; 2],
        stream: sys::cudaStream_t,
    ) -> Result<(), CublasError> {
        let [b, a, addend, out] = [0, 1, 2, 3].map(|at| addresses[at] as *mut c_void);
        let scales = [
            Attribute::CUBLASLT_MATMUL_DESC_A_SCALE_POINTER,
            Attribute::CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
        ];
        for (name, address) in scales.into_iter().zip(&addresses[4..]) {
            describe(self.description, name, address)?;
        }
        // SAFETY: the layouts were made from these tensors' shapes, and the side stream keeps
        // CubeCL off their memory until the product is done.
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
                self.workspace as *mut c_void,
                WORKSPACE_BYTES,
                stream,
            )
        }
    }
}

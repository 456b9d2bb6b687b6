//! Matrix products on cuBLASLt, summed in f32.
//!
//! The library is column-major, where a row-major matrix reads as its transpose. So it is asked for
//! `bᵀ · aᵀ`, which it writes as the row-major `a · b`.

mod plan;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cudarc::cublaslt::{result, sys};
use cudarc::driver::result::malloc_sync;
use dsv_compute::launch::empty;
use dsv_compute::stream::{Failure, KernelStreams};

use super::product::Product;
use plan::{Plan, Shapes, WORKSPACE_BYTES};

pub fn has_cublaslt(device: &CubeDevice) -> bool {
    // SAFETY: this only loads NVIDIA's library, as any later call would.
    static FOUND: LazyLock<bool> = LazyLock::new(|| unsafe { sys::is_culib_present() });
    matches!(device, CubeDevice::Cuda(_)) && *FOUND
}

/// Launches it. Returns the result, or `None` if there is no library or it has no kernel for these shapes.
pub fn multiply(product: &Product) -> Option<CubeTensor> {
    let (CubeDevice::Cuda(device), true) = (&product.a.device, has_cublaslt(&product.a.device))
    else {
        return None;
    };
    with_library(device.index, &product.a.client, |library| {
        library.multiply(product)
    })
}

fn with_library<T>(
    index: usize,
    client: &Client,
    work: impl FnOnce(&mut Library) -> Result<T, Failure>,
) -> T {
    static LIBRARIES: LazyLock<Mutex<HashMap<usize, Library>>> = LazyLock::new(Mutex::default);
    let mut libraries = LIBRARIES.lock().unwrap_or_else(PoisonError::into_inner);
    let done = match libraries.entry(index) {
        Entry::Occupied(known) => work(known.into_mut()),
        Entry::Vacant(new) => Library::new(index, client).and_then(|it| work(new.insert(it))),
    };
    // A Burn operation has no way to return an error.
    done.unwrap_or_else(|error| panic!("a matrix product failed: {error}"))
}

/// One device's handle, workspaces and plans. They last as long as the process.
struct Library {
    streams: Arc<KernelStreams>,
    handle: sys::cublasLtHandle_t,
    /// The address of each stream's.
    workspaces: Arc<Mutex<HashMap<usize, u64>>>,
    plans: HashMap<Shapes, Option<Plan>>,
}

// SAFETY: the library's objects belong to no thread, and the mutex lets one use them at a time.
unsafe impl Send for Library {}

impl Library {
    fn new(index: usize, client: &Client) -> Result<Self, Failure> {
        let streams = KernelStreams::of(index, client)?;
        streams.context().bind_to_thread()?;
        Ok(Self {
            handle: result::create_handle()?,
            workspaces: Arc::default(),
            streams,
            plans: HashMap::new(),
        })
    }

    fn multiply(&mut self, product: &Product) -> Result<Option<CubeTensor>, Failure> {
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
        let shapes = Shapes {
            matrices: [b, a, &out].map(|x| (sides(x), x.dtype)),
            batch: batch.unwrap_or(1),
            transposed: [flip_b, flip_a],
        };
        let plan = match self.plans.entry(shapes) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let context = self.streams.context();
                context.bind_to_thread()?;
                let hopper = context.compute_capability()? == (9, 0);
                *new.insert(Plan::new(self.handle, shapes, hopper)?)
            }
        };
        let Some(plan) = plan else {
            return Ok(None);
        };
        let (addend, factor) = product.addend.unwrap_or((&out, 0.0));
        let factors = [product.scale, factor];
        let mut tensors = vec![b, a, addend, &out];
        tensors.extend(product.fp8.into_iter().flatten().rev());
        let bindings = tensors.iter().map(|x| x.handle.clone().binding());
        let workspaces = self.workspaces.clone();
        self.streams
            .submit(bindings.collect(), move |stream, addresses| {
                let mut workspaces = workspaces.lock().unwrap_or_else(PoisonError::into_inner);
                let workspace = match workspaces.entry(stream as usize) {
                    Entry::Occupied(known) => *known.get(),
                    // SAFETY: the library writes its workspace before it reads it.
                    Entry::Vacant(new) => *new.insert(unsafe { malloc_sync(WORKSPACE_BYTES) }?),
                };
                Ok(plan.enqueue(addresses, factors, (stream.cast(), workspace))?)
            })?;
        Ok(Some(out))
    }
}

/// The rows and columns of a matrix, or of each in a batch.
fn sides(x: &CubeTensor) -> [usize; 2] {
    [2, 1].map(|back| x.meta.shape()[x.meta.rank() - back])
}

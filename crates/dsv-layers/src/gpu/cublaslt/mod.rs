//! Matrix products on cuBLASLt, summed in f32.
//!
//! The library is column-major, where a row-major matrix reads as its transpose. So it is asked for
//! `bᵀ · aᵀ`, which it writes as the row-major `a · b`.

mod plan;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{LazyLock, Mutex, PoisonError};

use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::client::Client;
use cudarc::cublaslt::{result, sys};
use dsv_compute::launch::empty;

use super::product::Product;
use super::stream::{Call, Failure, SideStream};
use plan::{Plan, Shapes, WORKSPACE_BYTES};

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
        let shapes = Shapes {
            matrices: [b, a, &out].map(|x| (sides(x), x.dtype)),
            batch: batch.unwrap_or(1),
            transposed: [flip_b, flip_a],
        };
        let plan = match self.plans.entry(shapes) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => {
                let context = self.side.stream().context();
                context.bind_to_thread()?;
                let hopper = context.compute_capability()? == (9, 0);
                *new.insert(Plan::new(self.handle, self.workspace, shapes, hopper)?)
            }
        };
        let Some(plan) = plan else {
            return Ok(None);
        };
        let (addend, factor) = product.addend.unwrap_or((&out, 0.0));
        let factors = [product.scale, factor];
        let mut tensors = vec![b, a, addend, &out];
        tensors.extend(product.fp8.into_iter().flatten().rev());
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

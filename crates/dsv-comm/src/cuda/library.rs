//! NCCL's functions. They are looked up here because cudarc does not try `libnccl.so.2`, the only
//! name that runtime packages and PyTorch's wheels install.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::LazyLock;

use cudarc::driver::sys::CUstream;
use cudarc::nccl::sys::{ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};

use crate::Error;

const NAMES: [&str; 2] = ["libnccl.so", "libnccl.so.2"];

/// Declares the functions as `nccl.h` does. Each returns an `ncclResult_t`.
macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*);)*) => {
        pub(super) struct Library {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> c_int,)*
            error_string: unsafe extern "C" fn(c_int) -> *const c_char,
            _loaded: libloading::Library,
        }

        fn load(name: &str) -> Result<Library, libloading::Error> {
            // SAFETY: NCCL's initialisers are sound, each symbol has the type that is declared for
            // it, and the library is kept as long as its functions.
            unsafe {
                let loaded = libloading::Library::new(name)?;
                Ok(Library {
                    $($field: *loaded.get(stringify!($symbol))?,)*
                    error_string: *loaded.get("ncclGetErrorString")?,
                    _loaded: loaded,
                })
            }
        }
    };
}

functions! {
    unique_id = ncclGetUniqueId(*mut ncclUniqueId);
    init_rank = ncclCommInitRank(*mut ncclComm_t, c_int, ncclUniqueId, c_int);
    abort = ncclCommAbort(ncclComm_t);
    async_error = ncclCommGetAsyncError(ncclComm_t, *mut c_int);
    group_start = ncclGroupStart();
    group_end = ncclGroupEnd();
    send = ncclSend(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream);
    receive = ncclRecv(*mut c_void, usize, ncclDataType_t, c_int, ncclComm_t, CUstream);
    all_gather = ncclAllGather(*mut c_void, *mut c_void, usize, ncclDataType_t, ncclComm_t, CUstream);
    reduce_scatter = ncclReduceScatter(*mut c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream);
    all_reduce = ncclAllReduce(*mut c_void, *mut c_void, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream);
}

impl Library {
    pub fn get() -> Result<&'static Self, Error> {
        static FOUND: LazyLock<Option<Library>> =
            LazyLock::new(|| NAMES.into_iter().find_map(|name| load(name).ok()));
        let problem = "libnccl.so.2 was not found; install NCCL 2 and put its folder on \
                       LD_LIBRARY_PATH, or set parallel.transport = \"host\"";
        FOUND.as_ref().ok_or_else(|| Error::Device(problem.into()))
    }

    /// An `ncclResult_t` as a result, in NCCL's words.
    pub fn check(&self, status: c_int) -> Result<(), Error> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: NCCL returns a static string for any value.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(Error::Device(format!(
            "NCCL: {}; set NCCL_DEBUG=WARN for details",
            cause.to_string_lossy()
        )))
    }
}

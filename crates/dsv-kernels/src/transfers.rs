//! Leaves room on a GPU for copies that run beside attention.

use std::cell::Cell;

thread_local! {
    static UNDER_WAY: Cell<bool> = const { Cell::new(false) };
}

/// The attention that `launch` starts leaves one multiprocessor free. The driver copies within a GPU
/// by a kernel, which would otherwise wait for the end of a pass.
#[doc(hidden)]
pub fn beside_transfers<T>(launch: impl FnOnce() -> T) -> T {
    let before = UNDER_WAY.replace(true);
    let result = launch();
    UNDER_WAY.set(before);
    result
}

pub(crate) fn under_way() -> bool {
    UNDER_WAY.get()
}

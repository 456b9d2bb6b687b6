//! Inline PTX for one value at a time. Each function is one instruction, exact to a bit or two.

// `#[cube]` adds items that have no comments.
#![allow(missing_docs)]

use cubecl::intrinsic;
use cubecl::prelude::*;

/// A variable's value. Given a mutable variable itself, `gpu_asm!` would pass its address.
#[cube]
#[allow(unused_variables)]
pub fn read<T: CubePrimitive>(variable: T) -> T {
    intrinsic!(|scope| variable.read_value(scope).into())
}

/// 2^x
#[cube]
pub fn exp2(x: f32) -> f32 {
    let y: f32;
    gpu_asm!("ex2.approx.ftz.f32 {y}, {x};", y = out(_) y, x = in(_) read::<f32>(x), options(pure, nomem));
    y
}

/// The logarithm in base 2.
#[cube]
pub fn log2(x: f32) -> f32 {
    let y: f32;
    gpu_asm!("lg2.approx.ftz.f32 {y}, {x};", y = out(_) y, x = in(_) read::<f32>(x), options(pure, nomem));
    y
}

/// 1 / x
#[cube]
pub fn reciprocal(x: f32) -> f32 {
    let y: f32;
    gpu_asm!("rcp.approx.ftz.f32 {y}, {x};", y = out(_) y, x = in(_) read::<f32>(x), options(pure, nomem));
    y
}

/// Rounds four values to E4M3, in one word. It needs Ada or Hopper.
#[cube]
pub fn pack_fp8(a: f32, b: f32, c: f32, d: f32) -> u32 {
    let word: u32;
    gpu_asm!("{{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, {b}, {a}; cvt.rn.satfinite.e4m3x2.f32 high, {d}, {c}; mov.b32 {word}, {{low, high}}; }}",
        word = out(_) word, a = in(_) read::<f32>(a), b = in(_) read::<f32>(b), c = in(_) read::<f32>(c),
        d = in(_) read::<f32>(d), options(pure, nomem));
    word
}

/// Asks the L2 cache for the element `at`, whose size is `bytes`.
#[cube]
pub fn prefetch<T: CubePrimitive>(buffer: &[T], at: usize, #[comptime] bytes: usize) {
    // SAFETY: only the address is taken, and a prefetch never faults.
    let pointer = unsafe { buffer.as_ptr_unchecked() };
    let offset = u64::cast_from(at) * comptime!(bytes as u64);
    gpu_asm!("{{ .reg .u64 address; add.u64 address, {pointer}, {offset}; prefetch.L2 [address]; }}",
        pointer = in(_) pointer, offset = in(_) read::<u64>(offset));
}

//! Inline PTX that Ampere and later share, one instruction a function.
//!
//! `gpu_asm!` has no operand that is both read and written, so tensor-core operands live in PTX
//! registers that a kernel declares by name. Addresses are plain numbers: 32 bits in shared memory
//! and 64 in global memory.

use cubecl::prelude::*;
pub use dsv_compute::ptx::{exp2, log2, read, reciprocal};

pub type Words = Vector<u32, Const<4>>;
pub type Pair = Vector<f32, Const<2>>;

/// A named array of 32-bit registers.
#[derive(Clone, Copy, Debug)]
pub struct Registers {
    pub name: &'static str,
    pub len: usize,
}

impl Registers {
    /// `count` registers from `first` on, as a PTX vector.
    pub fn list(self, first: usize, count: usize) -> String {
        let names: Vec<String> = (first..first + count).map(|i| self.at(i)).collect();
        format!("{{{}}}", names.join(", "))
    }

    pub fn at(self, index: usize) -> String {
        assert!(index < self.len, "{self:?} has no register {index}");
        format!("{}_{index}", self.name)
    }
}

#[cube]
pub fn declare(#[comptime] registers: Registers) {
    let (name, len) = comptime!((registers.name, registers.len));
    gpu_asm!(".reg .b32 {name}_<{len}>;", options(nomem));
}

#[cube]
pub fn get(#[comptime] registers: Registers, #[comptime] index: usize) -> f32 {
    let register = comptime!(registers.at(index));
    let value: f32;
    gpu_asm!("mov.b32 {value}, {register};", value = out(_) value, options(nomem));
    value
}

#[cube]
pub fn set(#[comptime] registers: Registers, #[comptime] index: usize, value: f32) {
    let register = comptime!(registers.at(index));
    gpu_asm!("mov.b32 {register}, {value};", value = in(_) read::<f32>(value), options(nomem));
}

/// Rounds two values to bf16, in one word.
#[cube]
pub fn pack(low: f32, high: f32) -> u32 {
    let word: u32;
    gpu_asm!("cvt.rn.bf16x2.f32 {word}, {high}, {low};",
        word = out(_) word, high = in(_) read::<f32>(high), low = in(_) read::<f32>(low), options(pure, nomem));
    word
}

/// The nearest i32, as a word.
#[cube]
pub fn nearest_integer(x: f32) -> u32 {
    let word: u32;
    gpu_asm!("cvt.rni.s32.f32 {word}, {x};", word = out(_) word, x = in(_) read::<f32>(x), options(pure, nomem));
    word
}

/// The lane's number, read anew. What a job's start or end derives from it is then computed on the
/// spot, and holds no register through the main loop.
#[cube]
pub fn fresh_lane() -> u32 {
    let lane: u32;
    gpu_asm!("mov.u32 {lane}, %%laneid;", lane = out(_) lane, options(nomem));
    lane
}

/// The value of the `index`-th among this lane's run of eight lanes.
#[cube]
pub fn shuffle_in_eights(value: u32, #[comptime] index: u32) -> u32 {
    let other: u32;
    gpu_asm!("shfl.sync.idx.b32 {other}, {value}, {index}, 0x181f, 0xffffffff;",
        other = out(_) other, value = in(_) read::<u32>(value), options(nomem));
    other
}

/// The value that another lane of the plane holds: `mode` is `idx` for the lane `lane`, or `bfly`
/// for the lane whose number differs in the bits `lane`.
#[cube]
pub fn shuffle<T: CubePrimitive>(value: T, lane: u32, #[comptime] mode: &'static str) -> T {
    let other: T;
    gpu_asm!("shfl.sync.{mode}.b32 {other}, {value}, {lane}, 31, 0xffffffff;",
        other = out(_) other, value = in(_) read::<T>(value), lane = in(_) read::<u32>(lane), options(nomem));
    other
}

#[cube]
pub fn global_address(buffer: &[u32]) -> u64 {
    // SAFETY: only the address is taken.
    let pointer = unsafe { buffer.as_ptr_unchecked() };
    let address: u64;
    gpu_asm!("cvta.to.global.u64 {address}, {pointer};", address = out(_) address, pointer = in(_) pointer);
    address
}

/// Reserves shared memory, aligned for swizzled tiles, and returns its address.
#[cube]
pub fn reserve_shared(#[comptime] bytes: u32) -> u32 {
    let memory = Shared::<[u32]>::new_aligned_slice(comptime!(bytes as usize / 4), 1024usize);
    // SAFETY: only the address is taken.
    let pointer = unsafe { memory.as_ptr_unchecked() };
    let address: u32;
    gpu_asm!("{{ .reg .u64 wide; cvta.to.shared.u64 wide, {pointer}; cvt.u32.u64 {address}, wide; }}",
        address = out(_) address, pointer = in(_) pointer);
    address
}

#[cube]
pub fn load_shared_pair(address: u32) -> Pair {
    let pair: Pair;
    gpu_asm!("ld.shared.v2.f32 {pair}, [{address}];", pair = out(_) pair, address = in(_) read::<u32>(address));
    pair
}

#[cube]
pub fn load_shared_word(address: u32) -> u32 {
    let word: u32;
    gpu_asm!("ld.shared.b32 {word}, [{address}];", word = out(_) word, address = in(_) read::<u32>(address));
    word
}

#[cube]
pub fn store_shared<T: CubePrimitive>(address: u32, value: T) {
    gpu_asm!("st.shared.b32 [{address}], {value};", address = in(_) read::<u32>(address), value = in(_) read::<T>(value));
}

#[cube]
pub fn load_shared_words(address: u32) -> Words {
    let words: Words;
    gpu_asm!("ld.shared.v4.b32 {words}, [{address}];", words = out(_) words, address = in(_) read::<u32>(address));
    words
}

#[cube]
pub fn store_shared_words(address: u32, words: Words) {
    gpu_asm!("st.shared.v4.b32 [{address}], {words};", address = in(_) read::<u32>(address), words = in(_) read::<Words>(words));
}

#[cube]
pub fn load_shared_byte(address: u32) -> u32 {
    let byte: u32;
    gpu_asm!("ld.shared.u8 {byte}, [{address}];", byte = out(_) byte, address = in(_) read::<u32>(address));
    byte
}

#[cube]
pub fn store_shared_byte(address: u32, byte: u32) {
    gpu_asm!("st.shared.u8 [{address}], {byte};", address = in(_) read::<u32>(address), byte = in(_) read::<u32>(byte));
}

/// Adds 1 atomically, if `wanted`. Lanes that name the same word cost one access together.
#[cube]
pub fn count_in_shared(address: u32, wanted: bool) {
    let flag = u32::cast_from(wanted);
    gpu_asm!("{{ .reg .pred wanted; setp.ne.u32 wanted, {flag}, 0; @wanted red.shared.add.u32 [{address}], 1; }}",
        address = in(_) read::<u32>(address), flag = in(_) read::<u32>(flag));
}

#[cube]
pub fn store_global(address: u64, words: Words) {
    gpu_asm!("st.global.v4.b32 [{address}], {words};", address = in(_) read::<u64>(address), words = in(_) read::<Words>(words));
}

/// Adds four f32 values atomically; from Hopper on, `at_once`, in one instruction.
#[cube]
pub fn add_global(address: u64, values: Vector<f32, Const<4>>, #[comptime] at_once: bool) {
    if at_once {
        gpu_asm!("red.global.add.v4.f32 [{address}], {values};", address = in(_) read::<u64>(address), values = in(_) read::<Vector<f32, Const<4>>>(values));
    } else {
        #[unroll]
        for i in 0..4usize {
            let offset = comptime!(4 * i);
            let value = values.extract(i);
            gpu_asm!("red.global.add.f32 [{address}+{offset}], {value};", address = in(_) read::<u64>(address), value = in(_) read::<f32>(value));
        }
    }
}

/// Starts a copy of 16 bytes to shared memory, or of zeros when the source is not `present`.
#[cube]
pub fn copy_async(target: u32, source: u64, present: bool) {
    let bytes = select(present, 16u32, 0u32);
    gpu_asm!("cp.async.cg.shared.global [{target}], [{source}], 16, {bytes};",
        target = in(_) read::<u32>(target), source = in(_) read::<u64>(source), bytes = in(_) read::<u32>(bytes));
}

/// Waits for all of this unit's [`copy_async`] calls.
#[cube]
pub fn await_copies() {
    gpu_asm!("cp.async.wait_all;");
}

/// Loads four 8 x 8 bf16 matrices; each eight lanes give the addresses of one's rows.
#[cube]
pub fn load_matrices(
    #[comptime] target: Registers,
    #[comptime] first: usize,
    address: u32,
    #[comptime] transposed: bool,
) {
    let (list, mode) = comptime!((
        target.list(first, 4),
        if transposed { ".trans" } else { "" }
    ));
    gpu_asm!("ldmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 {list}, [{address}];", address = in(_) read::<u32>(address));
}

/// `sum[16 x 8] += a[16 x 16] · b[16 x 8]`; each operand is a list of registers.
#[cube]
pub fn mma(#[comptime] sum: String, #[comptime] a: String, #[comptime] b: String) {
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sum}, {a}, {b}, {sum};",
        options(nomem)
    );
}

/// `a[16 x 16] · b[16 x 8]` on ordinary values.
#[cube]
pub fn mma_values(a: Words, b: Vector<u32, Const<2>>) -> Vector<f32, Const<4>> {
    let product: Vector<f32, Const<4>>;
    gpu_asm!("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {product}, {a}, {b}, {{0f00000000, 0f00000000, 0f00000000, 0f00000000}};",
        product = out(_) product, a = in(_) read::<Words>(a), b = in(_) read::<Vector<u32, Const<2>>>(b), options(nomem));
    product
}

/// `a[16 x 16] · b[16 x 8] + c` on ordinary values.
#[cube]
pub fn mma_add_values(
    a: Words,
    b: Vector<u32, Const<2>>,
    c: Vector<f32, Const<4>>,
) -> Vector<f32, Const<4>> {
    let sum: Vector<f32, Const<4>>;
    gpu_asm!("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {sum}, {a}, {b}, {c};",
        sum = out(_) sum, a = in(_) read::<Words>(a), b = in(_) read::<Vector<u32, Const<2>>>(b),
        c = in(_) read::<Vector<f32, Const<4>>>(c), options(nomem));
    sum
}

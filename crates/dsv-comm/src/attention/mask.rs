//! Masks of units of keys, as they travel.

use dsv_kernels::Selection;

use crate::{Error, Group};

/// The units that each head wants. The wait for them is counted in `group`.
pub(crate) fn read_unions(selection: &Selection, group: &Group) -> Result<Vec<Vec<bool>>, Error> {
    group.counted().host_waits += 1;
    Ok(selection.unions()?)
}

/// Eight flags to a byte.
pub(crate) fn pack(flags: &[bool]) -> Vec<u8> {
    let byte = |flags: &[bool]| {
        flags
            .iter()
            .rfold(0, |byte, &flag| byte << 1 | u8::from(flag))
    };
    flags.chunks(8).map(byte).collect()
}

/// The `len` flags that `peer` packed.
pub(crate) fn unpack(bytes: &[u8], len: usize, peer: usize) -> Result<Vec<bool>, Error> {
    if bytes.len() != len.div_ceil(8) {
        return Err(Error::Invalid(format!(
            "the mask from peer {peer} is not for {len} units of keys; the ranks' sizes differ"
        )));
    }
    Ok((0..len)
        .map(|at| bytes[at / 8] >> (at % 8) & 1 == 1)
        .collect())
}

use crate::KernelPath;

/// Why an operation refused its arguments.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is outside its range.
    #[error("{0}")]
    Setting(String),
    /// Tensors or a selection do not fit together.
    #[error("{0}")]
    Shape(String),
    /// A size is past what the kernels can index.
    #[error("{what} is {size}, and the kernels' limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// What was counted.
        what: &'static str,
        /// Its size.
        size: u64,
        /// The largest size that works.
        limit: u64,
    },
    /// The request is valid, but this device cannot run that path.
    #[error("this device cannot run the kernel path \"{0}\"")]
    Unavailable(KernelPath),
    /// A result could not be read back.
    #[error("the device failed: {0}")]
    Device(String),
}

impl Error {
    pub(crate) fn at_most(what: &'static str, size: usize, limit: u64) -> Result<(), Self> {
        let size = size as u64;
        if size > limit {
            return Err(Self::TooLarge { what, size, limit });
        }
        Ok(())
    }
}

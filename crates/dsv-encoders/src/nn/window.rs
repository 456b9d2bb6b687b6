//! Where a convolution's windows lie.

#[derive(Clone, Copy, Debug)]
pub(crate) struct Window {
    /// The frames that one covers, and the step to the next one's first frame.
    pub span: usize,
    pub frame_stride: usize,
    pub side: usize,
    pub stride: usize,
    /// Zeros before and after each row and column.
    pub padding: (usize, usize),
    /// Whether each pixel is first repeated twice down and across.
    pub upsampled: bool,
}

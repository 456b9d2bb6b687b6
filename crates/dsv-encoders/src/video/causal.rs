//! Layers that look back in time. Each keeps the frames that the clip's next piece needs, so a clip
//! gives the same result however it is cut.

use std::collections::VecDeque;

use burn::tensor::Tensor;

use crate::nn::{Conv, join_frames, scaled_copy};

/// A convolution sees a frame and the two before it.
const SPAN: usize = 3;

/// What each temporal layer has kept, in the order in which they run.
#[derive(Default)]
pub(super) struct History {
    kept: VecDeque<Tensor<4>>,
    /// Whether the clip's first piece is done.
    pub started: bool,
}

impl History {
    fn recall(&mut self) -> Option<Tensor<4>> {
        self.started.then(|| self.kept.pop_front()).flatten()
    }

    fn keep_last(&mut self, x: &Tensor<4>, frames: usize) {
        // A view would keep all of `x` alive.
        let last = x.clone().narrow(0, x.dims()[0] - frames, frames);
        self.kept.push_back(scaled_copy(last, 1.0));
    }
}

/// Each holds a convolution over three frames.
pub(super) enum Temporal {
    /// A frame for each frame, with zeros before the clip.
    Causal(Conv),
    /// Passes the clip's first frame on, and gives one for every two after it.
    Halve(Conv),
    /// Passes the clip's first frame on, and gives two for every one after it.
    Double(Conv),
}

impl Temporal {
    pub fn conv(&self) -> &Conv {
        let (Self::Causal(conv) | Self::Halve(conv) | Self::Double(conv)) = self;
        conv
    }

    pub fn forward(&self, x: Tensor<4>, history: &mut History) -> Tensor<4> {
        let [frames, channels, height, width] = x.dims();
        let first = !history.started;
        let past = history.recall();
        let passed = usize::from(first && !matches!(self, Self::Causal(_)));
        let head = (passed == 1).then(|| x.clone().narrow(0, 0, 1));
        let rest = (frames > passed).then(|| x.clone().narrow(0, passed, frames - passed));
        let past = past.unwrap_or_else(|| match self {
            Self::Halve(_) => x.clone().narrow(0, 0, 1),
            _ => join_frames(vec![scaled_copy(x.clone().narrow(0, 0, 1), 0.0); SPAN - 1]),
        });
        drop(x);
        let needed = past.dims()[0];
        let all = join_frames([past].into_iter().chain(rest).collect());
        history.keep_last(&all, needed);
        let made = (frames > passed).then(|| match self {
            Self::Double(conv) => {
                conv.forward(all)
                    .reshape([2 * (frames - passed), channels, height, width])
            }
            _ => self.conv().forward(all),
        });
        join_frames(head.into_iter().chain(made).collect())
    }
}

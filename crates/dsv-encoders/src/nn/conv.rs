//! Convolution over pictures, or over runs of frames. It is Burn's, unless a GPU has this crate's kernels.

use burn::tensor::module::{conv2d, interpolate};
use burn::tensor::ops::{ConvOptions, InterpolateMode, InterpolateOptions};
use burn::tensor::{Tensor, s};

#[cfg(feature = "kernels")]
use super::kernels::Taps;
use super::window::Window;
use super::{Loader, join, working_values};
use crate::Error;

pub(crate) struct Conv {
    kernel: Kernel,
    window: Window,
}

#[allow(clippy::large_enum_variant, reason = "a model has under a hundred")]
enum Kernel {
    /// `[outputs, inputs x frames, side, side]`, and any bias.
    Burn(Tensor<4>, Option<Tensor<1>>),
    #[cfg(feature = "kernels")]
    Gpu(Taps),
}

impl Conv {
    /// Keeps the picture's size. `stored` is `[outputs, inputs]` for a linear layer, or
    /// `[outputs, inputs, side, side]`, or `[outputs, inputs, frames, side, side]`.
    pub fn new(from: &Loader, stored: &[usize]) -> Result<Self, Error> {
        Self::load(from, stored, true)
    }

    pub fn unbiased(from: &Loader, stored: &[usize]) -> Result<Self, Error> {
        Self::load(from, stored, false)
    }

    fn load(from: &Loader, stored: &[usize], biased: bool) -> Result<Self, Error> {
        let (span, side) = match *stored {
            [_, _, span, side, _] => (span, side),
            [_, _, side, _] => (1, side),
            _ => (1, 1),
        };
        let window = Window {
            span,
            frame_stride: 1,
            side,
            stride: 1,
            padding: (side / 2, side / 2),
            upsampled: false,
        };
        let outputs = stored[0];
        let kernel = match from.gpu() {
            #[cfg(feature = "kernels")]
            Some(place) => {
                let bias = match biased {
                    true => from.values("bias", &[outputs])?,
                    false => vec![0.0; outputs],
                };
                let weight = from.values("weight", stored)?;
                Kernel::Gpu(Taps::new(&weight, bias, window, place))
            }
            _ => {
                let shape = [outputs, stored[1] * span, side, side];
                let weight = from.tensor("weight", stored, shape)?;
                let bias = biased.then(|| from.tensor("bias", &[outputs], [outputs]));
                Kernel::Burn(weight, bias.transpose()?)
            }
        };
        Ok(Self { kernel, window })
    }

    pub fn strided(mut self, stride: usize, padding: (usize, usize)) -> Self {
        (self.window.stride, self.window.padding) = (stride, padding);
        self
    }

    /// Takes only every `stride`th run of frames.
    pub fn frame_strided(mut self, stride: usize) -> Self {
        self.window.frame_stride = stride;
        self
    }

    /// First repeats each pixel twice down and across.
    pub fn upsampled(mut self) -> Self {
        self.window.upsampled = true;
        self
    }

    /// The pixels of its input that it sees to either side, and those between two of its output.
    pub fn reach(&self) -> [f32; 2] {
        let window = self.window;
        let before = window.padding.0;
        let scale = if window.upsampled { 0.5 } else { 1.0 };
        [before.max(window.side - 1 - before), window.stride].map(|it| it as f32 * scale)
    }

    /// Takes `[frames, inputs, height, width]`.
    pub fn forward(&self, mut x: Tensor<4>) -> Tensor<4> {
        let (window, budget) = (self.window, working_values(&x.device()));
        let (weight, bias) = match &self.kernel {
            #[cfg(feature = "kernels")]
            Kernel::Gpu(taps) => return taps.convolve(x, window, budget),
            Kernel::Burn(weight, bias) => (weight, bias),
        };
        if window.upsampled {
            let [_, _, height, width] = x.dims();
            let nearest = InterpolateOptions::new(InterpolateMode::Nearest);
            x = interpolate(x, nearest.with_output_size([2 * height, 2 * width]));
        }
        let convolve = |x| {
            let options =
                ConvOptions::new_with_padding([window.stride; 2], [window.padding; 2], [1; 2], 1);
            conv2d(x, weight.clone(), bias.clone(), options)
        };
        if window.span == 1 {
            return convolve(x);
        }
        // A run's frames become further channels.
        let (span, stride) = (window.span, window.frame_stride);
        let [frames, channels, height, width] = x.dims();
        let at_once = (budget / (span * channels * height * width)).max(1);
        let starts: Vec<_> = (0..=frames - span).step_by(stride).collect();
        let x = x.reshape([frames, channels, 1, height * width]);
        let outputs = starts.chunks(at_once).map(|starts| {
            let tap = |at: usize| {
                let first = starts[0] + at;
                let last = starts[starts.len() - 1] + at;
                x.clone().slice_dim(0, s![first..=last; stride as isize])
            };
            let runs = Tensor::cat((0..span).map(tap).collect(), 2);
            convolve(runs.reshape([starts.len(), channels * span, height, width]))
        });
        join(outputs.collect(), 0)
    }
}

#[cfg(all(test, feature = "kernels"))]
mod tests {
    use burn::tensor::{DType, Device};
    use dsv_random::Key;

    use super::*;
    use crate::devices;
    use crate::nn::{download, upload};

    fn random(shape: &[usize]) -> Vec<f32> {
        let count = shape.iter().product::<usize>() as u64;
        Vec::from_iter((0..count).map(|at| Key::new(count, "values").normal(at)))
    }

    #[test]
    fn a_gpus_bands_of_any_size_agree_with_burn_on_the_cpu() {
        let cpu = Device::flex();
        let mut places = Vec::from_iter(devices::wgpu().map(|it| (it, DType::F32, 1e-5)));
        if let Some(cuda) = devices::cuda() {
            places.extend([(cuda.clone(), DType::F32, 1e-5), (cuda, DType::BF16, 2e-2)]);
        }
        for ([inputs, outputs], [span, frame_stride, side, stride], padding, upsampled) in [
            ([3, 5], [1, 1, 3, 1], (1, 1), false),
            ([8, 16], [3, 1, 3, 1], (1, 1), false),
            ([16, 3], [1, 1, 3, 2], (1, 1), false),
            ([8, 8], [1, 1, 3, 2], (0, 1), false),
            ([8, 8], [3, 2, 1, 1], (0, 0), false),
            ([16, 8], [1, 1, 3, 1], (1, 1), true),
            ([3, 8], [1, 1, 4, 4], (0, 0), false),
        ] {
            let window = Window {
                span,
                frame_stride,
                side,
                stride,
                padding,
                upsampled,
            };
            let (shape, size) = ([outputs, inputs * span, side, side], [5, inputs, 10, 6]);
            let bias = upload(random(&[outputs]), [outputs], &cpu);
            let kernel = Kernel::Burn(upload(random(&shape), shape, &cpu), Some(bias));
            let expected = Conv { kernel, window }.forward(upload(random(&size), size, &cpu));
            let largest = expected.clone().abs().max().into_scalar::<f32>();
            for (device, dtype, tolerance) in &places {
                let place = (device, *dtype);
                let taps = Taps::new(&random(&shape), random(&[outputs]), window, place);
                for budget in [1, 3500, 1 << 20] {
                    let found = taps.convolve(upload(random(&size), size, device), window, budget);
                    let shape = found.dims();
                    let found = upload(download(found).unwrap(), shape, &cpu);
                    let error = (found - expected.clone()).abs().max().into_scalar::<f32>();
                    assert!(error < tolerance * largest, "{window:?}, {budget}: {error}");
                }
            }
        }
    }
}

//! Layer norm with modulation, and RMS norm with rotation and the split into heads: one kernel.

mod kernels;

use burn::tensor::DType;
use burn_cubecl::CubeDevice;
use burn_cubecl::tensor::CubeTensor;
use cubecl::prelude::*;
use dsv_compute::launch::{CUBE, buffer, empty, launch, len, with_float};

use super::lists::team;
use super::sums::totals;
use kernels::{Form, ParametersLaunch, norm_gradients, normalise};

/// The tensors of one norm. Where there is no rotation, the scale stands in for its table, unread.
pub struct Norm<'a> {
    x: &'a CubeTensor,
    scale: &'a CubeTensor,
    shift: &'a CubeTensor,
    table: &'a CubeTensor,
    /// What is added to the scale.
    offset: f32,
    form: Form,
}

impl<'a> Norm<'a> {
    pub fn layer(
        x: &'a CubeTensor,
        scale: &'a CubeTensor,
        shift: &'a CubeTensor,
        offset: f32,
    ) -> Self {
        let mut norm = Self::heads(x, shift, scale, 1, None);
        norm.form.centred = true;
        norm.offset = offset;
        norm
    }

    pub fn heads(
        x: &'a CubeTensor,
        bias: &'a CubeTensor,
        scale: &'a CubeTensor,
        heads: usize,
        table: Option<&'a CubeTensor>,
    ) -> Self {
        let quads = x.meta.shape()[2] / 4;
        let units = CUBE as usize / if quads <= 512 { 2 } else { 1 };
        let form = Form {
            quads,
            head_quads: quads / heads,
            units,
            held: quads.div_ceil(units),
            centred: false,
            rotated: table.is_some(),
            cuda: matches!(x.device, CubeDevice::Cuda(_)),
            quad_bytes: 4 * x.dtype.size(),
        };
        Self {
            x,
            scale,
            shift: bias,
            table: table.unwrap_or(scale),
            offset: 0.0,
            form,
        }
    }

    fn parameters(&self) -> ParametersLaunch {
        let [scale, shift, table] = [self.scale, self.shift, self.table].map(buffer);
        let quads = self.form.quads;
        let tokens = self.x.meta.shape()[1];
        let stride = usize::from(len(self.scale) > 4 * quads) * quads;
        ParametersLaunch::new(
            scale,
            shift,
            table,
            stride as u32,
            tokens as u32,
            self.offset,
        )
    }

    /// The cubes that share one batch item, and the launch grid.
    fn grid(&self) -> (usize, CubeCount) {
        let [batch, tokens, _] = self.x.meta.shape().dims();
        let cubes = team(&self.x.client, tokens.div_ceil(4), batch);
        (cubes, CubeCount::Static(cubes as u32, batch as u32, 1))
    }

    pub fn forward(&self) -> CubeTensor {
        let (x, form) = (self.x, self.form);
        let shape @ [batch, tokens, width] = x.meta.shape().dims();
        let head_dim = 4 * form.head_quads;
        let out = match form.centred {
            true => empty(x, shape, x.dtype),
            false => empty(x, [batch, width / head_dim, tokens, head_dim], x.dtype),
        };
        with_float!(F of x, launch!(
            normalise::<F>,
            &x.client,
            self.grid().1,
            form.units as u32,
            buffer(x),
            self.parameters(),
            buffer(&out),
            form
        ));
        out
    }

    /// The gradient of `x` with any `addend`, and with `sums` those of the scale and the shift.
    pub fn backward(
        &self,
        d_output: &CubeTensor,
        addend: Option<&CubeTensor>,
        sums: bool,
    ) -> [Option<CubeTensor>; 3] {
        let x = self.x;
        let (cubes, grid) = self.grid();
        let shape @ [batch, _, width] = x.meta.shape().dims();
        let dx = empty(x, shape, x.dtype);
        let partial = empty(x, [2 * batch, cubes, width], DType::F32);
        with_float!(F of x, launch!(
            norm_gradients::<F>,
            &x.client,
            grid,
            self.form.units as u32,
            buffer(x),
            self.parameters(),
            buffer(d_output),
            buffer(addend.unwrap_or(x)),
            buffer(&dx),
            buffer(&partial),
            self.form,
            addend.is_some()
        ));
        let totals = sums.then(|| totals(&partial, &[self.scale, self.shift]));
        let mut totals = totals.into_iter().flatten();
        [Some(dx), totals.next(), totals.next()]
    }
}

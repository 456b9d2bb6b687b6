//! The layers as functions of Burn's tensors. Each checks its shapes and picks the fused or the plain form.

use burn::backend::DispatchTensor;
use burn::tensor::{DType, Tensor};
use dsv_compute::{INDEX_LIMIT, lies_by_token};

use crate::gpu::fp8::ROW_MULTIPLE;
use crate::layer::Layer;
use crate::node::apply;
use crate::path::{fused, has_fp8, on_gpu};
use crate::plain;
use crate::rotation::Rotation;

/// A norm holds a token in registers.
const NORM_WIDTH_LIMIT: usize = 8192;

/// A linear layer's result, `[batch, tokens, width]`. On a GPU its bias is still to be added: the
/// layer that reads it does that, and sums the bias's gradient, in the pass that it makes anyway.
#[derive(Clone, Debug)]
pub struct Projected {
    product: Tensor<3>,
    bias: Option<Tensor<1>>,
}

impl From<Tensor<3>> for Projected {
    fn from(product: Tensor<3>) -> Self {
        let bias = None;
        Self { product, bias }
    }
}

impl Projected {
    /// The result with its bias.
    pub fn finish(self) -> Tensor<3> {
        if self.bias.is_none() {
            return self.product;
        }
        let [one_head] = self.apply::<4>(Layer::SplitHeads { heads: 1 }, None, []);
        one_head.squeeze_dim(1)
    }

    /// Runs `layer` on any `first` input, the product, the `others` and on a GPU the bias.
    fn apply<const D: usize>(
        self,
        layer: Layer,
        first: Option<Tensor<3>>,
        others: impl IntoIterator<Item = DispatchTensor>,
    ) -> [Tensor<D>; 1] {
        let Self { product, bias } = self;
        let zeros = || Tensor::zeros([product.dims()[2]], &product.device());
        let bias = bias.or_else(|| on_gpu(&product).then(zeros));
        let activations = first.into_iter().chain([product]);
        let inputs = activations.map(Tensor::into_dispatch).chain(others);
        apply(layer, inputs.chain(bias.map(parameter)).collect())
    }
}

fn parameter<const D: usize>(tensor: Tensor<D>) -> DispatchTensor {
    tensor.cast(DType::F32).into_dispatch()
}

#[track_caller]
fn assert_per_item(x: &Tensor<3>, values: &Tensor<3>) {
    let ([batch, _, width], found) = (x.dims(), values.dims());
    assert!(
        found == [batch, 1, width] || found == [1, 1, width],
        "{found:?} is not one row, or one for each batch item, of {:?}",
        x.dims()
    );
}

#[track_caller]
fn head_dim(x: &Tensor<3>, heads: usize) -> usize {
    let width = x.dims()[2];
    assert!(
        width.is_multiple_of(heads),
        "a width of {width} does not split into {heads} heads"
    );
    width / heads
}

/// `x · weight + bias` for one to three `layers` of one shape, from `[batch, tokens, inputs]`,
/// `[inputs, outputs]` and `[outputs]`. A weight may be bf16; the fused kernels still give it an f32 gradient.
pub fn project<const N: usize>(
    x: Tensor<3>,
    layers: [(Tensor<2>, Tensor<1>); N],
) -> [Projected; N] {
    project_as(Layer::Linear, x, layers)
}

/// [`project`] with its products in FP8, if `x` is bf16, the device [has FP8](has_fp8) and both
/// widths are multiples of 16. Each matrix is E4M3, with one scale.
pub fn project_fp8<const N: usize>(
    x: Tensor<3>,
    layers: [(Tensor<2>, Tensor<1>); N],
) -> [Projected; N] {
    if !takes_fp8(&x, &layers[0].0) {
        return project(x, layers);
    }
    let tracked = x.is_tracked() || layers.iter().any(|(weight, _)| weight.is_tracked());
    project_as(Layer::Fp8Linear { tracked }, x, layers)
}

/// Two [`project_fp8`] with [`gelu`] between them. In FP8 the hidden values and their gradient are
/// rounded as they are computed, which spares two passes over them.
pub fn feed_forward_fp8(x: Tensor<3>, [up, down]: [(Tensor<2>, Tensor<1>); 2]) -> Projected {
    let ([.., inputs], [hidden], [outputs]) = (x.dims(), up.1.dims(), down.1.dims());
    let expected = [[inputs, hidden], [hidden, outputs]];
    assert_eq!([up.0.dims(), down.0.dims()], expected, "the layers' shapes");
    let fits = |weight| takes_fp8(&x, weight);
    if !(fits(&up.0) && fits(&down.0) && multiplies(&x, hidden.max(outputs))) {
        let [y] = project(x, [up]);
        let [y] = project(gelu(y), [down]);
        return y;
    }
    let tracked = x.is_tracked() || up.0.is_tracked() || down.0.is_tracked() || up.1.is_tracked();
    let weights = [up.0, down.0].map(|weight| match weight.dtype() {
        DType::BF16 => weight.into_dispatch(),
        _ => parameter(weight),
    });
    let inputs = [x.into_dispatch()].into_iter().chain(weights);
    let inputs = inputs.chain([parameter(up.1)]).collect();
    let [product] = apply(Layer::Fp8FeedForward { tracked }, inputs);
    let bias = Some(down.1);
    Projected { product, bias }
}

fn takes_fp8(x: &Tensor<3>, weight: &Tensor<2>) -> bool {
    let fits = |side: &usize| side.is_multiple_of(ROW_MULTIPLE);
    weight.dims().iter().all(fits) && x.dtype() == DType::BF16 && has_fp8(&x.device())
}

/// [`project`] for one layer whose weight has `scale · a · b` added to it, as in LoRA. The factors
/// are `[inputs, rank]` and `[rank, outputs]`.
pub fn project_adapted(
    x: Tensor<3>,
    layer: (Tensor<2>, Tensor<1>),
    factors: [Tensor<2>; 2],
    scale: f64,
) -> Projected {
    adapted(x, layer, factors, scale, true)
}

/// The graph of [`project_adapted`], for a result on whose values no gradient depends. A GPU leaves
/// them unwritten, which spares the product.
pub fn trace_adapted(
    x: Tensor<3>,
    layer: (Tensor<2>, Tensor<1>),
    factors: [Tensor<2>; 2],
    scale: f64,
) -> Projected {
    adapted(x, layer, factors, scale, false)
}

fn adapted(
    x: Tensor<3>,
    (weight, bias): (Tensor<2>, Tensor<1>),
    [a, b]: [Tensor<2>; 2],
    scale: f64,
    computed: bool,
) -> Projected {
    let ([.., inputs], [outputs], [_, rank]) = (x.dims(), bias.dims(), a.dims());
    let expected = [[inputs, outputs], [inputs, rank], [rank, outputs]];
    assert_eq!(
        [&weight, &a, &b].map(Tensor::dims),
        expected,
        "a layer's shapes"
    );
    let frozen = !weight.is_tracked() && weight.dtype() == x.dtype();
    if !(frozen && inputs.is_multiple_of(4) && multiplies(&x, outputs)) {
        let merged = weight.cast(a.dtype()) + a.matmul(b).mul_scalar(scale);
        let [y] = project(x, [(merged, bias)]);
        return y;
    }
    let inputs = vec![
        x.into_dispatch(),
        weight.into_dispatch(),
        parameter(a),
        parameter(b),
    ];
    let scale = scale as f32;
    let [product] = apply(Layer::Adapted { scale, computed }, inputs);
    let bias = Some(bias);
    Projected { product, bias }
}

/// Whether the fused layers take the product of `x` to so many `outputs`.
fn multiplies(x: &Tensor<3>, outputs: usize) -> bool {
    let [batch, tokens, _] = x.dims();
    on_gpu(x) && fused(x, outputs) && (batch * tokens * outputs) as u64 / 4 <= INDEX_LIMIT / 2
}

fn project_as<const N: usize>(
    layer: Layer,
    x: Tensor<3>,
    layers: [(Tensor<2>, Tensor<1>); N],
) -> [Projected; N] {
    const { assert!(1 <= N && N <= 3) };
    let [.., inputs] = x.dims();
    let [outputs] = layers[0].1.dims();
    for (weight, bias) in &layers {
        let expected = ([inputs, outputs], [outputs]);
        assert_eq!((weight.dims(), bias.dims()), expected, "a layer's shapes");
    }
    if !multiplies(&x, outputs) {
        return layers.map(|(weight, bias)| plain::linear(x.clone(), weight, bias).into());
    }
    let rounded = layers.iter().all(|(weight, _)| weight.dtype() == x.dtype());
    let dtype = if rounded { x.dtype() } else { DType::F32 };
    let mut inputs = vec![x.into_dispatch()];
    let biases = layers.map(|(weight, bias)| {
        inputs.push(weight.cast(dtype).into_dispatch());
        bias
    });
    let mut biases = biases.into_iter();
    apply(layer, inputs).map(|product| Projected {
        product,
        bias: biases.next(),
    })
}

/// The rows of `[batch, N, width]`, each `[batch, 1, width]`.
pub fn unbind<const N: usize>(table: Tensor<3>) -> [Tensor<3>; N] {
    let [_, rows, width] = table.dims();
    assert_eq!(rows, N, "the table's rows");
    if !(N <= 6 && table.dtype() == DType::F32 && on_gpu(&table) && fused(&table, width)) {
        return std::array::from_fn(|row| table.clone().narrow(1, row, 1));
    }
    apply(Layer::Unbind, vec![table.into_dispatch()])
}

fn norm_inputs(x: &Tensor<3>, scale: &Tensor<3>, shift: &Tensor<3>) -> Option<Vec<DispatchTensor>> {
    assert_per_item(x, scale);
    assert_eq!(shift.dims(), scale.dims(), "the shift's shape");
    let width = x.dims()[2];
    (fused(x, width) && width <= NORM_WIDTH_LIMIT).then(|| {
        let [scale, shift] = [scale, shift].map(|it| parameter(it.clone()));
        vec![x.clone().into_dispatch(), scale, shift]
    })
}

/// Gives each token of `[batch, tokens, width]` mean 0 and variance 1, then `· scale + shift`.
/// Those two are both `[batch, 1, width]` or both `[1, 1, width]`.
pub fn layer_norm(x: Tensor<3>, scale: Tensor<3>, shift: Tensor<3>) -> Tensor<3> {
    let Some(inputs) = norm_inputs(&x, &scale, &shift) else {
        return plain::layer_norm(x, scale, shift);
    };
    let layer = Layer::CentredNorm {
        residual: false,
        offset: 0.0,
    };
    let [normed] = apply(layer, inputs);
    normed
}

/// `x` and its [`layer_norm`]. Give the returned `x` to [`residual`], so that the norm's backward
/// pass adds the two gradients.
pub fn pre_norm(x: Tensor<3>, scale: Tensor<3>, shift: Tensor<3>) -> [Tensor<3>; 2] {
    offset_norm(x, scale, shift, 0.0)
}

/// [`pre_norm`] with `1 + scale` as its scale, as in adaptive layer norm.
pub fn modulated_norm(x: Tensor<3>, scale: Tensor<3>, shift: Tensor<3>) -> [Tensor<3>; 2] {
    offset_norm(x, scale, shift, 1.0)
}

fn offset_norm(x: Tensor<3>, scale: Tensor<3>, shift: Tensor<3>, offset: f32) -> [Tensor<3>; 2] {
    let Some(inputs) = on_gpu(&x)
        .then(|| norm_inputs(&x, &scale, &shift))
        .flatten()
    else {
        return [x.clone(), layer_norm(x, scale + offset, shift)];
    };
    let layer = Layer::CentredNorm {
        residual: true,
        offset,
    };
    let [normed, x] = apply(layer, inputs);
    [x, normed]
}

/// Queries or keys from their projection: divides each token by its root mean square, multiplies by
/// `weight`, rotates, and gives `[batch, heads, tokens, head_dim]`.
pub fn head_norm(
    y: Projected,
    weight: Tensor<1>,
    heads: usize,
    rotation: Option<&Rotation>,
) -> Tensor<4> {
    let [_, tokens, width] = y.product.dims();
    let head_dim = head_dim(&y.product, heads);
    assert_eq!(weight.dims(), [width], "the weight's shape");
    if let Some(rotation) = rotation {
        let expected = [tokens, head_dim];
        assert_eq!(rotation.table.dims(), expected, "the rotation's shape");
    }
    if !fused(&y.product, head_dim) || width > NORM_WIDTH_LIMIT {
        return plain::head_norm(y.finish(), weight.unsqueeze(), heads, rotation);
    }
    let table = rotation.map(|it| parameter(it.table.clone()));
    let others = [parameter(weight)].into_iter().chain(table);
    let [normed] = y.apply(Layer::HeadNorm { heads }, None, others);
    normed
}

/// Values from their projection, as `[batch, heads, tokens, head_dim]`.
pub fn split_heads(y: Projected, heads: usize) -> Tensor<4> {
    let [batch, tokens, _] = y.product.dims();
    let head_dim = head_dim(&y.product, heads);
    if !(on_gpu(&y.product) && fused(&y.product, head_dim)) {
        let by_token = y.finish().reshape([batch, tokens, heads, head_dim]);
        return by_token.swap_dims(1, 2);
    }
    let [split] = y.apply(Layer::SplitHeads { heads }, None, []);
    split
}

/// `[batch, heads, tokens, head_dim]` as `[batch, tokens, width]`.
pub fn merge_heads(x: Tensor<4>) -> Tensor<3> {
    let [batch, heads, tokens, head_dim] = x.dims();
    let [by_token] = match on_gpu(&x) && fused(&x, head_dim) && !lies_by_token(&x) {
        true => apply::<4, 1>(Layer::Transpose, vec![x.into_dispatch()]),
        false => [x.swap_dims(1, 2)],
    };
    by_token.reshape([batch, tokens, heads * head_dim])
}

/// `x + y`, or `x + y · gate` with a gate of `[batch, 1, width]` or `[1, 1, width]`.
pub fn residual(x: Tensor<3>, mut y: Projected, gate: Option<Tensor<3>>) -> Tensor<3> {
    gate.iter().for_each(|gate| assert_per_item(&x, gate));
    assert_eq!(y.product.dims(), x.dims(), "the shapes of the two terms");
    if !(fused(&x, x.dims()[2]) && (gate.is_some() || on_gpu(&x))) {
        return plain::residual(x, y.finish(), gate);
    }
    y.product = y.product.cast(x.dtype());
    let [sum] = y.apply(Layer::Residual, Some(x), gate.map(parameter));
    sum
}

/// GELU's tanh form.
pub fn gelu(y: Projected) -> Tensor<3> {
    if !fused(&y.product, y.product.dims()[2]) {
        return plain::gelu(y.finish());
    }
    let [activated] = y.apply(Layer::Gelu, None, []);
    activated
}

/// One number whose backward pass gives `output` this `gradient`; its value has no meaning. Burn
/// itself starts only from ones, and `(output * gradient).sum()` takes several passes over both.
pub fn with_gradient<const D: usize>(output: Tensor<D>, gradient: Tensor<D>) -> Tensor<1> {
    assert_eq!(gradient.dims(), output.dims(), "the gradient's shape");
    let gradient = gradient.inner().cast(output.dtype());
    if !on_gpu(&output) {
        return (output * gradient).sum().cast(DType::F32);
    }
    let inputs = vec![output.into_dispatch(), gradient.into_dispatch()];
    let [seed] = apply(Layer::Seed, inputs);
    seed
}

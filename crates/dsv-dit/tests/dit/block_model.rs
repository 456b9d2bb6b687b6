//! Guards against another model's gradients going to the wrong parameters, and against a wrong RoPE.

use burn::module::Module;
use burn::nn::{Linear, LinearConfig};
use burn::tensor::{Device, Tensor};
use dsv_dit::{BlockModel, DitConfig, Error, Parameters, Preset, Rope, SelfAttention};

#[derive(Module, Debug)]
struct Chain {
    first: Linear,
    middle: Vec<Linear>,
    last: Linear,
    head_is_first: bool,
}

impl BlockModel for Chain {
    type Embedding = Linear;
    type Block = Linear;
    type Head = Linear;

    const NAME: &'static str = "chain";

    fn skeleton(_: &DitConfig, device: &Device) -> Result<Self, Error> {
        let linear = || LinearConfig::new(4, 4).init(device);
        Ok(Self {
            first: linear(),
            middle: vec![linear()],
            last: linear(),
            head_is_first: false,
        })
    }

    fn parts(&self) -> (&Linear, &[Linear], &Linear) {
        match self.head_is_first {
            true => (&self.last, &self.middle, &self.first),
            false => (&self.first, &self.middle, &self.last),
        }
    }

    fn forward_embedding(
        part: &Linear,
        x: Tensor<3>,
        _: &[f32],
        _: Tensor<3>,
    ) -> (Tensor<3>, Vec<Tensor<3>>) {
        (part.forward(x), Vec::new())
    }

    fn forward_block(
        part: &Linear,
        x: Tensor<3>,
        _: &[Tensor<3>],
        _: &Rope,
        _: &dyn SelfAttention,
    ) -> Result<Tensor<3>, Error> {
        Ok(part.forward(x))
    }

    fn forward_head(part: &Linear, x: Tensor<3>, _: &[Tensor<3>]) -> Tensor<3> {
        part.forward(x)
    }
}

#[test]
fn blocks_are_known_by_their_place_and_parts_out_of_order_are_refused() {
    let config = DitConfig::new(Preset::Tiny, 1, 1);
    let mut model = Chain::skeleton(&config, &Device::flex()).unwrap();
    let weights = model.lazy_weights().unwrap();
    let in_blocks = weights
        .iter()
        .filter(|it| it.in_block())
        .map(|it| it.name());
    assert_eq!(
        Vec::from_iter(in_blocks),
        ["middle.0.weight", "middle.0.bias"]
    );

    model.head_is_first = true;
    let error = model.lazy_weights().err().unwrap();
    assert!(error.to_string().contains("in that order"), "{error}");
}

#[test]
fn rope_turns_each_pair_by_its_own_axis_in_every_head() {
    let device = Device::flex();
    let positions = [[0, 0, 0], [1, 2, 3], [4, 0, 5]];
    // A head of 6 has one pair for each axis, which turns by one radian a token.
    let rotated = Rope::new(&positions, 6, &device).rotate(Tensor::ones([1, 2, 3, 6], &device));
    let rotated: Vec<f32> = rotated.try_into_vec_as().unwrap();
    let angles = positions.as_flattened().iter().map(|&at| at as f32).cycle();
    for (pair, angle) in rotated.chunks(2).zip(angles) {
        let (sin, cos) = angle.sin_cos();
        assert!((pair[0] - (cos - sin)).abs() < 1e-6 && (pair[1] - (cos + sin)).abs() < 1e-6);
    }
}

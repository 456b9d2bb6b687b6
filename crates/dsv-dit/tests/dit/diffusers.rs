//! Guards against any drift from diffusers' model, whose results `fixtures/make_wan.py` recorded.

use burn::module::{Module, ModuleMapper, Param};
use burn::tensor::{DType, Device, Gradients, Tensor, TensorData};
use dsv_dit::{DenseAttention, Dit, DitConfig, Preset, Rope, TokenOrder, flow_loss};
use dsv_layers::LayerPath;
use safetensors::SafeTensors;

use crate::devices;

fn fixture() -> SafeTensors<'static> {
    SafeTensors::deserialize(include_bytes!("../fixtures/wan.safetensors")).unwrap()
}

fn read(name: &str) -> Result<TensorData, String> {
    let view = fixture().tensor(name).map_err(|error| error.to_string())?;
    Ok(TensorData::from_bytes_vec(
        view.data().to_vec(),
        view.shape().to_vec(),
        DType::F32,
    ))
}

fn values(name: &str) -> Vec<f32> {
    read(name).unwrap().try_into_vec_as().unwrap()
}

fn config() -> DitConfig {
    let mut config = DitConfig::new(Preset::Tiny, 3, 10);
    (config.layers, config.heads, config.head_dim, config.ffn_dim) = (2, 2, 16, 24);
    config
}

/// Replaces each parameter by its gradient.
struct ToGradients(Gradients);

impl ModuleMapper for ToGradients {
    fn map_float<const D: usize>(&mut self, param: Param<Tensor<D>>) -> Param<Tensor<D>> {
        param.map(|value| value.grad(&self.0).expect("every parameter has a gradient"))
    }
}

/// Holds the output, the input's gradient and every parameter's to a relative error of `bound`.
fn check(device: &Device, dtype: DType, bound: f32) {
    let model = Dit::load(&config(), device, read).unwrap().train();
    let order = TokenOrder::new([3, 3, 10, 14], 32).unwrap();
    let rope = Rope::new(order.positions(), 16, device);
    let tokens = |name| -> Vec<f32> {
        values(name)
            .chunks(3 * 3 * 10 * 14)
            .flat_map(|latent| order.to_tokens(latent).unwrap())
            .collect()
    };
    let upload = |name| Tensor::from_data(TensorData::new(tokens(name), [2, 105, 12]), device);
    let input = upload("case.latent").autodiff().require_grad();
    let text = Tensor::from_data(read("case.text").unwrap(), device);
    let (given, times) = (input.clone().cast(dtype), values("case.time"));
    let output = model.forward(given, &times, text, &rope, &DenseAttention);
    let output = output.unwrap();
    let gradients = flow_loss(output.clone(), upload("case.target")).backward();

    let compare = |name: &str, found: TensorData, expected: Vec<f32>| {
        let pairs = found.iter::<f32>().zip(&expected);
        let error: f32 = pairs.map(|(a, b)| (a - b).powi(2)).sum();
        let relative = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
        assert!(relative < bound, "{name}: relative error {relative}");
    };
    compare("output", output.into_data(), tokens("case.velocity"));
    let d_input = input.grad(&gradients).unwrap().into_data();
    compare("input", d_input, tokens("case.gradient.latent"));
    for (name, found) in model.map(&mut ToGradients(gradients)).weights().unwrap() {
        compare(&name, found, values(&format!("case.gradient.{name}")));
    }
}

#[test]
fn the_output_and_the_gradients_are_diffusers() {
    check(&Device::flex(), DType::F32, 1e-4);
}

#[test]
fn they_are_with_the_fused_layers_too() {
    devices::wgpu().inspect(|device| {
        assert_eq!(LayerPath::of(device), LayerPath::Fused);
        check(device, DType::F32, 1e-4);
    });
}

#[test]
fn they_are_in_bf16_within_its_rounding() {
    devices::cuda().inspect(|device| check(device, DType::BF16, 0.05));
}

#[test]
fn weights_come_out_as_diffusers_stores_them() {
    let weights = Dit::load(&config(), &Device::flex(), read)
        .unwrap()
        .weights()
        .unwrap();
    assert_eq!(
        weights.len(),
        fixture()
            .names()
            .iter()
            .filter(|name| !name.starts_with("case."))
            .count()
    );
    for (name, data) in weights {
        assert_eq!(data, read(&name).unwrap(), "{name}");
    }
}

#[test]
fn weights_of_another_shape_are_refused_by_name() {
    let mut config = config();
    config.ffn_dim = 48;
    let message = Dit::load(&config, &Device::flex(), read)
        .unwrap_err()
        .to_string();
    assert!(
        message.contains("blocks.0.ffn.net.0.proj.weight") && message.contains("[48, 32]"),
        "{message}"
    );
}

#[test]
fn presets_are_the_size_that_their_names_say() {
    let count = |preset| Dit::parameter_count(&DitConfig::new(preset, 16, 4096)).unwrap();
    // diffusers' count for the same shape.
    assert_eq!(count(Preset::Wan1_3B), 1_418_996_800);
    for (preset, named) in [
        (Preset::Dsv0_8B, 0.8e9),
        (Preset::Dsv2_7B, 2.7e9),
        (Preset::Dsv30B, 30e9),
    ] {
        assert!(
            (count(preset) as f64 / named - 1.0).abs() < 0.05,
            "{preset:?}: {}",
            count(preset)
        );
    }
}

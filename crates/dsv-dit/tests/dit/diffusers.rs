//! Guards against any drift from diffusers' model, whose output `fixtures/make_wan.py` recorded.

use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_dit::{DenseAttention, Dit, DitConfig, Preset, Rope, TokenOrder};
use safetensors::SafeTensors;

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

#[test]
fn the_output_is_diffusers_output() {
    let device = Device::flex();
    let model = Dit::load(&config(), &device, read).unwrap();
    let order = TokenOrder::new([3, 3, 10, 14], 32).unwrap();
    let rope = Rope::new(order.positions(), 16, &device);
    let tokens = |name| -> Vec<f32> {
        values(name)
            .chunks(3 * 3 * 10 * 14)
            .flat_map(|latent| order.to_tokens(latent).unwrap())
            .collect()
    };
    let input = Tensor::from_data(
        TensorData::new(tokens("case.latent"), [2, 105, 12]),
        &device,
    );
    let text = Tensor::from_data(read("case.text").unwrap(), &device);

    let output = model
        .forward(input, &values("case.time"), text, &rope, &DenseAttention)
        .unwrap();
    let (output, expected) = (
        output.try_into_vec_as::<f32>().unwrap(),
        tokens("case.velocity"),
    );
    let error: f32 = output
        .iter()
        .zip(&expected)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    let relative = (error / expected.iter().map(|value| value * value).sum::<f32>()).sqrt();
    assert!(relative < 3e-5, "relative error {relative}");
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

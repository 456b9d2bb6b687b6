//! Guards against a model whose sparse attention never learns.

use burn::module::Module;
use burn::tensor::{Device, Distribution, Tensor};
use dsv_attention::AttentionConfig;
use dsv_dit::{Dit, DitConfig, Preset, Rope, TokenOrder};

#[test]
fn the_predictors_learn_from_a_forward_pass_under_autodiff_and_from_no_other() {
    let (device, config) = (Device::flex(), DitConfig::new(Preset::Tiny, 1, 8));
    let model = Dit::random(&config, 0, &device).unwrap();
    let order = TokenOrder::new([1, 4, 32, 32], 128).unwrap();
    let rope = Rope::new(order.positions(), config.head_dim, &device);
    let attention = AttentionConfig::default();
    let attention = attention.init(config.layers, config.heads, config.head_dim, 0, &device);
    let mut attention = attention.unwrap();

    let runs = [
        (model.clone(), device.clone()),
        (model.train(), device.autodiff()),
    ];
    for ((model, device), learns) in runs.into_iter().zip([false, true]) {
        let before = attention.snapshot().tensors;
        let [tokens, text] = [[1, 1024, 4], [1, 4, 8]]
            .map(|shape| Tensor::random(shape, Distribution::Default, &device));
        model
            .forward(tokens, &[0.5], text, &rope, &attention)
            .unwrap();
        assert_eq!(
            attention.end_step().unwrap().predictor_loss.is_some(),
            learns
        );
        let after = attention.snapshot().tensors;
        assert!(
            before
                .iter()
                .all(|(name, old)| (after[name] != *old) == learns)
        );
    }
}

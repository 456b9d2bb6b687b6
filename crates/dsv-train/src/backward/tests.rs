//! Guards against cutting the graph, or recomputing a block, changing a gradient or a selection.

use std::cell::RefCell;

use burn::tensor::Device;
use dsv_attention::{AttentionConfig, Density, Unit};
use dsv_dit::{DenseAttention, Dit, DitConfig, Preset, TokenOrder};
use dsv_pipeline::WeightSharding;
use dsv_random::Key;

use super::*;
use crate::batch::items;
use crate::device::read;
use crate::devices::{cuda, wgpu};
use crate::parameters::with_values;

const LAYERS: usize = 3;

fn random(key: u64, shape: [usize; 2], batch: usize, device: &Device) -> Tensor<3> {
    let values = (0..batch * shape[0] * shape[1]).map(|at| Key::new(key, "test").normal(at as u64));
    Tensor::from_data(items(values.collect(), shape), device)
}

/// A new output layer or adapter is zero, which would make other gradients zero.
fn shaken(model: Dit) -> Dit {
    let shake = |(at, value): (usize, Tensor<1>)| {
        let shape = value.dims();
        random(at as u64, [1, shape[0]], 1, &value.device()).reshape(shape) * 0.05 + value
    };
    let shaken = values(&model).into_iter().enumerate().map(shake);
    with_values(&model, &Vec::from_iter(shaken))
}

fn problem(latent: [usize; 4], device: &Device) -> (Dit, Rope, Batch) {
    let mut config = DitConfig::new(Preset::Tiny, 3, 8);
    config.layers = LAYERS;
    let order = TokenOrder::new(latent, 32).unwrap();
    let [noisy, velocity] = [1, 2].map(|key| random(key, order.token_shape(), 2, device));
    let batch = Batch {
        noisy,
        velocity,
        times: vec![0.3, 0.8],
        text: random(3, [5, 8], 2, device),
    };
    let model = shaken(Dit::random(&config, 0, device).unwrap());
    let rope = Rope::new(order.positions(), config.head_dim, device);
    (model, rope, batch)
}

fn alone(model: &Dit, device: &Device) -> ShardedModel<Dit> {
    let sharding = WeightSharding::new(DitConfig::new(Preset::Tiny, 1, 1), device, None);
    sharding.unwrap().hold(model.clone())
}

#[test]
fn block_by_block_gives_the_gradients_of_one_whole_graph() {
    compare_with_a_whole_graph(&Device::flex());
}

/// There a block with adapters is recomputed without its last product.
#[test]
fn a_gpu_gives_them_too() {
    for device in wgpu().into_iter().chain(cuda()) {
        compare_with_a_whole_graph(&device);
    }
}

fn compare_with_a_whole_graph(device: &Device) {
    let (full, rope, batch) = problem([3, 3, 6, 10], device);
    let adapted = full.clone().with_lora(2, 4.0, &["attn1", "ffn"], 0);
    let adapted = shaken(adapted.unwrap());
    assert_eq!(values(&adapted).len(), LAYERS * (4 + 2) * 2);

    for model in [full, adapted] {
        let whole = model.clone().train();
        let (noisy, text) = (batch.noisy.clone(), batch.text.clone());
        let output = whole.forward(noisy, &batch.times, text, &rope, &DenseAttention);
        let whole_loss = flow_loss(output.unwrap(), batch.velocity.clone());
        let expected = Trainable::of(&whole).gradients(&mut whole_loss.backward());

        let largest = |tensor: Tensor<1>| read(tensor.abs().max()).unwrap()[0];
        for kept_blocks in 0..=LAYERS {
            let pass = Pass {
                model: &alone(&model, device),
                share: 1.0,
                rope: &rope,
                attention: &DenseAttention,
                again: &DenseAttention,
                kept_blocks,
                offloaded_blocks: 1,
                turn: &|| {},
            };
            let mut sums = Sums::default();
            pass.run(&batch, &mut sums).unwrap();
            let (loss, found) = sums.finish();
            assert!(largest(loss - whole_loss.clone().inner()) < 1e-6);
            assert_eq!(found.len(), expected.len());
            for (at, (found, expected)) in found.into_iter().zip(&expected).enumerate() {
                let gap = largest(found - expected.clone());
                let size = largest(expected.clone());
                assert!(
                    size > 0.0 && gap <= 1e-4 * size,
                    "parameter {at}: {gap} of {size}"
                );
            }
        }
    }
}

/// A block, and its attention's queries, keys and result.
type Call = (usize, [Vec<f32>; 3]);

struct Recorded<'a>(&'a dyn SelfAttention, RefCell<Vec<Call>>);

impl SelfAttention for Recorded<'_> {
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, dsv_dit::Error> {
        let output = self.0.attend(block, q.clone(), k.clone(), v)?;
        let seen = [q, k, output.clone()].map(|tensor| read(tensor).unwrap());
        self.1.borrow_mut().push((block, seen));
        Ok(output)
    }
}

#[test]
fn a_recomputed_block_selects_from_the_same_bits() {
    let (model, rope, batch) = problem([3, 4, 16, 16], &Device::flex());
    let mut config = AttentionConfig::default();
    (config.group, config.unit) = (32, Unit::Tile64);
    (config.dense_steps, config.density) = (Some(0), Some(Density::saturating(0.3)));
    let attention = config.init(LAYERS, 2, 32, 0, &Device::flex()).unwrap();
    let [first, again] = [(); 2].map(|()| Recorded(&attention, RefCell::default()));
    let pass = Pass {
        model: &alone(&model, &Device::flex()),
        share: 1.0,
        rope: &rope,
        attention: &first,
        again: &again,
        kept_blocks: 1,
        offloaded_blocks: 0,
        turn: &|| {},
    };
    pass.run(&batch, &mut Sums::default()).unwrap();

    let [first, again] = [first, again].map(|recorded| recorded.1.into_inner());
    let blocks = |calls: &[Call]| Vec::from_iter(calls.iter().map(|call| call.0));
    assert_eq!(
        (blocks(&first), blocks(&again)),
        (vec![0, 1, 2], vec![1, 0])
    );
    assert!(again.iter().all(|call| *call == first[call.0]));
}

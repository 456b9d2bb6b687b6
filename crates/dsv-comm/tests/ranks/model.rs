//! A small diffusion transformer on several ranks: its loss, every gradient, and a sample.

use burn::module::{Module, ModuleVisitor, Param};
use burn::tensor::{Device, Gradients, Tensor};
use dsv_attention::{AttentionConfig, Density};
use dsv_comm::{Context, ContextConfig, attention};
use dsv_dit::{Dit, DitConfig, Preset, Rope, Sampler, SelfAttention, TokenOrder, flow_loss};
use dsv_planner::{BlockPlan, Layout, Model, Order, Placement, Routing, Strategy};

use crate::attention::patterns;
use crate::{assert_close, normal, on_ranks, pinned, read, rows};

const HEADS: usize = 3;
const TOKENS: usize = 5 * 15 * 15;

struct Through<F>(F);

impl<F> SelfAttention for Through<F>
where
    F: Fn(usize, [Tensor<4>; 3]) -> Result<Tensor<4>, dsv_attention::Error>,
{
    fn attend(
        &self,
        block: usize,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
    ) -> Result<Tensor<4>, dsv_dit::Error> {
        Ok(self.0(block, [q, k, v])?)
    }
}

/// A new model's output layer is zero, which would make every other gradient zero.
fn model() -> Dit {
    let (mut config, device) = (DitConfig::new(Preset::Tiny, 3, 8), Device::flex());
    (config.heads, config.head_dim, config.ffn_dim) = (HEADS, 8, 32);
    let weights = Dit::random(&config, 0, &device).unwrap().weights().unwrap();
    let read = |name: &str| {
        let at = weights.iter().position(|it| it.0 == name).unwrap();
        let data = &weights[at].1;
        let noise = read(normal(at as u64, [data.num_elements()], &device));
        let values = data.iter::<f32>().zip(noise).map(|(a, b)| a + 0.1 * b);
        Ok(burn::tensor::TensorData::new(
            values.collect(),
            data.shape().clone(),
        ))
    };
    Dit::load(&config, &device, read).unwrap()
}

fn order() -> TokenOrder {
    TokenOrder::new([3, 5, 30, 30], 128).unwrap()
}

fn rope(tokens: &[usize]) -> Rope {
    let order = order();
    let positions: Vec<_> = tokens.iter().map(|&at| order.positions()[at]).collect();
    Rope::new(&positions, 8, &Device::flex())
}

struct Collect(Gradients, Vec<Tensor<1>>);

impl ModuleVisitor for Collect {
    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
        self.1
            .push(param.val().grad(&self.0).unwrap().reshape([-1]));
    }
}

/// These tokens' part of the loss, and then of each parameter's gradient.
fn step(tokens: &[usize], attention: &dyn SelfAttention) -> Vec<Tensor<1>> {
    let (model, device) = (model().train(), Device::flex());
    let [noisy, velocity] = [1, 2].map(|it| rows(&normal(it, [1, TOKENS, 12], &device), 1, tokens));
    let text = normal(3, [1, 4, 8], &device).autodiff();
    let output = model.forward(noisy.autodiff(), &[0.4], text, &rope(tokens), attention);
    let loss = flow_loss(output.unwrap(), velocity) * (tokens.len() as f32 / TOKENS as f32);
    let mut found = Collect(loss.backward(), vec![loss.inner()]);
    model.visit(&mut found);
    found.1
}

fn strategies(ranks: usize) -> Vec<Strategy> {
    let mut all = vec![
        Strategy::head_wise(ranks),
        Strategy::sequence_wise(ranks, Routing::Direct),
    ];
    if ranks >= 4 {
        all.push(Strategy::new(
            2,
            ranks / 2,
            Order::HeadsInside,
            Routing::Direct,
        ));
        all.push(Strategy::new(
            2,
            ranks / 2,
            Order::KeysInside,
            Routing::Ring,
        ));
    }
    all
}

#[test]
fn ranks_give_one_ranks_loss_and_gradients() {
    for pattern in [None, patterns()[1]] {
        let selection = pattern.map(|it| pinned(it, [1, HEADS, TOKENS], &Device::flex()));
        let selection = selection.as_ref();
        let alone = Through(|_, [q, k, v]: [_; 3]| dsv_kernels::attention(q, k, v, selection));
        let expected = step(&(0..TOKENS).collect::<Vec<_>>(), &alone);
        for ranks in [2, 3, 4, 8] {
            let placement =
                Placement::new(order().positions(), 128, ranks, Layout::default()).unwrap();
            on_ranks(ranks, |world| {
                for strategy in strategies(ranks) {
                    let plan = BlockPlan::even(strategy, HEADS);
                    let across =
                        Through(|_, it| Ok(attention(&world, &placement, &plan, it, selection)?));
                    let parts = step(&placement.held(world.rank(), 1), &across);
                    for (at, (part, expected)) in parts.into_iter().zip(&expected).enumerate() {
                        let (found, what) =
                            (world.all_reduce(part), format!("{strategy}, tensor {at}"));
                        assert_close(&read(found.unwrap()), &read(expected.clone()), 2e-4, &what);
                    }
                }
            });
        }
    }
}

#[test]
fn ranks_draw_one_ranks_sample() {
    let (order, device, sampler) = (order(), Device::flex(), Sampler::new(2, 2.0, 1.0));
    let text = [4, 5].map(|seed| normal(seed, [1, 4, 8], &device));
    for dense_steps in [1, 0] {
        let mut config = AttentionConfig::default();
        (config.dense_steps, config.density) = (Some(dense_steps), Some(Density::saturating(0.3)));
        let module = || config.init(2, HEADS, 8, 0, &device).unwrap();
        let (alone, whole, all) = (module(), model(), rope(&(0..TOKENS).collect::<Vec<_>>()));
        let velocity = |x, time, text| whole.forward(x, &[time], text, &all, &alone);
        let expected = sampler
            .sample(&order, text.clone(), 9, velocity, |_| ())
            .unwrap();
        for ranks in [2, 3, 4, 8] {
            on_ranks(ranks, |world| {
                for strategy in strategies(ranks).into_iter().map(Some).chain([None]) {
                    let (model, module, mut settings) =
                        (model(), module(), ContextConfig::default());
                    settings.strategy = strategy;
                    let context =
                        Context::new(&world, Model::new(2, HEADS, 8, 32), settings).unwrap();
                    let split = context.split(&module, order.positions(), 1).unwrap();
                    let across =
                        Through(|block, [q, k, v]: [_; 3]| Ok(split.attend(block, q, k, v)?));
                    let (own, rope) = (split.tokens(), rope(&split.tokens()));
                    let velocity = |x, time, text| {
                        let part =
                            model.forward(rows(&x, 1, &own), &[time], text, &rope, &across)?;
                        Ok(split.gather(part).unwrap())
                    };
                    let found = sampler
                        .sample(&order, text.clone(), 9, velocity, |_| ())
                        .unwrap();
                    assert_close(&found, &expected, 1e-4, &format!("{strategy:?}"));
                }
            });
        }
    }
}

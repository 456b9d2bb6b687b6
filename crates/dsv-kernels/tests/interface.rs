//! Guards the public operations: views and other types as inputs, results merged from parts of the
//! keys, and refusals. The kernels' accuracy is the self-check's job.

use burn::tensor::activation::softmax;
use burn::tensor::{DType, Device, Tensor, TensorData};
use dsv_kernels::{
    Attended, Density, Error, KernelPath, Pattern, Selection, Summary, Unit, attention, backward,
    critical_keys, forward, select,
};
use dsv_random::Key;

fn random(seed: u64, shape: [usize; 4]) -> Tensor<4> {
    let values =
        (0..shape.iter().product::<usize>() as u64).map(|i| Key::new(seed, "test").normal(i));
    Tensor::from_data(TensorData::new(values.collect(), shape), &Device::flex())
}

fn gap(a: Tensor<4>, b: Tensor<4>) -> f32 {
    (a.inner().cast(DType::F32) - b.inner())
        .abs()
        .max()
        .into_scalar()
}

fn by_burn(q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Tensor<4> {
    let scale = (q.dims()[3] as f32).sqrt();
    softmax(q.matmul(k.swap_dims(2, 3)) / scale, 3).matmul(v)
}

#[test]
fn views_and_a_shared_input_differentiate_as_burns_own_operations_do() {
    let x = random(0, [2, 150, 3, 24]).autodiff().require_grad();
    let gradient = |attend: &dyn Fn(Tensor<4>, Tensor<4>, Tensor<4>) -> Tensor<4>| {
        let view = x.clone().swap_dims(1, 2);
        let keys = view.clone().narrow(2, 10, 70);
        x.grad(&attend(view, keys.clone(), keys).square().sum().backward())
            .unwrap()
    };
    assert!(
        gap(
            gradient(&|q, k, v| attention(q, k, v, None).unwrap()),
            gradient(&by_burn)
        ) < 1e-3
    );
}

#[test]
fn the_output_keeps_the_inputs_type() {
    let x = random(0, [1, 1, 40, 8]).cast(DType::BF16);
    let output = attention(x.clone(), x.clone(), x.clone(), None).unwrap();
    assert_eq!(output.dtype(), DType::BF16);
    let x = x.cast(DType::F32);
    assert!(gap(output, by_burn(x.clone(), x.clone(), x)) < 0.02);
}

#[test]
fn parts_of_the_keys_merge_by_their_log_sum_exp() {
    let [q, d_output] = [0, 1].map(|seed| random(seed, [1, 2, 100, 16]));
    let [k, v] = [2, 3].map(|seed| random(seed, [1, 2, 300, 16]));
    let parts = [(0, 113), (113, 187)]
        .map(|(first, len)| [&k, &v].map(|x| x.clone().narrow(2, first, len)));
    let [a, b] = parts
        .clone()
        .map(|[k, v]| forward(q.clone(), k, v, None).unwrap());
    let total = (a.log_sum_exp.clone().exp() + b.log_sum_exp.clone().exp()).log();
    let [a, b] =
        [a, b].map(|part| part.output * (part.log_sum_exp - total.clone()).exp().unsqueeze_dim(3));
    let merged = Attended::new(a + b, total);
    let [a, b] = parts
        .map(|[k, v]| backward(q.clone(), k, v, None, merged.clone(), d_output.clone()).unwrap());

    let [q, k, v] = [q, k, v].map(|x| x.autodiff().require_grad());
    let whole = by_burn(q.clone(), k.clone(), v.clone());
    let expected = (whole.clone() * d_output.autodiff()).sum().backward();
    assert!(gap(merged.output, whole) < 1e-5);
    for (input, found) in [
        (q, a.q + b.q),
        (k, Tensor::cat(vec![a.k, b.k], 2)),
        (v, Tensor::cat(vec![a.v, b.v], 2)),
    ] {
        assert!(gap(found, input.grad(&expected).unwrap()) < 1e-5);
    }
}

#[test]
fn a_query_without_keys_has_a_log_sum_exp_of_minus_infinity() {
    let x = random(0, [1, 1, 3, 4]);
    let nothing = Selection::from_lists(
        Pattern::default(),
        [1, 1, 3, 3],
        &x.device(),
        |_, _, _| vec![],
    )
    .unwrap();
    let attended = forward(x.clone(), x.clone(), x, Some(&nothing)).unwrap();
    assert!(
        attended
            .log_sum_exp
            .into_data()
            .iter::<f32>()
            .all(|x| x == f32::NEG_INFINITY)
    );
}

#[test]
fn summaries_average_a_short_last_run() {
    let x = random(0, [1, 2, 21, 6]);
    let expected = Tensor::cat(
        x.clone()
            .split(8, 2)
            .into_iter()
            .map(|run| run.mean_dim(2))
            .collect(),
        2,
    );
    assert!(gap(Summary::means(&x, 8).unwrap().rows(), expected) < 1e-6);
}

#[test]
fn each_mistake_is_named() {
    let (x, pattern, device) = (
        random(0, [1, 2, 256, 8]),
        Pattern::default(),
        Device::flex(),
    );
    let attend = |q: &Tensor<4>, k: &Tensor<4>, selection| {
        attention(q.clone(), k.clone(), k.clone(), selection).map(drop)
    };
    let lists = |sizes, unit| Selection::from_lists(pattern, sizes, &device, |_, _, _| vec![unit]);
    let (short, wide, means) = (
        lists([1, 2, 128, 256], 0).unwrap(),
        random(0, [1, 1, 2, 257]),
        |run| Summary::means(&x, run).unwrap(),
    );
    let mistakes: [(Result<(), Error>, &str); 12] = [
        (
            attend(&x, &random(0, [1, 3, 256, 8]), None),
            "k [1, 3, 256, 8]",
        ),
        (attend(&x, &x, Some(&short)), "[1, 2, 128, 256]"),
        (
            attend(&wide, &wide, None),
            "is 257, and the kernels' limit is 256",
        ),
        (
            KernelPath::Mma
                .attention(x.clone(), x.clone(), x.clone(), None)
                .map(drop),
            "cannot run",
        ),
        (lists([1, 2, 256, 256], 2).map(drop), "only 2 units"),
        (
            lists([1 << 20, 1 << 20, 1, 1], 0).map(drop),
            "limit is 4294967295",
        ),
        (Pattern::new(100, Unit::Key).map(drop), "not 100"),
        (Density::new(f32::NAN).map(drop), "from 0 to 1"),
        (
            select(&means(16), &means(16), pattern, &[Density::FULL]).map(drop),
            "1 budgets were given for 2 heads",
        ),
        (
            select(&means(8), &means(16), pattern, &[Density::FULL; 2]).map(drop),
            "not 16",
        ),
        (
            select(&means(16), &means(48), pattern, &[Density::FULL; 2]).map(drop),
            "runs of 48 keys",
        ),
        (critical_keys(&x, &x, 1.0).map(drop), "at most 0.999"),
    ];
    for (result, expected) in mistakes {
        let message = result.expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

//! Guards against ranks whose predictors learn or select anything but what one rank's would.

use burn::tensor::{Device, Tensor};
use dsv_attention::{
    AttentionConfig, Density, HeadMeasurement, Loss, Mode, SelectorKind, SparseAttention,
    StepReport, Unit,
};
use dsv_comm::{Context, ContextConfig};
use dsv_planner::{Kind, Model, Routing, Strategy, Tensors, predict_traffic};

use crate::{assert_close, normal, on_ranks, positions, read, rows};

const HEADS: usize = 3;
const TOKENS: usize = 2100;
const STEPS: u64 = 4;

/// Two dense steps, then budgets that differ from head to head.
fn config(change: fn(&mut AttentionConfig)) -> AttentionConfig {
    let mut config = AttentionConfig::default();
    (config.dense_steps, config.ramp_steps, config.profile_every) = (Some(2), 1, 2);
    (config.mean_density, config.sparse_below) = (Density::saturating(0.3), Some(Density::FULL));
    (config.predictor.rank, config.predictor.sparse_learn_every) = (4, 1);
    change(&mut config);
    config
}

fn module(config: &AttentionConfig) -> SparseAttention {
    config.init(1, HEADS, 8, 7, &Device::flex()).unwrap()
}

/// Neighbouring tokens are alike, so that some keys matter more than others.
fn batch(step: u64) -> [Tensor<4>; 3] {
    let device = Device::flex();
    let runs: Vec<_> = (0..TOKENS).map(|token| token / 50).collect();
    let common = rows(&normal(step, [2, HEADS, TOKENS / 50, 8], &device), 2, &runs);
    [1, 2, 3].map(|side| common.clone() + normal(10 * step + side, common.dims(), &device) * 0.5)
}

fn numbers(report: StepReport) -> Vec<f32> {
    let measured = [report.predictor_loss, report.recall, report.skill];
    measured
        .into_iter()
        .flatten()
        .chain([report.density])
        .collect()
}

fn leaves(json: &serde_json::Value) -> Vec<f32> {
    match json {
        serde_json::Value::Array(items) => items.iter().flat_map(leaves).collect(),
        serde_json::Value::Object(fields) => fields.values().flat_map(leaves).collect(),
        other => other.as_f64().map(|it| it as f32).into_iter().collect(),
    }
}

/// The profile, and the predictor's weights and moments.
fn state(attention: &SparseAttention) -> Vec<Vec<f32>> {
    let snapshot = attention.snapshot();
    let profile = leaves(&serde_json::to_value(&snapshot.state).unwrap()["schedule"]["profile"]);
    let tensors = snapshot.tensors.into_values().map(|it| it.iter().collect());
    tensors.chain([profile]).collect()
}

fn compare(config: AttentionConfig, runs: &[(usize, usize, Option<Strategy>)]) {
    let (mut alone, mut expected) = (module(&config), Vec::new());
    for step in 0..STEPS {
        let [q, k, v] = batch(step);
        alone.observe(0, &q, &k).unwrap();
        let recall = alone.measure(0, &q, &k).unwrap().recall;
        let output = alone.attend(0, q, k, v).unwrap();
        expected.push((output, recall, alone.end_step().unwrap()));
    }
    assert_eq!(expected[3].2.sparse_blocks, 1);

    for &(ranks, replicas, strategy) in runs {
        let what = format!("{ranks} ranks in {replicas} replicas, {strategy:?}");
        let results = on_ranks(ranks, |world| {
            let (mut attention, mut settings) = (module(&config), ContextConfig::default());
            (settings.replicas, settings.strategy) = (replicas, strategy);
            let context = Context::new(&world, Model::new(1, HEADS, 8, 32), settings).unwrap();
            let (items, mut differing) = (2 / replicas, 0);
            for (step, (output, recall, report)) in (0..).zip(&expected) {
                let split = context
                    .split(&attention, &positions(TOKENS), items)
                    .unwrap();
                let first = context.replica() * items;
                let own = |x: &Tensor<4>| rows(x, 2, &split.tokens()).narrow(0, first, items);
                let [q, k, v] = batch(step).each_ref().map(own);
                split.observe(0, &q, &k).unwrap();
                let heads = split.measure_heads(0, &q, &k, &v).unwrap();
                let measured = HeadMeasurement::mean(&heads).recall;
                assert!(replicas > 1 || (measured - recall).abs() < 1e-3, "{what}");
                let gaps = (split.attend(0, q, k, v).unwrap() - own(output)).abs();
                differing += read(gaps.max_dim(3))
                    .iter()
                    .filter(|&&it| it > 1e-4)
                    .count();
                let found = context.end_step(&mut attention).unwrap();
                assert_eq!(found.stage, report.stage);
                assert_close(&numbers(found), &numbers(*report), 1e-3, &what);
            }
            (differing, state(&attention))
        });
        // A query's output differs only where rounding flipped a near tie in its group's selection.
        let differing: usize = results.iter().map(|it| it.0).sum();
        let sparse_queries = 2 * 2 * HEADS * TOKENS;
        println!("{what}: {differing} of {sparse_queries} queries selected other keys");
        assert!(differing * 50 <= sparse_queries, "{what}");
        assert!(results.iter().all(|it| it.1 == results[0].1), "{what}");
        for (found, expected) in results[0].1.iter().zip(state(&alone)) {
            match config.mode {
                Mode::Dsv => assert_close(found, &expected, 1e-3, &what),
                _ => assert_eq!(*found, expected),
            }
        }
    }
}

fn hybrid(heads: usize, sequence: usize) -> Option<Strategy> {
    Some(Strategy::new(
        heads,
        sequence,
        Default::default(),
        Routing::Direct,
    ))
}

#[test]
fn ranks_learn_and_select_tiles_as_one_does() {
    let planned = [1, 2, 3, 4, 8].map(|ranks| (ranks, 1, None));
    compare(config(|_| ()), &planned);
    let runs = [
        (8, 1, hybrid(8, 1)),
        (8, 1, hybrid(2, 4)),
        (3, 1, hybrid(1, 3)),
    ];
    compare(config(|it| (it.group, it.unit) = (32, Unit::Tile64)), &runs);
}

#[test]
fn replicas_learn_from_the_whole_batch() {
    compare(
        config(|_| ()),
        &[(2, 2, None), (4, 2, None), (6, 2, hybrid(1, 3))],
    );
}

#[test]
fn ranks_follow_the_papers_recipe_as_one_does() {
    let paper =
        config(|it| (it.unit, it.tail, it.predictor.loss) = (Unit::Key, false, Loss::Cosine));
    compare(paper, &[(3, 1, hybrid(1, 3)), (4, 1, hybrid(2, 2))]);
    compare(config(|it| it.unit = Unit::Key), &[(4, 1, None)]);
}

#[test]
fn ranks_pool_and_take_near_tiles_as_one_does() {
    let runs = [(3, 1, hybrid(1, 3)), (4, 1, hybrid(2, 2)), (4, 2, None)];
    compare(
        config(|it| (it.selector, it.near) = (SelectorKind::Pooled, 2)),
        &runs,
    );
    compare(config(|it| it.near = 2), &runs[1..2]);
}

#[test]
fn the_window_is_the_same_on_any_ranks() {
    compare(
        config(|it| it.mode = Mode::Window),
        &[(3, 1, None), (4, 1, hybrid(2, 2))],
    );
}

#[test]
fn ranks_agree_on_a_timed_dispatcher() {
    let config = config(|it| (it.dense_steps, it.sparse_below) = (Some(1), None));
    let states = on_ranks(3, |world| {
        let mut attention = module(&config);
        let context =
            Context::new(&world, Model::new(1, HEADS, 8, 32), Default::default()).unwrap();
        let split = context.split(&attention, &positions(TOKENS), 2).unwrap();
        let [q, k, _] = batch(0).map(|x| rows(&x, 2, &split.tokens()));
        split.observe(0, &q, &k).unwrap();
        context.end_step(&mut attention).unwrap();
        serde_json::to_value(attention.snapshot().state).unwrap()
    });
    assert!(states[0]["schedule"]["calibration"]["limit"].is_number());
    assert!(states.iter().all(|state| *state == states[0]));
}

#[test]
fn the_plan_follows_the_budgets_and_only_summaries_travel_to_select() {
    let config =
        config(|it| (it.dense_steps, it.density) = (Some(1), Some(Density::saturating(0.1))));
    on_ranks(4, |world| {
        let (mut attention, mut settings) = (module(&config), ContextConfig::default());
        // Transfers are so slow here that the fewest bytes win.
        let cluster = "version = 1\ngpu.memory_gib = 8\n\
                       host = { gpus = 4, link = 'pcie', gbytes_per_second = 0.001 }";
        settings.cluster = cluster.parse().unwrap();
        let context = Context::new(&world, Model::new(1, HEADS, 8, 32), settings).unwrap();
        let mut strategies = Vec::new();
        for _ in 0..3 {
            let split = context.split(&attention, &positions(TOKENS), 2).unwrap();
            let [q, k, v] = batch(0).map(|x| rows(&x, 2, &split.tokens()));
            let (plan, placement) = (&split.plans()[0], split.placement());
            let before = world.traffic();
            split.observe(0, &q, &k).unwrap();
            let between = world.traffic();
            assert_eq!(
                (between - before).total(),
                (between - before)[Kind::Learning]
            );
            split.attend(0, q, k, v).unwrap();

            let mut tensors = Tensors::new(2, HEADS, 8, 4);
            tensors.predictor_rank = 4;
            let nothing = dsv_planner::Demand::new(placement, Default::default(), 2 * HEADS).ok();
            let demand = nothing.filter(|_| attention.budgets(0).is_some());
            let predicted = predict_traffic(tensors, placement, plan, demand.as_ref()).unwrap();
            let (sent, predicted) = (world.traffic() - between, predicted[world.rank()].forward);
            for kind in [Kind::Summaries, Kind::Demands, Kind::Heads] {
                assert_eq!(sent[kind], predicted[kind]);
            }
            strategies.push(plan.strategy);
            context.end_step(&mut attention).unwrap();
        }
        assert_ne!(strategies[0], strategies[2]);
        assert_eq!(strategies[2].routing, Routing::Direct);
        assert!(world.traffic()[Kind::Summaries] > 0);
    });
}

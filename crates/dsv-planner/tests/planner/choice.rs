//! Guards against a search that misses the best plan, and a model that drifts from the kernels.

use dsv_planner::{
    BlockLoad, BlockPlan, Cluster, Demand, Grain, Job, Model, Order, Placement, Routing, Strategy,
    Work, deal_heads, plan, simulate,
};

use crate::draws;

fn cluster(host_gpus: usize, link: f64, network: f64, memory: f64) -> Cluster {
    format!(
        "version = 1\ngpu.memory_gib = {memory}\n\
         host = {{ gpus = {host_gpus}, link = 'pcie', gbytes_per_second = {link} }}\n\
         network = {{ adapters = 1, gbytes_per_second = {network} }}"
    )
    .parse()
    .unwrap()
}

/// Every way to give each head an SP group.
fn all_deals(heads: usize, sp_groups: usize) -> impl Iterator<Item = Vec<Vec<usize>>> {
    (0..sp_groups.pow(heads as u32)).map(move |code| {
        let sp_group_of = |head: usize| code / sp_groups.pow(head as u32) % sp_groups;
        let of_sp_group = |sp_group| {
            (0..heads)
                .filter(|&head| sp_group_of(head) == sp_group)
                .collect()
        };
        (0..sp_groups).map(of_sp_group).collect()
    })
}

fn busiest(deal: &[Vec<usize>], loads: &[f64]) -> f64 {
    let sum = |heads: &Vec<usize>| heads.iter().map(|&head| loads[head]).sum();
    deal.iter().map(sum).fold(0.0, f64::max)
}

#[test]
fn small_deals_equal_brute_force() {
    for seed in 0..60 {
        let (heads, ranks) = (1 + seed as usize % 9, 2 + seed as usize / 9 % 2);
        let loads = draws(seed, heads, 0.0, 1.0);
        let best = all_deals(heads, ranks).map(|deal| busiest(&deal, &loads));
        let found = busiest(&deal_heads(&loads, ranks).unwrap(), &loads);
        assert!((found - best.fold(f64::MAX, f64::min)).abs() < 1e-9);
    }
    // Largest-first greedy reaches only 7 here.
    let loads = [3.0, 3.0, 2.0, 2.0, 2.0];
    assert_eq!(busiest(&deal_heads(&loads, 2).unwrap(), &loads), 6.0);
    assert!(deal_heads(&[f64::NAN], 2).is_err() && deal_heads(&[1.0], 0).is_err());
}

#[test]
fn sixteen_uneven_heads_load_four_ranks_within_five_percent() {
    let steps = || (0..16).map(|head| f64::from(head) / 15.0);
    let mut cases: Vec<Vec<f64>> = (0..200).map(|seed| draws(seed, 16, 0.02, 0.3)).collect();
    cases.push(steps().map(|step| 0.02 + 0.28 * step).collect());
    cases.push(steps().map(|step| 0.02 * 15_f64.powf(step)).collect());
    let mut worst = 0.0_f64;
    for loads in cases {
        let deal = deal_heads(&loads, 4).unwrap();
        worst = worst.max(busiest(&deal, &loads) / (loads.iter().sum::<f64>() / 4.0));
        let plan = BlockPlan::new(Strategy::head_wise(4), deal);
        plan.check(4, 16).unwrap();
    }
    println!("the busiest rank has at most {worst:.4} of the mean");
    assert!(worst <= 1.05);
}

#[test]
fn small_plans_equal_brute_force_with_and_without_room() {
    let (mut chosen, mut constrained) = (Vec::new(), 0);
    for seed in 0..120 {
        let (ranks, heads) = [(2, 5), (3, 4), (4, 5), (6, 3), (8, 2), (4, 3)][seed as usize % 6];
        let knobs = draws(1000 + seed, 4, 0.0, 1.0);
        let tokens = 4000 + (60_000.0 * knobs[0]) as usize;
        let mut job = Job::new(Model::new(1, heads, 128, 512), tokens, ranks);
        job.work = [Work::Train, Work::Sample, Work::TrainSavingAttention][seed as usize / 6 % 3];
        if seed % 5 > 0 {
            job.blocks = vec![BlockLoad::sparse(draws(seed, heads, 0.01, 0.4))];
        }
        let (link, network) = (300_f64.powf(knobs[1]), 50_f64.powf(knobs[2]));
        let roomy = plan(&job, &cluster(2, link, network, 80.0)).unwrap();
        let tight = roomy.memory_gib - roomy.blocks[0].memory_gib * 0.3 * knobs[3];
        for memory in [80.0, tight] {
            let (cluster, mut best) = (cluster(2, link, network, memory), f64::INFINITY);
            let degrees = (1..=ranks).filter(|&it| ranks % it == 0 && (it <= heads || it == ranks));
            for sp_groups in degrees {
                for order in [Order::HeadsInside, Order::KeysInside] {
                    for routing in [Routing::Direct, Routing::Ring, Routing::AllGather] {
                        let strategy = Strategy::new(sp_groups, ranks / sp_groups, order, routing);
                        for deal in all_deals(heads, sp_groups) {
                            let plans = [BlockPlan::new(strategy, deal)];
                            let step = simulate(&job, &cluster, &plans).unwrap();
                            best = best.min(if step.fits { step.step_seconds } else { best });
                        }
                    }
                }
            }
            let found = plan(&job, &cluster).unwrap();
            assert_eq!(found.fits, best.is_finite(), "seed {seed}");
            if found.fits {
                assert!(
                    (found.step_seconds / best - 1.0).abs() < 1e-9,
                    "seed {seed}"
                );
                assert!(found.memory_gib <= memory * (1.0 + 1e-12));
                constrained += usize::from(found.step_seconds > roomy.step_seconds);
                chosen.push(found.blocks[0].plan.strategy);
            }
        }
    }
    assert!(constrained > 10, "memory changed only {constrained} plans");
    assert!(chosen.iter().any(|it| it.sequence_ranks == 1));
    assert!(chosen.iter().any(|it| it.head_ranks == 1));
    assert!(
        chosen
            .iter()
            .any(|it| it.head_ranks > 1 && it.sequence_ranks > 1)
    );
}

#[test]
fn a_limit_on_remote_keys_leaves_the_fastest_strategy_within_it() {
    // Two heads cannot fill eight ranks, and slow links favour few bytes.
    let mut job = Job::new(Model::new(1, 2, 128, 512), 131_072, 8);
    job.blocks = vec![BlockLoad::sparse(vec![0.01; 2])];
    let cluster = cluster(8, 5.0, 5.0, 80.0);
    let cases = [
        (7, Strategy::sequence_wise(8, Routing::Direct)),
        (6, Strategy::new(2, 4, Order::HeadsInside, Routing::Direct)),
        (3, Strategy::new(2, 4, Order::HeadsInside, Routing::Direct)),
        (2, Strategy::new(2, 4, Order::HeadsInside, Routing::Ring)),
    ];
    for (most, expected) in cases {
        job.remote_keys = Some(most);
        let found = plan(&job, &cluster).unwrap();
        assert_eq!(found.blocks[0].plan.strategy, expected, "{most}");
        assert_eq!(found.out_of_memory.is_empty(), most == 7);
    }
}

#[test]
fn no_baseline_beats_the_plan() {
    for seed in 0..150 {
        let at = seed as usize;
        let (heads, gpus) = ([6, 12, 16, 24][at % 4], [1, 3, 8, 12, 32, 64, 128][at % 7]);
        let mut job = Job::new(Model::new(3, heads, 128, 8192), 20_000 << (at % 5), gpus);
        job.work = [Work::Train, Work::Sample, Work::TrainWithoutRecomputing][at % 3];
        job.blocks[1] = BlockLoad::sparse(draws(seed, heads, 0.02, 0.3));
        job.blocks[2] = BlockLoad::sparse(vec![0.1; heads]);
        let slow = cluster(4, 20.0, 3.0, 24.0);
        let found = plan(&job, &[Cluster::default(), slow][at / 7 % 2]).unwrap();
        assert_eq!(found.baselines.len() + found.out_of_memory.len(), 3);
        for (name, &seconds) in &found.baselines {
            assert!(found.step_seconds <= seconds, "seed {seed}, {name}");
        }
    }
}

#[test]
fn one_gpu_takes_what_the_kernels_took_at_a_length_outside_the_fit() {
    // Tokens, keys in a unit (0 for dense) and milliseconds, from docs/performance.md.
    for (tokens, unit, measured) in [(32_768, 128, 6.55), (32_768, 1, 10.08), (32_768, 0, 51.28)] {
        let mut job = Job::new(Model::new(1, 16, 128, 1), tokens, 1);
        job.work = Work::TrainWithoutRecomputing;
        if unit > 0 {
            job.grain = Grain::new(128, unit, false);
            job.blocks = vec![BlockLoad::sparse(vec![0.1; 16])];
        }
        let ratio = plan(&job, &Cluster::default()).unwrap().attention_seconds * 1e3 / measured;
        assert!((0.9..1.1).contains(&ratio), "{tokens}, {unit}: {ratio}");
    }
}

#[test]
fn saved_attention_costs_memory_and_only_the_exchanges_of_a_second_pass() {
    let (layers, heads, tokens, ranks) = (30, 12, 65_536, 4);
    let steps = |strategy| {
        let kinds = [
            Work::TrainWithoutRecomputing,
            Work::TrainSavingAttention,
            Work::Train,
        ];
        kinds.map(|work| {
            let mut job = Job::new(Model::new(layers, heads, 128, 8960), tokens, ranks);
            (job.work, job.shard) = (work, Some(true));
            job.blocks = vec![BlockLoad::sparse(vec![0.1; heads]); layers];
            let plans = vec![BlockPlan::even(strategy, heads); layers];
            simulate(&job, &cluster(4, 20.0, 3.0, 80.0), &plans).unwrap()
        })
    };
    for strategy in Strategy::all(ranks, heads) {
        let [kept, saved, again] = steps(strategy);
        // A ring's backward pass sends its own keys.
        let is_free = strategy.head_ranks == 1 && strategy.routing == Routing::Ring;
        let extra = saved.attention_seconds - kept.attention_seconds;
        assert_eq!(extra.abs() < 1e-9, is_free, "{strategy}: {extra}");
        assert!(extra > -1e-9 && saved.attention_seconds < again.attention_seconds);
        assert_eq!(saved.layer_seconds, again.layer_seconds);
        assert_eq!(saved.block_collectives, again.block_collectives);
        let outputs = (layers - 1) * tokens / ranks * heads * 128 * 2;
        let more = (saved.memory_gib - again.memory_gib) * f64::from(1 << 30);
        assert!((more / outputs as f64 - 1.0).abs() < 1e-9, "{strategy}");
        assert_eq!(serde_json::to_value(saved).unwrap()["work"], "train");
    }
}

#[test]
fn the_measured_union_decides_between_heads_and_keys() {
    let (groups, ranks, heads) = (512, 8, 8);
    let placement = Placement::runs(groups * 128, 128, ranks).unwrap();
    // Both take 32 tiles for each group: its neighbours, or every sixteenth.
    let [near, scattered] = [1, 16].map(|stride| {
        let list = |line: usize| (0..32).map(|at| (line + at * stride) % groups).collect();
        let lists: Vec<_> = (0..heads * groups).map(list).collect();
        let demand = Demand::from_lists(&placement, Grain::default(), &lists).unwrap();
        let mut job = Job::new(Model::new(1, heads, 128, 512), groups * 128, ranks);
        job.blocks = vec![BlockLoad::sparse(vec![32.0 / groups as f64; heads])];
        job.blocks[0].measure(&demand).unwrap();
        let found = plan(&job, &cluster(8, 5.0, 1.0, 80.0)).unwrap();
        assert!(!found.assumed_unions);
        found.blocks[0].plan.strategy
    });
    assert_eq!(near, Strategy::sequence_wise(ranks, Routing::Direct));
    assert_eq!(scattered, Strategy::head_wise(ranks));
}

#[test]
fn a_plan_is_json_and_text() {
    let job = Job::new(Model::new(42, 24, 256, 32768), 262_144, 64);
    let found = plan(&job, &Cluster::default()).unwrap();
    let json = serde_json::to_value(&found).unwrap();
    assert_eq!(json["step_seconds"], found.step_seconds);
    assert_eq!(json["baselines"]["ring"], found.baselines["ring"]);
    assert_eq!(
        json["blocks"][41]["heads"][0][0],
        found.blocks[41].plan.heads[0][0]
    );
    assert!(found.sharded && found.fits);
    let text = found.to_string();
    assert!(
        text.starts_with("Simulated") && text.contains("0-41"),
        "{text}"
    );
}

#[test]
fn impossible_jobs_are_refused_with_the_cause() {
    let refusal = |change: fn(&mut Job)| {
        let mut job = Job::new(Model::new(2, 4, 64, 256), 4096, 4);
        change(&mut job);
        plan(&job, &Cluster::default()).unwrap_err().to_string()
    };
    assert!(refusal(|job| job.gpus = 0).contains("GPUs is 0"));
    assert!(refusal(|job| job.gpus = 64).contains("use at most 32"));
    assert!(refusal(|job| job.tokens = usize::MAX).contains("2097152"));
    assert!(refusal(|job| job.replicas = 0).contains("0 replicas"));
    assert!(refusal(|job| job.blocks[0] = BlockLoad::sparse(vec![0.1])).contains("4 heads"));
}

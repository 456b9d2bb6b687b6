//! Byte counts worked out by hand. `dsv-comm` compares the prediction with its transport.

use dsv_planner::{
    BlockPlan, Demand, Grain, Kind, Placement, Routing, Strategy, Tensors, predict_traffic,
};

#[test]
fn direct_routing_sends_what_was_asked_and_a_mean_for_the_rest() {
    // Rank 0 holds tiles 0 and 1. Rank 1 holds tile 2 and the 70 keys of tile 3.
    let placement = Placement::runs(454, 128, 2).unwrap();
    let lists = [vec![0, 3], vec![1, 3], vec![2], vec![3]];
    let demand = Demand::from_lists(&placement, Grain::default(), &lists).unwrap();
    let mut tensors = Tensors::new(1, 1, 8, 2);
    tensors.predictor_rank = 4;
    let plan = BlockPlan::even(Strategy::sequence_wise(2, Routing::Direct), 1);
    let sent = predict_traffic(tensors, &placement, &plan, Some(&demand)).unwrap();
    let kinds = [Kind::Summaries, Kind::Demands, Kind::Keys, Kind::Tail];
    assert_eq!(kinds.map(|it| sent[0].forward[it]), [16 * 8, 1, 0, 4 * 32]);
    assert_eq!(
        kinds.map(|it| sent[1].forward[it]),
        [13 * 8, 1, 70 * 32, 2 * 32]
    );
    assert_eq!(
        [0, 1].map(|rank| sent[rank].backward.total()),
        [72 * 32, 4 * 32]
    );

    assert!(Demand::from_lists(&placement, Grain::default(), &vec![vec![4]; 4]).is_err());
    let other = Placement::runs(512, 128, 2).unwrap();
    assert!(predict_traffic(tensors, &other, &plan, Some(&demand)).is_err());
}

#[test]
fn the_baselines_move_their_textbook_volumes() {
    let placement = Placement::runs(1024, 128, 4).unwrap();
    let shard = 8 * 256 * 16 * 2;
    for (strategy, forward, backward) in [
        (Strategy::head_wise(4), 3 * shard, 3 * shard),
        (
            Strategy::sequence_wise(4, Routing::Ring),
            6 * shard,
            12 * shard,
        ),
        (
            Strategy::sequence_wise(4, Routing::AllGather),
            6 * shard,
            6 * shard,
        ),
    ] {
        let plan = BlockPlan::even(strategy, 8);
        for sent in predict_traffic(Tensors::new(1, 8, 16, 2), &placement, &plan, None).unwrap() {
            assert_eq!(
                [sent.forward.total(), sent.backward.total()],
                [forward, backward]
            );
        }
    }
}

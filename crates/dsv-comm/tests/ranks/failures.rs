//! Guards against a run that hangs when one of its threads fails, or that blames another rank.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::channel;
use std::time::Duration;

use burn::tensor::Device;
use dsv_comm::{Error, Timeouts, World, attention};
use dsv_planner::{BlockPlan, Placement, Routing, Strategy};

use crate::{normal, on_ranks};

#[test]
fn a_rank_that_leaves_aborts_or_panics_is_named_by_all() {
    type Ending = fn(World);
    let endings: [(Ending, &str); 3] = [
        (drop, "rank 2 left while the others still needed it"),
        (
            |it| it.abort("the disk is full"),
            "rank 2 failed: the disk is full",
        ),
        (|_world| panic!("on purpose"), "rank 2 failed: it panicked"),
    ];
    for (end, expected) in endings {
        on_ranks(4, |world| {
            if world.rank() == 2 {
                return drop(catch_unwind(AssertUnwindSafe(|| end(world))));
            }
            // Ranks 0 and 1 wait only for their right-hand neighbours, and rank 3 for rank 0.
            let rank = world.rank();
            let pair = world.subgroup(&[rank, (rank + 1) % 4]).unwrap();
            let error = pair.barrier().and_then(|()| pair.barrier()).unwrap_err();
            assert_eq!(error.to_string(), expected);
            assert_eq!(world.check(), Err(error));
        });
    }
}

#[test]
fn a_rank_lost_before_the_backward_pass_fails_the_next_exchange() {
    for strategy in [
        Strategy::head_wise(3),
        Strategy::sequence_wise(3, Routing::Direct),
    ] {
        on_ranks(3, |world| {
            let x = normal(0, [1, 3, 8, 4], &Device::flex())
                .autodiff()
                .require_grad();
            let (placement, plan) = (
                Placement::runs(24, 8, 3).unwrap(),
                BlockPlan::even(strategy, 3),
            );
            let inputs = [x.clone(), x.clone(), x.clone()];
            let output = attention(&world, &placement, &plan, inputs, None);
            if world.rank() != 1 {
                let error =
                    output.and_then(|it| world.all_reduce(x.grad(&it.sum().backward()).unwrap()));
                assert!(
                    matches!(error, Err(Error::Lost { rank: 1, .. })),
                    "{error:?}"
                );
            }
        });
    }
}

#[test]
fn ranks_that_make_different_calls_are_told_so() {
    on_ranks(2, |world| {
        let x = normal(0, [4 + 4 * world.rank()], &Device::flex());
        let refusal = world.all_reduce(x).unwrap_err().to_string();
        assert!(refusal.contains("out of step"), "{refusal}");
    });
}

#[test]
fn a_rank_that_hangs_is_named_and_its_watcher_is_called() {
    let mut timeouts = Timeouts::default();
    timeouts.stall = Duration::from_millis(100);
    let worlds = World::threads(2, timeouts).unwrap();
    let (tell, told) = channel();
    worlds[1].on_failure(move |error| tell.send(error).unwrap());
    let error = worlds[0].barrier().unwrap_err();
    assert_eq!(
        error.to_string(),
        "rank 1 is alive, but sent nothing for 100ms"
    );
    assert_eq!(told.recv(), Ok(error));
}

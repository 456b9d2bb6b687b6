//! The protocol on host memory. It guards against a slot that is overwritten before it is pulled, and
//! against ranks that wait for each other for ever.

use std::collections::{HashMap, VecDeque};

use dsv_random::Key;

use super::*;

const RANKS: usize = 3;
const SLOT_BYTES: usize = 7;
/// The counters wrap during the test.
const FIRST: u32 = u32::MAX - 10;

fn window(from: usize, to: usize) -> Window {
    let pair = from * RANKS + to;
    Window {
        address: (pair * SLOTS * SLOT_BYTES) as u64,
        slot_bytes: SLOT_BYTES,
        filled: 2 * pair as u64,
        pulled: 2 * pair as u64 + 1,
        pieces: FIRST,
    }
}

/// Addresses are indices into `memory`, where the windows come first.
fn place(memory: &mut Vec<u8>, bytes: &[u8]) -> Buffer {
    memory.extend(bytes);
    Buffer {
        address: (memory.len() - bytes.len()) as u64,
        len: bytes.len(),
        _owner: Box::new(()),
    }
}

/// Each turn, a rank that `key` picks goes on for as long as it can.
fn run(mut queues: Vec<VecDeque<Step>>, memory: &mut [u8], key: Key) {
    let mut counters = HashMap::new();
    let is_ready = |step: Option<&Step>, counters: &HashMap<u64, u32>| match step {
        Some(Step::Await(at, number)) => {
            counters.get(at).unwrap_or(&FIRST).wrapping_sub(*number) as i32 >= 0
        }
        step => step.is_some(),
    };
    for turn in 0.. {
        if !queues.iter().any(|it| is_ready(it.front(), &counters)) {
            break;
        }
        let queue = &mut queues[key.bits(turn) as usize % RANKS];
        while is_ready(queue.front(), &counters) {
            match queue.pop_front().unwrap() {
                Step::Fill(Move { to, from, len }) | Step::Pull(Move { to, from, len }) => {
                    memory.copy_within(from as usize..from as usize + len, to as usize);
                }
                Step::Signal(at, number) => drop(counters.insert(at, number)),
                Step::Await(..) => {}
            }
        }
    }
    assert!(queues.iter().all(VecDeque::is_empty), "the ranks are stuck");
}

#[test]
fn messages_of_any_length_arrive_whole_at_any_pace_of_the_ranks() {
    for seed in 0..50 {
        let key = Key::new(seed, "windows");
        let mut memory = vec![0; RANKS * RANKS * SLOTS * SLOT_BYTES];
        let mut windows: [[_; RANKS]; RANKS] = std::array::from_fn(|rank| {
            std::array::from_fn(|peer| [window(rank, peer), window(peer, rank)])
        });
        let mut queues = vec![VecDeque::new(); RANKS];
        let mut expected = Vec::new();
        for exchange in 0..4 {
            let pairs = (0..2 * RANKS * RANKS).map(|at| (at / RANKS % RANKS, at % RANKS, at));
            let mut messages = Vec::new();
            for (from, to, at) in pairs.filter(|(from, to, _)| from != to) {
                let key = key.with(exchange).with(at as u64);
                let len = [0, 1, 7, 28, 29, 200][key.bits(0) as usize % 6];
                let bytes = Vec::from_iter((1..=len).map(|at| key.bits(at) as u8));
                let ends = [&bytes, &vec![0; bytes.len()]].map(|it| place(&mut memory, it));
                expected.push((ends[1].address as usize, bytes));
                messages.push(([from, to], ends));
            }
            for (rank, windows) in windows.iter_mut().enumerate() {
                let of = |pair, side: usize| {
                    let own = messages.iter().filter(|it| it.0 == pair);
                    own.map(|it| &it.1[side]).collect()
                };
                let peers = windows.iter_mut().enumerate();
                let peers =
                    peers.map(|(peer, it)| (it, [of([rank, peer], 0), of([peer, rank], 1)]));
                queues[rank].extend(steps(peers.collect()));
            }
        }
        run(queues, &mut memory, key);
        for (at, bytes) in expected {
            assert_eq!(memory[at..][..bytes.len()], bytes, "seed {seed}");
        }
    }
}

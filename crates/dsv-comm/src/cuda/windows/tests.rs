//! The protocol on host memory. It guards against a slot that is overwritten before it is pulled.

use std::sync::Mutex;

use super::*;
use crate::{Timeouts, World};

const WINDOW: Window = Window {
    address: 0,
    slots: 3,
    slot_bytes: 7,
};

/// Addresses are indices. The window comes first.
#[derive(Clone)]
struct Memory(Arc<Mutex<Vec<u8>>>);

impl Copier for Memory {
    unsafe fn copy(&self, to: u64, from: u64, len: usize) -> Result<(), Error> {
        let from = from as usize..from as usize + len;
        self.0.lock().unwrap().copy_within(from, to as usize);
        Ok(())
    }
}

impl Memory {
    fn place(&self, bytes: &[u8]) -> Buffer {
        let mut memory = self.0.lock().unwrap();
        memory.extend(bytes);
        Buffer {
            address: (memory.len() - bytes.len()) as u64,
            len: bytes.len(),
            _owner: Box::new(()),
        }
    }
}

fn connected() -> (Pipe, Pipe, Memory, Vec<World>) {
    let worlds = World::threads(2, Timeouts::default()).unwrap();
    let memory = Memory(Arc::new(Mutex::new(vec![0; 21])));
    let producer = Pipe::producer(worlds[0].mailbox().clone(), 1, WINDOW, memory.clone());
    let consumer = Pipe::consumer(worlds[1].mailbox().clone(), 0, WINDOW, memory.clone());
    (producer, consumer, memory, worlds)
}

#[test]
fn messages_of_any_length_arrive_whole_while_the_producer_runs_ahead() {
    let (producer, consumer, memory, worlds) = connected();
    let message = |len: usize| (0..len).map(|at| (at * 31 + len) as u8).collect::<Vec<_>>();
    let messages = [14, 1, 7, 22, 1000, 6, 21].map(message);
    let mut sent = messages
        .iter()
        .map(|it| producer.submit(5, memory.place(it)));
    // The first two fill the window, and leave although nothing has been asked for.
    sent.by_ref()
        .take(2)
        .for_each(|receipt| receipt.wait().unwrap());
    let sent: Vec<_> = sent.collect();
    for expected in &messages {
        let buffer = memory.place(&vec![0; expected.len()]);
        let at = buffer.address as usize;
        consumer.submit(5, buffer).wait().unwrap();
        assert_eq!(memory.0.lock().unwrap()[at..], expected[..]);
    }
    sent.into_iter().for_each(|receipt| receipt.wait().unwrap());
    drop((producer, consumer));
    assert_eq!(worlds[0].check(), Ok(()));
}

#[test]
fn a_producer_with_a_full_window_names_a_consumer_that_left() {
    let (producer, _consumer, memory, mut worlds) = connected();
    let receipt = producer.submit(0, memory.place(&[1; 22]));
    worlds.pop();
    assert!(matches!(receipt.wait(), Err(Error::Lost { rank: 1, .. })));
}

#[test]
fn a_message_of_another_length_fails_at_both_ends() {
    let (producer, consumer, memory, _worlds) = connected();
    let sent = producer.submit(0, memory.place(&[1; 100]));
    let received = consumer.submit(0, memory.place(&[0; 99]));
    for receipt in [received, sent] {
        assert!(
            receipt
                .wait()
                .unwrap_err()
                .to_string()
                .contains("another size")
        );
    }
}

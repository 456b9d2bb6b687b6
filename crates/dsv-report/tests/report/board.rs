//! Guards against event files that TensorBoard cannot read, or reads out of order.

use std::fs;
use std::path::{Path, PathBuf};

use dsv_report::Board;

/// CRC-32C one bit at a time, masked as TFRecord does.
fn checksum(bytes: &[u8]) -> [u8; 4] {
    let shift = |crc: u32, _| (crc >> 1) ^ (0x82f6_3b78 * (crc & 1));
    let crc = !bytes
        .iter()
        .fold(!0, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift));
    crc.rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}

/// Checks each record's frame, and returns its event with the wall time set to zero.
fn events(mut file: &[u8]) -> Vec<Vec<u8>> {
    let mut events = Vec::new();
    while !file.is_empty() {
        let length = u64::from_le_bytes(file[..8].try_into().unwrap()) as usize;
        let mut event = file[12..][..length].to_vec();
        assert_eq!(file[8..12], checksum(&file[..8]));
        assert_eq!(file[12 + length..][..4], checksum(&event));
        assert!(f64::from_le_bytes(event[1..9].try_into().unwrap()) >= 1.0);
        event[1..9].fill(0);
        events.push(event);
        file = &file[16 + length..];
    }
    events
}

fn sorted_files(folder: &Path) -> Vec<PathBuf> {
    let mut files: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    files.sort();
    files
}

#[test]
fn the_bytes_are_those_of_tensorboards_own_writer() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("not/yet/there");
    let mut board = Board::open(&folder, 301).unwrap();
    board
        .scalars(301, &[("loss", 0.25), ("guard/écart", 0.0)])
        .unwrap();
    let gif = [&b"GIF89a\x2c\x01\x02\x00"[..], &[0; 200]].concat();
    board.gif(1 << 40, "0", &gif).unwrap();

    let expected = events(include_bytes!("../fixtures/events.bin"));
    assert_eq!(expected.len(), 4);
    assert_eq!(
        events(&fs::read(&sorted_files(&folder)[0]).unwrap()),
        expected
    );
}

#[test]
fn names_sort_by_creation_within_a_second_and_after_the_clock_went_back() {
    let folder = tempfile::tempdir().unwrap();
    for restart in 1..=12 {
        if restart == 6 {
            let newest = sorted_files(folder.path()).pop().unwrap();
            fs::rename(
                newest,
                folder.path().join("events.out.tfevents.9000000000.other"),
            )
            .unwrap();
        }
        Board::open(folder.path(), restart).unwrap();
    }
    // The step follows the wall time's nine bytes and its own key.
    let first_step = |path| events(&fs::read(path).unwrap())[1][10];
    let steps: Vec<u8> = sorted_files(folder.path())
        .into_iter()
        .map(first_step)
        .collect();
    assert_eq!(steps, Vec::from_iter(1..=12));
}

#[test]
fn mistakes_name_their_cause() {
    let folder = tempfile::tempdir().unwrap();
    let mut board = Board::open(folder.path(), 1).unwrap();
    for bytes in [&b"GIF89a\x01"[..], b"not a picture at all"] {
        let error = board.gif(1, "sample", bytes).unwrap_err();
        assert_eq!(error.to_string(), "the picture for `sample` is not a GIF");
    }
    let file = sorted_files(folder.path()).remove(0);
    let error = Board::open(&file, 1).unwrap_err().to_string();
    assert!(
        error.starts_with(&format!("{}: cannot be written", file.display())),
        "{error}"
    );
}

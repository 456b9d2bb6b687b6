//! Models in folders and on a hub, whole and damaged.

mod folders;
mod hub;
#[path = "../../../../tests/hub_server.rs"]
mod server;

use std::fmt::Debug;
use std::path::{Path, PathBuf};

use dsv_weights::Error;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../tests/fixtures")
        .join(name)
}

#[track_caller]
fn assert_says<T: Debug>(outcome: Result<T, Error>, parts: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(!message.contains('\n'), "{message}");
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

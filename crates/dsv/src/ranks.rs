//! Starts this program's other ranks, and decides which of them speak.

use std::env;
use std::process::{Command, Stdio};

use anyhow::Result;
use dsv_train::Ranks;

/// Marks a process that `--ranks` started. It shares rank 0's terminal, and rank 0 speaks for it.
const FOLLOWER: &str = "DSV_FOLLOWER";

/// Joins or starts the ranks. From here on, the loss of one ends this process within seconds.
pub fn start(count: Option<usize>) -> Result<Ranks> {
    if Ranks::listens_without_secret() {
        tracing::warn!(
            "anyone who reaches this host's port can join the run; give all ranks the same DSV_SECRET"
        );
    }
    let program = env::current_exe()?;
    let ranks = Ranks::start(count, || {
        let mut command = Command::new(&program);
        command.args(env::args_os().skip(1)).env(FOLLOWER, "1");
        command.stdin(Stdio::null()).stdout(Stdio::null());
        command
    })?;
    ranks.on_failure(|error| crate::fail(&error.into()));
    Ok(ranks)
}

pub fn is_follower() -> bool {
    env::var_os(FOLLOWER).is_some()
}

/// Whether rank 0 is there to report `error`, or its own side of it, on this terminal.
pub fn leaves_to_rank_0(error: &anyhow::Error) -> bool {
    let leader_is_gone = |error: &dsv_train::Error| error.vanished_rank() == Some(0);
    is_follower() && !error.downcast_ref().is_some_and(leader_is_gone)
}

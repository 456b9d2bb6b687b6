//! What the self-check reports.

use dsv_compute::check::Verdict;

use crate::KernelPath;

/// The result of one case on one path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The case.
    pub name: String,
    /// The path that ran it.
    pub path: KernelPath,
    /// Whether every error was within its bound.
    pub passed: bool,
    /// The errors, or what went wrong.
    pub detail: String,
}

impl Outcome {
    pub(super) fn new(name: impl ToString, path: KernelPath, verdict: Verdict) -> Self {
        let passed = verdict.is_ok();
        Self {
            name: name.to_string(),
            path,
            passed,
            detail: verdict.unwrap_or_else(|failure| failure),
        }
    }
}

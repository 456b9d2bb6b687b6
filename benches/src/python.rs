//! Runs a script that times PyTorch.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The script takes the requests as JSON. It prints its libraries' versions, then a line of JSON
/// for each request; this returns both.
pub fn run<T: DeserializeOwned>(
    python: &Path,
    script: &str,
    requests: &[impl Serialize],
) -> anyhow::Result<(Option<String>, Vec<T>)> {
    if requests.is_empty() {
        return Ok((None, Vec::new()));
    }
    eprintln!("timing {} cases in PyTorch", requests.len());
    let advice = "name a Python that has PyTorch and diffusers with --python, or time no peers \
                  with a bare --peers";
    let output = Command::new(python)
        .args(["-c", script, &serde_json::to_string(requests)?])
        .stderr(Stdio::inherit())
        .output();
    let output = output.with_context(|| format!("cannot run {}; {advice}", python.display()))?;
    ensure!(
        output.status.success(),
        "the peers' script ended with {}; {advice}",
        output.status
    );
    let text = String::from_utf8_lossy(&output.stdout);
    let mut lines = text.lines();
    let versions = lines.next().map(str::to_owned);
    let results = lines
        .map(serde_json::from_str)
        .collect::<Result<Vec<T>, _>>()
        .ok()
        .filter(|results| results.len() == requests.len())
        .with_context(|| format!("the peers' script did not print one line a case:\n{text}"))?;
    Ok((versions, results))
}

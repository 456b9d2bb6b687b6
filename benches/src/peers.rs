//! Runs the PyTorch script that times the peers.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};
use clap::ValueEnum;
use serde::Serialize;

use crate::case::{Case, HEAD_DIM, HEADS, Kind};

const SCRIPT: &str = include_str!("../peers/attention.py");

/// Past this length only cuDNN is timed: the others would add minutes.
const LONGEST_FOR_ALL: usize = 131_072;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Peer {
    /// cuDNN's dense attention, which every ratio is taken against.
    Cudnn,
    /// FlashAttention-2, dense.
    Flash2,
    /// FlexAttention on random tiles of 128, with its mask given.
    Flex,
}

#[derive(PartialEq, Serialize)]
struct Request {
    peer: Peer,
    tokens: usize,
    density: f32,
    heads: usize,
    head_dim: usize,
}

fn request(peer: Peer, case: &Case) -> Option<Request> {
    let applies = peer == Peer::Cudnn
        || (case.tokens <= LONGEST_FOR_ALL && (peer != Peer::Flex || case.kind == Kind::Tiles));
    let density = if peer == Peer::Flex {
        case.density
    } else {
        1.0
    };
    applies.then_some(Request {
        peer,
        tokens: case.tokens,
        density,
        heads: HEADS,
        head_dim: HEAD_DIM,
    })
}

#[derive(Default)]
pub struct Timings {
    pub versions: Option<String>,
    milliseconds: Vec<(Request, f64)>,
}

impl Timings {
    /// Each timed peer's milliseconds on the same problem.
    pub fn beside(&self, case: &Case) -> BTreeMap<Peer, f64> {
        let same = self
            .milliseconds
            .iter()
            .filter(|(timed, _)| request(timed.peer, case).as_ref() == Some(timed));
        same.map(|(timed, ms)| (timed.peer, *ms)).collect()
    }
}

pub fn time(python: &Path, peers: &[Peer], cases: &[Case]) -> anyhow::Result<Timings> {
    let mut requests = Vec::new();
    for wanted in cases
        .iter()
        .flat_map(|case| peers.iter().filter_map(|&peer| request(peer, case)))
    {
        if !requests.contains(&wanted) {
            requests.push(wanted);
        }
    }
    if requests.is_empty() {
        return Ok(Timings::default());
    }
    eprintln!("timing {} cases in PyTorch", requests.len());
    let advice =
        "name a Python that has PyTorch with --python, or time no peers with a bare --peers";
    let output = Command::new(python)
        .args(["-c", SCRIPT, &serde_json::to_string(&requests)?])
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
    let times = lines
        .map(str::parse)
        .collect::<Result<Vec<f64>, _>>()
        .ok()
        .filter(|times| times.len() == requests.len());
    let times = times
        .with_context(|| format!("the peers' script did not print one time a case:\n{text}"))?;
    Ok(Timings {
        versions,
        milliseconds: requests.into_iter().zip(times).collect(),
    })
}

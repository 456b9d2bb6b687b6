//! Opens a page in headless Chromium and asks it questions.

use std::env;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::process::Command;
use std::time::Duration;

use serde_json::Value;
use wait_timeout::ChildExt;

use crate::fixture::Scratch;

const FLAGS: [&str; 10] = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--window-size=1200,900",
    "--virtual-time-budget=10000",
    "--dump-dom",
];
const PATIENCE: Duration = Duration::from_secs(180);

/// Evaluates each JavaScript expression in turn, with the helpers of `probe.js`, and compares it
/// with its value. The page must raise exactly `expected_errors`.
pub fn check(scratch: &Scratch, checks: &[(&str, Value)], expected_errors: &[&str]) {
    let questions: String = checks
        .iter()
        .map(|(question, _)| format!("() => ({question}),"))
        .collect();
    let probe = format!(
        "<script>{}answer([{questions}]);</script><title>",
        include_str!("probe.js")
    );
    fs::write(
        scratch.path("probed.html"),
        scratch.page().replacen("<title>", &probe, 1),
    )
    .unwrap();
    let Some(dom) = dump(scratch) else { return };

    let json = dom.split(['<', '>']).find(|piece| piece.starts_with("[["));
    let json = json.unwrap_or_else(|| panic!("the page gave no answers: {dom:.500}"));
    let (answers, errors): (Vec<Value>, Vec<String>) = serde_json::from_str(json).unwrap();
    assert_eq!(errors, expected_errors);
    assert_eq!(answers.len(), checks.len());
    for ((question, expected), answer) in checks.iter().zip(&answers) {
        assert_eq!(answer, expected, "{question}");
    }
}

/// The document once its scripts have run, or `None` where Chromium is absent and not required.
fn dump(scratch: &Scratch) -> Option<String> {
    let chosen = env::var_os("DSV_CHROMIUM");
    let required = chosen.is_some() || env::var_os("DSV_REQUIRE_CHROMIUM").is_some();
    let (dom, log) = (scratch.path("dom"), scratch.path("log"));
    let started = Command::new(chosen.unwrap_or("chromium".into()))
        .args(FLAGS)
        // Chromium's sandbox refuses to run as root.
        .args(is_root().then_some("--no-sandbox"))
        .arg(format!(
            "--user-data-dir={}",
            scratch.path("profile").display()
        ))
        .arg(scratch.path("probed.html"))
        .stdout(File::create(&dom).unwrap())
        .stderr(File::create(&log).unwrap())
        .spawn();
    let mut chromium = match started {
        Err(error) if error.kind() == ErrorKind::NotFound && !required => {
            // Unlike `eprintln!`, this is not hidden when the test passes.
            let notice = b"skipped a browser test: put chromium on PATH, or set DSV_CHROMIUM\n";
            std::io::stderr().write_all(notice).unwrap();
            return None;
        }
        started => started.expect("Chromium does not start; put it on PATH, or set DSV_CHROMIUM"),
    };
    if chromium.wait_timeout(PATIENCE).unwrap().is_none() {
        chromium.kill().unwrap();
    }
    let status = chromium.wait().unwrap();
    assert!(
        status.success(),
        "Chromium ended with {status}: {}",
        fs::read_to_string(log).unwrap()
    );
    Some(fs::read_to_string(dom).unwrap())
}

fn is_root() -> bool {
    let id = Command::new("id").arg("-u").output();
    id.is_ok_and(|output| output.stdout.trim_ascii() == b"0")
}

//! Guards against a page that grows with the run, or that loses the wrong things when thinned.

use serde_json::{Value, json};

use crate::browser::check;
use crate::fixture::{self, Scratch};

fn column(rows: &Value, field: &str) -> Vec<u64> {
    let rows = rows.as_array().unwrap();
    rows.iter()
        .map(|row| row[field].as_u64().unwrap())
        .collect()
}

#[test]
fn a_long_run_makes_a_small_page_that_keeps_its_ends_and_short_spells() {
    let scratch = Scratch::new();
    fixture::dense(&scratch.path("run"), 100_000);
    let snapshot = |index: u32| json!({"step": 10 * index, "blocks": [{"sparse": index != 4321, "density": [0.5]}]});
    fixture::write(
        scratch.path("run/attention.jsonl"),
        fixture::lines((1..=10_000).map(snapshot)),
    );
    scratch.report(&["run"]).unwrap();
    assert!(scratch.page().len() < 150_000, "{}", scratch.page().len());

    let run = &scratch.data()["runs"][0];
    assert_eq!(run["curves"]["heldOut"][0], json!([5.0, 10.0, 2.0]));
    assert_eq!(
        run["curves"]["heldOut"][599],
        json!([100_000.0, 200_000.0, 0.0001])
    );
    // The mean of the first 167 steps.
    assert_eq!(run["curves"]["density"][0], json!([84.0, 168.0, 1.0]));
    let evenly: Vec<u64> = (10..100_000).step_by(1280).chain([100_000]).collect();
    assert_eq!(column(&run["attention"]["snapshots"], "step"), evenly);
    assert_eq!(
        column(&run["attention"]["decisions"], "step"),
        [10, 43_210, 43_220]
    );
}

#[test]
fn samples_keep_to_their_budget_and_the_page_says_what_is_left_out() {
    let scratch = Scratch::new();
    fixture::dense(&scratch.path("run"), 10);
    for step in 1..=10 {
        fixture::samples(&scratch.path("run"), step, &["a"], &fixture::gif());
    }
    // Either of these fits in the budget, but not both.
    let mut large = fixture::gif();
    large.resize(13 << 20, 0);
    for step in [4, 10] {
        fixture::samples(&scratch.path("run"), step, &["a"], &large);
    }
    scratch.report(&["run"]).unwrap();
    assert_eq!(
        column(&scratch.data()["gallery"]["pictures"], "step"),
        [10, 7, 1]
    );
    let note = "Left out: 6 samples from other steps, and 1 sample that did not fit in 24 MiB. They are in the runs' folders.";
    check(&scratch, &[("texts('#samples .note')", json!([note]))], &[]);
}

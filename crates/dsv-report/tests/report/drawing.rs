//! Guards against a page that draws wrong numbers or ignores its controls.

use serde_json::json;

use crate::browser::check;
use crate::fixture::{self, Scratch};

/// The dense run is the longer, so the two must be compared before its end.
fn two_runs() -> Scratch {
    let scratch = Scratch::new();
    fixture::dense(&scratch.path("dense"), 40);
    fixture::sparse(&scratch.path("sparse"));
    fixture::samples(
        &scratch.path("dense"),
        20,
        &["a red square"],
        &fixture::gif(),
    );
    assert_eq!(scratch.report(&["dense", "sparse"]), Ok(vec![]));
    scratch
}

#[test]
fn tables_and_curves_hold_the_runs_numbers() {
    let summary = json!([
        ["dense", "0.2500 at 40", "–", "–", "80 s", "40", "–"],
        [
            "sparse",
            "0.5100 at 20",
            "+2.00% at 20",
            "0.250",
            "30 s",
            "20",
            "10"
        ],
    ]);
    let settings = json!([
        ["model.preset", "tiny", "tiny"],
        ["attention.mode", "dense", "dsv"],
        ["seed", "7", "7"],
        ["attention.density", "–", "0.25"],
    ]);
    let parts = json!([
        ["dense, stage 1", "–", "–", "–", "–", "–", "2000.0"],
        ["sparse, stage 1", "–", "–", "–", "–", "–", "2000.0"],
        [
            "sparse, stage 2",
            "250.0",
            "500.0",
            "125.0",
            "125.0",
            "1000.0",
            "1000.0"
        ],
    ]);
    // The dense run's line spans the axis from step 1 to step 40.
    let switch_step = "{ let [line, mark] = ['.curve', '.switch']
        .map(part => all(chart('Training loss by step') + ' ' + part)[0].getBBox());
        return Math.round(1 + 39 * (mark.x - line.x) / line.width) }";
    let checks = [
        ("rows('#summary')", summary),
        (
            "texts('.warnings li')",
            json!(["sparse: the loss was not finite on 1 step"]),
        ),
        ("rows('#settings')", settings),
        ("rows('#time')", parts),
        (
            "all('.bars > :last-child span').map(part => part.style.width)",
            json!(["12.5%", "25%", "6.25%", "6.25%"]),
        ),
        (
            "press('Held-out loss by step', 'End')",
            json!("dense: 0.2500 at step 40 · sparse: 0.5100 at step 20"),
        ),
        (
            "press('Held-out loss by time', 'End')",
            json!("dense: 0.2500 at 80 s · sparse: 0.5100 at 30 s"),
        ),
        (
            "texts('#loss .switch').slice(0, 2)",
            json!([
                "sparse: stage 1 ends at step 10",
                "sparse: stage 1 ends at 20 s"
            ]),
        ),
        (&format!("(() => {switch_step})()"), json!(10)),
        (
            "press('Density', 'End')",
            json!("dense: 1.000 at step 40 · sparse: 0.2000 at step 20"),
        ),
        ("press('Recall', 'Home')", json!("sparse: 0.7500 at step 5")),
        (
            "press(`The selector's skill`, 'End')",
            json!("sparse: 0.9500 at step 20"),
        ),
        (
            "press(`The guard's gap`, 'End')",
            json!("sparse: 1.500 at step 15"),
        ),
        (
            "press(`The guard's boost`, 'End')",
            json!("sparse: 1.250 at step 15"),
        ),
        (
            "set('loss', 'smoothing', 0), press('Training loss by step', 'End')",
            json!("dense: 0.2500 at step 40 · sparse: 0.5100 at step 20"),
        ),
        // The means of the last three steps.
        (
            "set('loss', 'smoothing', 1), press('Training loss by step', 'End')",
            json!("dense: 0.2565 at step 40 · sparse: 0.5378 at step 20"),
        ),
        (
            "window.before = paths('#loss .curve'), set('loss', 'log', true),
             paths('#loss .curve').filter(path => !before.includes(path)).length",
            json!(8),
        ),
        (
            "press('Gap to dense', 'Home')",
            json!("sparse: 2.000 at step 5"),
        ),
        (
            "set('loss', 'skip', 0.25), press('Gap to dense', 'Home')",
            json!("sparse: 2.000 at step 15"),
        ),
    ];
    check(&two_runs(), &checks, &[]);
}

#[test]
fn heads_decisions_keys_and_samples_follow_their_controls() {
    let map = |first: [&str; 3], second: [&str; 3]| {
        json!([
            ["block 0", first[0], first[1], first[2]],
            ["block 1", second[0], second[1], second[2]]
        ])
    };
    let spells = json!([
        "block 0: dense for steps 1 to 10",
        "block 0: sparse for steps 11 to 15",
        "block 0: dense for steps 16 to 20",
        "block 1: dense for steps 1 to 10",
        "block 1: sparse for steps 11 to 20",
    ]);
    let lit = "all('#keys .shade').map(shade => [0, 1].map(y => [0, 1, 2].map(x =>
        shade.isPointInFill(new DOMPoint(x + 0.5, y + 0.5)) ? '.' : '#').join('')).join(' '))";
    let pictures = "all('#samples img').map(image => image.alt)";
    let checks = [
        (
            "rows('#heads')",
            map(["0.50", "0.60", "dense"], ["0.70", "0.80", "sparse"]),
        ),
        (
            "set('heads', 'step', 0), rows('#heads')",
            map(["–", "–", "dense"], ["–", "–", "dense"]),
        ),
        (
            "set('heads', 'step', 1), rows('#heads')",
            map(["0.10", "0.20", "sparse"], ["0.30", "0.40", "sparse"]),
        ),
        (
            "set('heads', 'measure', 1), rows('#heads')",
            map(["0.50", "0.40", "sparse"], ["0.30", "0.20", "sparse"]),
        ),
        ("texts('#dispatch rect')", spells),
        (lit, json!(["#.. #..", "#.. #.."])),
        (
            &format!("set('keys', 'head', 1), {lit}"),
            json!(["#.. ...", "..# ..#"]),
        ),
        (
            &format!("set('keys', 'block', 1), {lit}"),
            json!([".#. ...", "... ..."]),
        ),
        (
            "set('keys', 'group', 1), paths('#keys .queries')",
            json!(["", "M2 1h1M2 2h1M2 1v1M3 1v1"]),
        ),
        ("texts('#keys [name=block] option')", json!(["0", "5"])),
        (
            pictures,
            json!(["dense at step 20", "sparse at step 20", "sparse at step 10"]),
        ),
        (
            &format!("set('samples', 'prompt', 1), {pictures}"),
            json!(["sparse at step 20", "sparse at step 10"]),
        ),
    ];
    check(&two_runs(), &checks, &[]);
}

#[test]
fn the_run_menus_switch_between_runs_of_different_shapes() {
    let scratch = Scratch::new();
    fixture::sparse(&scratch.path("large"));
    fixture::dense(&scratch.path("small"), 5);
    let profile =
        json!({"step": 5, "blocks": [{"sparse": false, "density": [1], "sparsity": [0.9]}]});
    fixture::write(
        scratch.path("small/attention.jsonl"),
        fixture::lines([profile]),
    );
    let mut keys = fixture::keys();
    keys["groups"] = json!([{"queries": [0, 2], "blocks": [{"block": 0, "heads": [[[0, 3]]]}]}]);
    fixture::write(scratch.path("small/keys.json"), keys.to_string());
    scratch.report(&["large", "small"]).unwrap();
    let checks = [
        (
            "set('heads', 'run', 1), rows('#heads')",
            json!([["block 0", "0.90", "dense"]]),
        ),
        (
            "['group', 'block', 'head', 'run'].map(name => set('keys', name, 1)), texts('#keys .note')",
            json!(["At step 20, these 2 queries attend to 3 of 12 keys (25.0%)."]),
        ),
    ];
    check(&scratch, &checks, &[]);
}

//! Guards against a page that runs a caption, or fails on runs with little in them.

use serde_json::json;

use crate::browser::check;
use crate::fixture::{self, HOSTILE, Scratch};

#[test]
fn captions_and_names_stay_text_and_nothing_is_fetched() {
    let scratch = Scratch::new();
    let name = if cfg!(windows) {
        "&amp; 'x'"
    } else {
        "<img src=x onerror=\"throw 1\">"
    };
    fixture::sparse(&scratch.path(name));
    fixture::write(scratch.path("beside.gif"), fixture::gif());
    scratch.report(&[name]).unwrap();
    let checks = [
        (
            "all('main img').map(image => image.naturalWidth)",
            json!([1, 1, 1, 1]),
        ),
        (
            "set('samples', 'prompt', 1), texts('.caption')",
            json!([HOSTILE, HOSTILE]),
        ),
        ("rows('#summary')[0][0]", json!(name)),
        ("all('[onerror], main script').length", json!(0)),
        ("new Image().src = 'beside.gif'", json!("beside.gif")),
    ];
    check(&scratch, &checks, &["blocked by img-src"]);
}

#[test]
fn runs_of_one_step_or_none_make_a_sensible_page() {
    let scratch = Scratch::new();
    fixture::dense(&scratch.path("one"), 1);
    fixture::dense(&scratch.path("none"), 0);
    fixture::write(scratch.path("one/sample.gif"), fixture::gif());
    scratch.report(&["one", "none"]).unwrap();
    let checks = [
        (
            "rows('#summary')[0]",
            json!(["one", "–", "–", "–", "2 s", "1", "–"]),
        ),
        (
            "all(chart('Training loss by time') + ' circle').length",
            json!(1),
        ),
        (
            "texts('#loss .note')",
            json!([
                "Not measured at these steps.",
                "Not measured at these steps."
            ]),
        ),
        (
            "texts('#keys .note')",
            json!(["No run recorded which keys it selected."]),
        ),
        (
            "all('#samples img').map(image => image.alt)",
            json!(["one at step 1"]),
        ),
    ];
    check(&scratch, &checks, &[]);

    scratch.report(&["none"]).unwrap();
    check(
        &scratch,
        &[(
            "texts('#time .note')",
            json!(["No run has finished a step."]),
        )],
        &[],
    );
}

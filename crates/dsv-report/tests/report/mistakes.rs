//! Guards against a panic, a lost page or a vague message when the input is wrong.

use std::fs;
use std::path::Path;

use dsv_report::{Error, write_page};
use serde_json::{Value, json};

use crate::fixture::{self, Scratch, write};

const INDEX: &str = "samples/step-00000020/index.json";

/// A full run, `run`, with one file replaced.
fn with_file(file: &str, content: &str) -> Scratch {
    let scratch = Scratch::new();
    fixture::sparse(&scratch.path("run"));
    write(scratch.path("run").join(file), content);
    scratch
}

fn assert_says(message: impl ToString, parts: &[&str]) {
    let message = message.to_string().replace('\\', "/");
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn a_bad_output_is_refused_before_any_run_is_read() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("folder.html")).unwrap();
    let refusal = |out| write_page(&["no such run"], &scratch.path(out)).unwrap_err();
    assert_says(refusal("run.toml"), &["run.toml", ".html or .htm"]);
    assert_says(
        refusal("absent/page.html"),
        &["there is no folder", "absent"],
    );
    assert_says(refusal("folder.html"), &["is a folder"]);
    assert_says(refusal("page.HTM"), &["no such run", "no run.toml"]);
    let nothing: [&Path; 0] = [];
    assert_says(
        write_page(&nothing, &scratch.path("page.html")).unwrap_err(),
        &["at least one run"],
    );
}

#[test]
fn a_damaged_required_file_is_an_error_and_the_old_page_stays() {
    let scratch = with_file("run.toml", "seed = ");
    write(scratch.path("page.html"), "old");
    assert_says(
        scratch.report(&["run"]).unwrap_err(),
        &["run.toml", "line 1"],
    );
    assert_eq!(scratch.page(), "old");
}

#[test]
fn a_damaged_line_of_the_metrics_is_left_out_with_a_warning() {
    let step = |step| {
        format!(
            "{}\n",
            json!({"step": step, "stage": 1, "loss": 1, "seconds": 1})
        )
    };
    for bad in ["{\"step\":3}\n".to_owned(), step(1), step(9)] {
        let scratch = with_file("metrics.jsonl", &[step(1), step(2), bad, step(4)].concat());
        assert_says(
            scratch.report(&["run"]).unwrap().concat(),
            &["metrics.jsonl is damaged", "line 3"],
        );
        assert_eq!(scratch.data()["runs"][0]["seconds"], 3.0);
    }
}

#[test]
fn a_newer_version_is_refused_whatever_its_shape() {
    let newer = "{\"version\":3,\"step\":\"last\"}\n";
    for (file, content) in [
        ("run.toml", "version = 3"),
        ("attention.jsonl", newer),
        ("keys.json", newer),
        (INDEX, newer),
    ] {
        let scratch = with_file(file, content);
        let path = scratch.path("run").join(file);
        assert_eq!(
            scratch.report(&["run"]),
            Err(Error::Newer { path, version: 3 })
        );
    }
}

#[test]
fn a_run_in_progress_gives_no_warning() {
    let scratch = with_file("samples/.partial-1/index.json", "{");
    for file in ["run/metrics.jsonl", "run/attention.jsonl"] {
        let whole = fs::read_to_string(scratch.path(file)).unwrap();
        write(scratch.path(file), whole + r#"{"step":2"#);
    }
    assert_eq!(scratch.report(&["run"]), Ok(vec![]));
    let run = &scratch.data()["runs"][0];
    assert_eq!(
        (&run["steps"], &run["attention"]["allSnapshots"]),
        (&json!(20), &json!(3))
    );
}

#[test]
fn a_damaged_optional_file_is_left_out_with_a_warning() {
    let keys = |field: &str, value: Value| {
        let mut keys = fixture::keys();
        *keys.pointer_mut(field).unwrap() = value;
        keys.to_string()
    };
    let index = |file| json!({"step": 20, "samples": [{"file": file, "prompt": ""}]}).to_string();
    for (file, content, cause) in [
        (
            "attention.jsonl",
            "{\"step\":1,\"blocks\":[]}\n".into(),
            "line 1: there are no blocks",
        ),
        ("keys.json", "{".into(), "EOF"),
        (
            "keys.json",
            keys("/order/0", json!(3)),
            "each token of a 2x2x3 grid once",
        ),
        ("keys.json", keys("/grid/0", json!(u64::MAX)), "each token"),
        (
            "keys.json",
            keys("/groups/0/queries", json!([4, 13])),
            "[4, 13] is not a range of 12",
        ),
        ("keys.json", keys("/groups/0/blocks", json!([])), "is empty"),
        (
            "keys.json",
            keys("/frames", json!([])),
            "0 frames for a grid of 2",
        ),
        (
            "keys.json",
            keys("/frames/1", json!("\" onload=")),
            "frame 1 is not",
        ),
        (
            INDEX,
            index("../step-00000010/00.gif"),
            "not a plain file name",
        ),
        (INDEX, index("/00.gif"), "not a plain file name"),
        (INDEX, index(".."), "not a plain file name"),
        (
            "samples/step-00000020/00.gif",
            "text".into(),
            "is not a picture",
        ),
    ] {
        let scratch = with_file(file, &content);
        let warnings = scratch.report(&["run"]).unwrap();
        assert_eq!(warnings.len(), 1, "{cause}");
        assert_says(&warnings[0], &[file, cause]);
        assert_eq!(scratch.data()["warnings"], json!(warnings));
    }
}

#[cfg(unix)]
#[test]
fn a_sample_that_is_a_link_is_not_followed() {
    let scratch = with_file("samples/step-00000020/00.gif", "");
    let link = scratch.path("run/samples/step-00000020/00.gif");
    write(scratch.path("private.gif"), fixture::gif());
    fs::remove_file(&link).unwrap();
    std::os::unix::fs::symlink(scratch.path("private.gif"), link).unwrap();
    assert_says(
        &scratch.report(&["run"]).unwrap()[0],
        &["00.gif", "not a plain file"],
    );
    assert_eq!(
        scratch.data()["gallery"]["pictures"]
            .as_array()
            .unwrap()
            .len(),
        3
    );
}

#[test]
fn runs_with_equal_names_get_distinct_labels() {
    let scratch = Scratch::new();
    let runs = ["a/001", "b/001", "a/002", "a/002/../002"];
    runs.iter()
        .for_each(|run| fixture::dense(&scratch.path(run), 1));
    scratch.report(&runs).unwrap();
    let data = scratch.data();
    let label = |run: usize| {
        data["runs"][run]["label"]
            .as_str()
            .unwrap()
            .replace('\\', "/")
    };
    assert_eq!(
        [0, 1, 2, 3].map(label),
        ["a/001", "b/001", "002", "002 (2)"]
    );
}

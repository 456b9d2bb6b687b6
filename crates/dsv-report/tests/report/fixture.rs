//! Small run folders whose numbers are easy to follow.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tempfile::TempDir;

/// Would run a script or end an element, if it were taken for markup or for a placeholder.
pub const HOSTILE: &str =
    r#"</script><!--<script><img src=x onerror="throw 1"> 'é' &amp; /* script */"#;
/// One pixel each.
const PNG: &str =
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGNoaGgAAAMEAYFL09IQAAAAAElFTkSuQmCC";
const GIF: &str = "R0lGODlhAQABAIAAAICAgAAAACwAAAAAAQABAAACAkQBADs=";

pub fn gif() -> Vec<u8> {
    BASE64_STANDARD.decode(GIF).unwrap()
}

pub fn write(path: PathBuf, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

pub fn lines(values: impl IntoIterator<Item = Value>) -> String {
    values
        .into_iter()
        .map(|value| format!("{value}\n"))
        .collect()
}

/// A run with only the required files. Each step takes 2 s, and every fifth has a held-out loss.
pub fn dense(run: &Path, steps: u32) {
    let line = |step: u32| {
        let loss = 10.0 / f64::from(step);
        let held_out = step.is_multiple_of(5).then_some(loss);
        format!(
            r#"{{"step":{step},"stage":1,"loss":{loss},"density":1,"seconds":2,"held_out_loss":{}}}"#,
            json!(held_out)
        ) + "\n"
    };
    write(run.join("run.toml"), settings("dense"));
    write(
        run.join("metrics.jsonl"),
        (1..=steps).map(line).collect::<String>(),
    );
}

/// 20 steps with every file. Stage 2 starts at step 11, and its steps take 1 s.
pub fn sparse(run: &Path) {
    write(run.join("run.toml"), settings("dsv") + "density = 0.25\n");
    let metrics = lines((1..=20).map(sparse_step));
    // `json!` would sort the parts.
    let parts = r#"{"forward":0.25,"backward":0.5,"data":0.125}"#;
    write(
        run.join("metrics.jsonl"),
        metrics.replace("\"PARTS\"", parts),
    );
    let block = |sparse, density: [f64; 2], sparsity: &[f64]| json!({"sparse": sparse, "density": density, "sparsity": sparsity});
    let unprofiled = || block(false, [1.0; 2], &[]);
    let snapshots = [
        (0, [unprofiled(), unprofiled()]),
        (
            10,
            [
                block(true, [0.5, 0.4], &[0.1, 0.2]),
                block(true, [0.3, 0.2], &[0.3, 0.4]),
            ],
        ),
        (
            15,
            [
                block(false, [1.0; 2], &[0.5, 0.6]),
                block(true, [0.25, 0.15], &[0.7, 0.8]),
            ],
        ),
    ];
    let snapshot =
        |(step, blocks)| json!({"version": 1, "step": step, "sparse_below": 0.6, "blocks": blocks});
    write(run.join("attention.jsonl"), lines(snapshots.map(snapshot)));
    write(run.join("keys.json"), keys().to_string());
    for step in [10, 20] {
        samples(run, step, &["a red square", HOSTILE], &gif());
    }
}

fn settings(mode: &str) -> String {
    format!(
        "version = 1\nseed = 7\n[model]\npreset = 'tiny'\nlayers = 2\n[attention]\nmode = '{mode}'\n"
    )
}

fn sparse_step(step: u32) -> Value {
    let (stage, seconds, density) = match step {
        ..=10 => (1, 2, 1.0),
        11..=15 => (2, 1, 0.3),
        _ => (2, 1, 0.2),
    };
    let loss = 10.2 / f64::from(step);
    let mut line = json!({"step": step, "stage": stage, "seconds": seconds, "density": density, "from_a_later_release": []});
    line["loss"] = json!((step != 3).then_some(loss));
    if step.is_multiple_of(5) {
        line["held_out_loss"] = json!(loss);
        (line["recall"], line["skill"]) = (json!(0.75), json!(0.95));
    }
    if step == 15 {
        line["parts"] = json!("PARTS");
        line["guard"] =
            json!({"gap": 0.03, "smoothed_gap": 0.015, "tolerance": 0.02, "boost": 1.25});
    }
    line
}

/// Two frames of 2x3 tokens. The sequence takes both frames' first column, then the next.
pub fn keys() -> Value {
    let blocks = json!([
        {"block": 0, "heads": [[[0, 4]], [[0, 1], [10, 12]]]},
        {"block": 5, "heads": [[[0, 12]], [[4, 5]]]},
    ]);
    json!({
        "version": 1, "step": 20, "caption": HOSTILE, "grid": [2, 2, 3],
        "order": [0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11],
        "groups": [{"queries": [0, 4], "blocks": blocks}, {"queries": [11, 12], "blocks": blocks}],
        "frames": [PNG, PNG],
    })
}

/// Returns the step's folder.
pub fn samples(run: &Path, step: u32, prompts: &[&str], gif: &[u8]) -> PathBuf {
    let folder = run.join(format!("samples/step-{step:08}"));
    let mut entries = Vec::new();
    for (index, prompt) in prompts.iter().enumerate() {
        let file = format!("{index:02}.gif");
        write(folder.join(&file), gif);
        entries.push(json!({"file": file, "prompt": prompt}));
    }
    write(
        folder.join("index.json"),
        json!({"version": 1, "step": step, "samples": entries}).to_string(),
    );
    folder
}

/// A temporary folder for runs and their page.
pub struct Scratch(TempDir);

impl Scratch {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Writes `page.html`, and returns the warnings.
    pub fn report(&self, runs: &[&str]) -> Result<Vec<String>, dsv_report::Error> {
        let runs: Vec<PathBuf> = runs.iter().map(|run| self.path(run)).collect();
        dsv_report::write_page(&runs, &self.path("page.html"))
    }

    pub fn page(&self) -> String {
        fs::read_to_string(self.path("page.html")).unwrap()
    }

    /// What the page's scripts are given.
    pub fn data(&self) -> Value {
        let page = self.page();
        let (_, rest) = page.split_once(r#"type="application/json">"#).unwrap();
        serde_json::from_str(rest.split_once("</script>").unwrap().0).unwrap()
    }
}

//! Guards what a run leaves for its report, and the commands that show or describe a run.

use std::fs;

use serde_json::Value;

use crate::Folder;

const TRAIN: &str = "train short.toml --limit 8 --dense-steps 4 --density 0.5 --set sample.every=4";

impl Folder {
    pub fn read_json(&self, name: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(name)).unwrap()).unwrap()
    }

    pub fn names(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap().flatten();
        let mut names = Vec::from_iter(entries.map(|it| it.file_name().into_string().unwrap()));
        names.sort();
        names
    }

    fn attention_lines(&self) -> Vec<Value> {
        let text = fs::read_to_string(self.path("run/attention.jsonl")).unwrap();
        let lines = text.lines().map(|line| serde_json::from_str(line).unwrap());
        lines.collect()
    }
}

#[test]
fn a_run_records_samples_budgets_keys_and_times_and_the_report_reads_them_all() {
    let folder = Folder::new();
    folder.dsv(&format!(
        "{TRAIN} --out run --steps 10 --prompt </script>red --prompt blue"
    ));
    let steps = ["step-00000004", "step-00000008", "step-00000010"];
    assert_eq!(folder.names("run/samples"), steps);
    let index = folder.read_json("run/samples/step-00000010/index.json");
    assert_eq!(index["samples"][1]["prompt"], "blue");
    folder.dsv("sample run --device cpu --prompt blue --seed 1 --out blue.gif");
    let [during, after] = ["run/samples/step-00000010/01.gif", "blue.gif"];
    assert!(fs::read(folder.path(during)).unwrap() == fs::read(folder.path(after)).unwrap());

    let lines = folder.attention_lines();
    let sparse = |line: &Value| (line["step"].as_u64(), line["blocks"][1]["sparse"] == true);
    assert_eq!(
        Vec::from_iter(lines.iter().map(sparse)),
        [(Some(1), false), (Some(4), true), (Some(10), true)]
    );

    // Half of 256 keys, in a group of 32.
    let keys = folder.read_json("run/keys.json");
    let len = |range: &Value| range[1].as_u64().unwrap() - range[0].as_u64().unwrap();
    let ranges = keys["groups"][0]["blocks"][1]["heads"][1].as_array();
    assert_eq!(ranges.unwrap().iter().map(len).sum::<u64>(), 128);
    assert_eq!(len(&keys["groups"][0]["queries"]), 32);
    assert_eq!(keys["frames"].as_array().unwrap().len(), 4);

    let text = fs::read_to_string(folder.path("run/metrics.jsonl")).unwrap();
    let timed: Value = serde_json::from_str(text.lines().nth(6).unwrap()).unwrap();
    let parts = timed["parts"].as_object().unwrap().values();
    let sum: f64 = parts.map(|part| part.as_f64().unwrap()).sum();
    assert!(0.0 < sum && sum <= timed["seconds"].as_f64().unwrap());
    assert_eq!(folder.names("run/tensorboard").len(), 1);

    folder.dsv(&format!("{TRAIN} --out dense --attention dense"));
    let (out, warnings) = folder.dsv("report dense run --out both.html");
    assert_eq!((out.as_str(), warnings.as_str()), ("both.html\n", ""));
    let page = fs::read_to_string(folder.path("both.html")).unwrap();
    assert!(page.contains(keys["frames"][0].as_str().unwrap()));
    assert!(!page.contains("</script>red"));
    folder.refuses("report nowhere --out page.html", "nowhere");
    folder.refuses("report run --out run/run.toml", ".html");

    // The records of steps whose weights are lost go with them.
    fs::remove_file(folder.checkpoint("run", 10)).unwrap();
    folder.dsv("train --out run --resume --device cpu --steps 9");
    assert_eq!(folder.names("run/samples")[2..], ["step-00000009"]);
    assert_eq!(folder.attention_lines()[2]["step"], 9);
    assert_eq!(folder.attention_lines().len(), 3);
}

#[test]
fn the_printed_config_is_the_one_that_a_run_keeps() {
    let folder = Folder::new();
    let (printed, _) = folder.dsv("config short.toml --steps 1 --limit 2 --set sample.aspect=1:1");
    fs::write(folder.path("whole.toml"), &printed).unwrap();
    folder.dsv("train whole.toml --device cpu --out run");
    let kept = fs::read_to_string(folder.path("run/run.toml")).unwrap();
    assert_eq!(printed, kept);
    folder.refuses("config --set train.stepz=1", "train.steps");
}

#[test]
fn every_command_has_examples_and_completions() {
    let folder = Folder::new();
    let (help, completions) = (folder.dsv("--help").0, folder.dsv("completions fish").0);
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let names = listed.map_while(|line| line.split_whitespace().next());
    let names = Vec::from_iter(names.filter(|name| *name != "help"));
    assert!(names.contains(&"report"), "{help}");
    for name in names {
        let help = folder.dsv(&format!("{name} --help")).0;
        let examples = help.split_once("\nExample").unwrap().1;
        let flags = examples
            .split_whitespace()
            .filter(|it| it.starts_with("--"));
        for flag in flags {
            assert!(help.contains(&format!("      {flag}")), "{name} {flag}");
        }
        assert!(completions.contains(&format!("-a \"{name}\"")), "{name}");
    }
}

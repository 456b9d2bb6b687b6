//! Guards against a user's mistake ending in a panic, a vague message or a lost run.

use std::fs;

use crate::Folder;

impl Folder {
    /// The command fails with one line of error, which holds `cause`. It sees no GPU and no FFmpeg.
    pub fn refuses(&self, args: &str, cause: &str) {
        let output = self
            .command(args)
            .env("CUDA_VISIBLE_DEVICES", "")
            .env("VK_DRIVER_FILES", self.path("no-driver.json"))
            .env(
                "__EGL_VENDOR_LIBRARY_FILENAMES",
                self.path("no-driver.json"),
            )
            .env("PATH", "")
            .output()
            .unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert_eq!(output.status.code(), Some(1), "{args}: {log}");
        let from_error: Vec<_> = log
            .lines()
            .skip_while(|line| !line.starts_with("error: "))
            .collect();
        assert!(
            from_error.len() == 1 && from_error[0].contains(cause),
            "{args}: {log}"
        );
        assert!(!log.contains("panicked"), "{args}: {log}");
    }
}

#[test]
fn a_mistake_gets_one_message_and_starts_no_run() {
    let folder = Folder::new();
    fs::create_dir_all(folder.path("empty")).unwrap();
    for (name, text) in [
        ("typo.toml", "[train]\nlearning_rat = 0.1"),
        ("table.toml", "[trian]\nsteps = 1"),
        ("misplaced.toml", "steps = 1"),
        ("nested.toml", "[attention]\ndensty = 0.5"),
        ("type.toml", "[train]\nsteps = 'many'"),
        ("syntax.toml", "seed = 1\n[train"),
        ("future.toml", "version = 99"),
        ("rows.csv", "videoid,name\n1,rain"),
        ("1.mp4", "video"),
    ] {
        fs::write(folder.path(name), text).unwrap();
    }
    for (args, cause) in [
        ("train nowhere.toml", "nowhere.toml does not exist"),
        ("train --data nowhere", "nowhere does not exist"),
        (
            "train --data rows.csv --videos nowhere",
            "nowhere does not exist",
        ),
        ("train --data rows.csv", "need FFmpeg"),
        ("train --data empty", "no usable clip"),
        (
            "train typo.toml",
            "`train.learning_rat`; did you mean `train.learning_rate`?",
        ),
        ("train table.toml", "did you mean `train`?"),
        ("train misplaced.toml", "did you mean `train.steps`?"),
        ("train nested.toml", "did you mean `attention.density`?"),
        ("train type.toml", "train.steps: invalid type"),
        ("train syntax.toml", "line 2"),
        ("train future.toml", "use a newer dsv"),
        ("train --size 8x30x64", "multiples of 4; try 8x32x64"),
        ("train --size 0x32x32", "at least 1"),
        ("train --size 256", "FRAMESxHEIGHTxWIDTH"),
        ("train --size 9999x9999x9999", "1024 frames"),
        ("train --model huge", "tiny, small"),
        ("train --limit 0", "limit of 0"),
        ("train --filter (", "not a regular expression"),
        (
            "train --min-seconds 9 --max-seconds 2",
            "no range of durations",
        ),
        (
            "train --set data.subset.limt=3",
            "did you mean `data.subset.limit`?",
        ),
        ("train --set data.aspects=['wide']", "WIDTH:HEIGHT"),
        ("train --steps 0", "train.steps is 0"),
        ("train --density 1.5", "density"),
        ("train --set train.learning_rate=nan", "train.learning_rate"),
        ("train --device cuda", "no CUDA device"),
        ("doctor --device cuda", "no CUDA device"),
        #[cfg(target_os = "linux")]
        ("train short.toml --device wgpu", "no wgpu adapter"),
        ("train --resume", "needs --out"),
        ("train --out rows.csv", "not a folder"),
        ("eval nowhere", "nowhere does not exist"),
        ("eval empty", "no run.toml"),
        ("sample empty --prompt x --out x.avi", ".gif or .mp4"),
    ] {
        folder.refuses(args, cause);
    }
    #[cfg(target_os = "linux")]
    folder.refuses(
        "train --device cpu --model 30b --set train.batch=1024",
        "GiB of memory",
    );
    assert!(!folder.path("runs").exists());
}

#[test]
fn a_run_is_never_overwritten_or_resumed_as_something_else() {
    let folder = Folder::new();
    folder.dsv("train short.toml --out run --steps 2");
    let files = [
        "run.toml",
        "metrics.jsonl",
        "sample.gif",
        "checkpoints/step-00000002.safetensors",
    ];
    let contents = || files.map(|name| fs::read(folder.path("run").join(name)).unwrap());
    let before = contents();

    folder.refuses("train short.toml --out run", "already holds a run");
    folder.refuses("train --out run --resume --size 4x32x64", "data.size");
    folder.refuses("train --out run --resume --model small", "model.preset");
    folder.refuses("train --out run --resume --seed 1", "seed = 0");
    folder.refuses("train --out run --resume --steps 1", "at step 2");
    let lock = fs::File::create(folder.path("run/.lock")).unwrap();
    lock.lock().unwrap();
    folder.refuses("train --out run --resume", "another process");
    assert!(contents() == before);
}

#[test]
fn the_ready_configs_are_valid() {
    let folder = Folder::new();
    for entry in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../datasets")).unwrap() {
        let path = entry.unwrap().path();
        if path
            .extension()
            .is_some_and(|extension| extension == "toml")
        {
            fs::copy(path, folder.path("ready.toml")).unwrap();
            // Paths are looked at only once every setting has been accepted.
            folder.refuses(
                "prepare ready.toml --data nowhere",
                "nowhere does not exist",
            );
        }
    }
}

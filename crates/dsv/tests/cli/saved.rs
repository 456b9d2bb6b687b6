//! Reads what a run has written, with the safetensors crate rather than with dsv's own reader.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::{Dtype, SafeTensors};
use serde_json::Value;

use crate::Folder;

pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// The f32 tensors of a file whose names start with `prefix`, without it.
pub fn tensors(path: &Path, prefix: &str) -> Tensors {
    let bytes = fs::read(path).unwrap();
    let mut found = Tensors::new();
    for (name, view) in SafeTensors::deserialize(&bytes).unwrap().iter() {
        if let (Some(name), Dtype::F32) = (name.strip_prefix(prefix), view.dtype()) {
            let values = view.data().as_chunks().0.iter();
            let values = values.map(|&bytes| f32::from_le_bytes(bytes)).collect();
            found.insert(name.to_owned(), (view.shape().to_vec(), values));
        }
    }
    found
}

pub fn json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// One field of a file's metadata.
pub fn field(path: &Path, name: &str) -> Value {
    let (_, header) = SafeTensors::read_metadata(&fs::read(path).unwrap()).unwrap();
    serde_json::from_str(&header.metadata().as_ref().unwrap()[name]).unwrap()
}

impl Folder {
    pub fn checkpoint(&self, run: &str, step: usize) -> PathBuf {
        self.path(&format!("{run}/checkpoints/step-{step:08}.safetensors"))
    }

    /// The names in a run's folder of checkpoints, in order.
    pub fn checkpoints(&self, run: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(run).join("checkpoints"));
        let entries = entries.into_iter().flatten().flatten();
        let mut names =
            Vec::from_iter(entries.map(|entry| entry.file_name().into_string().unwrap()));
        names.sort();
        names
    }

    /// A run's metrics, without the timings.
    pub fn metrics(&self, run: &str) -> Vec<Value> {
        let text = fs::read_to_string(self.path(run).join("metrics.jsonl")).unwrap();
        let parse = |line| {
            let mut value: Value = serde_json::from_str(line).unwrap();
            value["seconds"].take();
            value["parts"].take();
            value
        };
        text.lines().map(parse).collect()
    }

    /// Both runs took each step once, measured the same, and ended in the same state.
    pub fn assert_same(&self, a: &str, b: &str) {
        let [ours, theirs] = [a, b].map(|run| self.metrics(run));
        assert_eq!(ours.len(), theirs.len());
        for (at, (mut ours, mut theirs)) in ours.iter().cloned().zip(theirs).enumerate() {
            assert_eq!(ours["step"], at + 1);
            // A run measures this at its last step, so one made in pieces has more of them.
            if ours["held_out_loss"].is_null() {
                theirs["held_out_loss"].take();
                ours["held_out_loss"].take();
            }
            assert_eq!(ours, theirs);
        }
        let [ours, theirs] = [a, b].map(|run| self.checkpoint(run, ours.len()));
        assert!(tensors(&ours, "") == tensors(&theirs, ""));
        for name in ["progress", "attention"] {
            assert_eq!(field(&ours, name), field(&theirs, name));
        }
        for name in ["sample.gif", "keys.json"] {
            let [a, b] = [a, b].map(|run| fs::read(self.path(run).join(name)).ok());
            assert!(a == b && (a.is_some() || name == "keys.json"), "{name}");
        }
    }
}

//! The profile and the dispatcher's decisions over time, from `attention.jsonl`.

use std::path::Path;

use serde::{Deserialize, Serialize, Serializer};

use super::files::json_lines;
use crate::Error;
use crate::thin::Sieve;

const MOST_SNAPSHOTS: usize = 100;
const MOST_CHANGES: usize = 500;

type Snapshot = crate::records::AttentionLine<Block>;

#[derive(Deserialize, Serialize)]
struct Block {
    sparse: bool,
    density: Vec<Share>,
    #[serde(default)]
    sparsity: Vec<Share>,
}

/// A number from 0 to 1, or `null` where it was not finite. The page gets three decimals.
#[derive(Deserialize)]
struct Share(Option<f32>);

impl Serialize for Share {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0
            .map(|share| (share * 1e3).round() / 1e3)
            .serialize(serializer)
    }
}

/// Which blocks are sparse after a step.
#[derive(Serialize)]
struct Decision {
    step: u64,
    sparse: Vec<bool>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Attention {
    snapshots: Vec<Snapshot>,
    all_snapshots: usize,
    /// Only where they change, so that a short spell is not lost between two snapshots.
    decisions: Vec<Decision>,
    all_decisions: usize,
}

impl Attention {
    /// `None` for a file with no whole line yet.
    pub fn read(path: &Path) -> Result<Option<Self>, Error> {
        let (mut snapshots, mut decisions) = (Sieve::new(MOST_SNAPSHOTS), Sieve::new(MOST_CHANGES));
        let mut before: Option<(u64, Vec<bool>)> = None;
        json_lines(path, |snapshot: Snapshot| {
            let step = snapshot.step;
            let sparse: Vec<bool> = snapshot.blocks.iter().map(|block| block.sparse).collect();
            match &before {
                _ if sparse.is_empty() => return Err("there are no blocks".into()),
                Some((last, _)) if step < *last => {
                    return Err(format!("step {step} follows step {last}"));
                }
                Some((_, last)) if last.len() != sparse.len() => {
                    return Err(format!("{} blocks follow {}", sparse.len(), last.len()));
                }
                Some((_, last)) if *last == sparse => {}
                _ => decisions.push(Decision {
                    step,
                    sparse: sparse.clone(),
                }),
            }
            before = Some((step, sparse));
            snapshots.push(snapshot);
            Ok(())
        })?;
        Ok(before.map(|_| Self {
            all_snapshots: snapshots.seen(),
            snapshots: snapshots.into_vec(),
            all_decisions: decisions.seen(),
            decisions: decisions.into_vec(),
        }))
    }
}

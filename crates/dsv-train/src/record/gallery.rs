//! Samples for fixed prompts, from the weights as they are during a run.

use std::fs;

use dsv_data::{Dataset, Example, VideoFile};
use dsv_dit::BlockModel;
use serde_json::json;

use super::{Records, VERSION, keys, write_json};
use crate::run::{KEYS, Run, SAMPLE, SAMPLES};
use crate::sample::VideoSampler;
use crate::step::TrainState;
use crate::{Error, Event, Ranks, Report};

/// Captions that are sampled when the config names no prompt.
const DEFAULT_PROMPTS: usize = 2;

pub(crate) struct Gallery<'a> {
    run: &'a Run,
    ranks: &'a Ranks,
    /// Held out, if any are.
    examples: &'a [Example],
}

impl<'a> Gallery<'a> {
    pub fn new(run: &'a Run, dataset: &'a Dataset, ranks: &'a Ranks) -> Self {
        let examples = match dataset.held_out.is_empty() {
            true => &dataset.train,
            false => &dataset.held_out,
        };
        Self {
            run,
            ranks,
            examples,
        }
    }

    /// All ranks take part. Rank 0, which has the `records`, writes the samples of the step just done, and
    /// replaces `sample.gif` and `keys.json`.
    pub fn add(
        &self,
        state: &TrainState<impl BlockModel>,
        mut records: Option<&mut Records>,
        report: &mut Report,
    ) -> Result<(), Error> {
        let step = state.progress.step;
        let network = &state.network;
        let model = &state.eval_model();
        let config = &network.config.sample;
        let captions = self.examples.iter().take(DEFAULT_PROMPTS);
        let prompts = match config.prompts.is_empty() {
            true => captions.map(|example| example.caption.as_str()).collect(),
            false => Vec::from_iter(config.prompts.iter().map(String::as_str)),
        };
        let folder = self.run.file(SAMPLES).join(format!("step-{step:08}"));
        let sampler = VideoSampler::new(network, model, self.ranks)?;
        let mut index = Vec::new();
        for (at, (prompt, text)) in prompts.iter().zip(sampler.embed(&prompts)?).enumerate() {
            let generated =
                sampler.generate(text, sampler.usual_size()?, config.seed + at as u64, report)?;
            let Some((video, records)) = generated.video.zip(records.as_deref_mut()) else {
                continue;
            };
            let name = format!("{at:02}.gif");
            let path = folder.join(&name);
            VideoFile::new(&path)?.write(&video)?;
            let gif = fs::read(&path).map_err(Error::io(&path))?;
            records.board.gif(step, &format!("samples/{at}"), &gif)?;
            if at == 0 {
                let newest = self.run.file(SAMPLE);
                dsv_data::write_atomically(&newest, |partial| fs::write(partial, &gif))?;
                let wrote = format!("wrote {} for {prompt:?}", newest.display());
                report(Event::Note(wrote));
            }
            index.push(json!({"file": name, "prompt": prompt}));
        }
        let keys = keys::attended(step, (network, model), self.examples, self.ranks)?;
        if records.is_none() {
            return Ok(());
        }
        // Last, since a folder without it is unfinished.
        let index = json!({"version": VERSION, "step": step, "samples": index});
        write_json(&folder.join("index.json"), &index)?;
        keys.map_or(Ok(()), |keys| write_json(&self.run.file(KEYS), &keys))
    }
}

/// Removes the samples of weights that were lost.
pub(super) fn forget_after(run: &Run, done: u64) -> Result<(), Error> {
    let folders = fs::read_dir(run.file(SAMPLES)).into_iter().flatten();
    for folder in folders.flatten() {
        let name = folder.file_name();
        let step = name.to_str().and_then(|name| name.strip_prefix("step-"));
        if step.and_then(|step| step.parse().ok()) > Some(done) {
            fs::remove_dir_all(folder.path()).map_err(Error::io(&folder.path()))?;
        }
    }
    Ok(())
}

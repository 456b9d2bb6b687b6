//! From a file of prompts to a folder that holds only videos, named as VBench expects.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use dsv_data::VideoFile;
use dsv_random::Key;
use serde::{Deserialize, Serialize, Serializer};

use crate::generate::{PROMPTS_AT_ONCE, generate};
use crate::sample::load;
use crate::trained::Trained;
use crate::{Error, Event, Ranks, Report, Settings};

const VERSION: u32 = 1;
const MOST_VIDEOS: usize = 1_000_000;
/// The longest file name on most file systems.
const NAME_BYTES: usize = 255;

/// The videos that [`sample_prompts`] makes of each prompt. The default is one MP4.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Takes {
    /// How many, each from other noise.
    pub count: usize,
    /// Whether they are GIFs, which need no FFmpeg.
    pub gif: bool,
}

impl Default for Takes {
    fn default() -> Self {
        Self {
            count: 1,
            gif: false,
        }
    }
}

/// One prompt a line. Blank lines and repeats are left out.
pub(crate) fn read_prompts(path: &Path) -> Result<Vec<String>, Error> {
    let text = dsv_data::read_text(path)?;
    let mut seen = HashSet::new();
    let lines = text.split(['\n', '\r']).map(str::trim);
    let prompts = lines.filter(|line| !line.is_empty() && seen.insert(*line));
    let prompts = Vec::from_iter(prompts.map(str::to_owned));
    if prompts.is_empty() || text.contains('\0') {
        return Err(Error::file(path, "this needs text with one prompt a line"));
    }
    Ok(prompts)
}

/// `PROMPT-TAKE.mp4`. A prompt that cannot stand in a file name is changed, and marked with its hash.
fn file_name(prompt: &str, take: usize, takes: Takes) -> String {
    let end = format!("-{take}.{}", if takes.gif { "gif" } else { "mp4" });
    let forbidden = if cfg!(windows) { "/\\<>:\"|?*" } else { "/" };
    let stem = prompt.replace(|it: char| it.is_control() || forbidden.contains(it), "_");
    if stem == prompt && !stem.starts_with('.') && stem.len() + end.len() <= NAME_BYTES {
        return stem + &end;
    }
    let end = format!("~{:016x}{end}", Key::new(0, prompt).bits(0));
    let stem = stem.trim_start_matches('.');
    stem[..stem.floor_char_boundary(NAME_BYTES - end.len())].to_owned() + &end
}

/// The list of a job's videos.
#[derive(Serialize, Deserialize)]
struct Index<Videos> {
    version: u32,
    step: u64,
    config: String,
    videos: Videos,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    file: String,
    prompt: String,
    seed: u64,
}

/// Entries that are made as they are written, since a million would fill gigabytes.
struct Entries<'a>(usize, &'a dyn Fn(usize) -> Entry);

impl Serialize for Entries<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq((0..self.0).map(self.1))
    }
}

/// An entry, of which only a hash is kept.
#[derive(PartialEq, Deserialize)]
#[serde(from = "Entry")]
struct Digest(u64);

impl From<Entry> for Digest {
    fn from(entry: Entry) -> Self {
        Self(Key::new(Key::new(entry.seed, &entry.file).bits(0), &entry.prompt).bits(0))
    }
}

/// Takes a new or empty folder, or one that an equal job began. Its index lies beside it.
fn claim(out: &Path, index: &Index<Entries>) -> Result<(), Error> {
    let absolute = std::path::absolute(out).map_err(Error::io(out))?;
    let path = PathBuf::from_iter(absolute.components()).with_added_extension("json");
    if let Ok(file) = File::open(&path) {
        // An earlier release wrote fewer keys, so both configs are completed.
        let complete = |config: &str| Settings::parse(config)?.resolve()?.to_toml();
        let Entries(count, entry) = index.videos;
        let is_same = |old: Index<Vec<Digest>>| {
            (old.version, old.step) == (index.version, index.step)
                && complete(&old.config).ok() == complete(&index.config).ok()
                && old
                    .videos
                    .into_iter()
                    .eq((0..count).map(|at| entry(at).into()))
        };
        if !serde_json::from_reader(BufReader::new(file)).is_ok_and(is_same) {
            let problem = "belongs to other prompts, weights or settings; choose another --out";
            return Err(Error::file(&path, problem));
        }
        dsv_common::remove_partial_files(out);
        return Ok(());
    }
    if out.is_file() || fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::file(out, "name a new or empty folder for --prompts"));
    }
    let write = |partial: &_| {
        let mut file = BufWriter::new(File::create(partial)?);
        serde_json::to_writer_pretty(&mut file, index)?;
        file.flush()
    };
    dsv_common::write_atomically(&path, write).map_err(Error::io(&path))
}

/// Samples each line of the file `prompts` into the folder `out`, and lists the videos in
/// `out.json`. Video number n, from 0, has the seed `sample.seed` + n. The same call again makes
/// only the videos that are missing.
pub fn sample_prompts(
    run: &Path,
    prompts: &Path,
    out: &Path,
    takes: Takes,
    settings: &Settings,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<(), Error> {
    ranks.run(|| {
        let prompts = read_prompts(prompts)?;
        let total = prompts.len().saturating_mul(takes.count);
        if !(1..=MOST_VIDEOS).contains(&total) {
            return Err(Error::Config(format!(
                "--takes {} gives {total} videos; ask for 1 to {MOST_VIDEOS}",
                takes.count
            )));
        }
        let prompt = |at: usize| prompts[at / takes.count].as_str();
        let name = |at: usize| file_name(prompt(at), at % takes.count, takes);
        if ranks.leads() {
            VideoFile::new(&out.join(name(0)))?;
        }
        let Trained {
            config,
            pipeline,
            step,
            ..
        } = load::<dsv_dit::Dit>(run, settings, &[], ranks, report)?;
        let seed = |at: usize| config.sample.seed + at as u64;
        let mut missing = Vec::new();
        if ranks.leads() {
            let entry = |at| Entry {
                file: name(at),
                prompt: prompt(at).to_owned(),
                seed: seed(at),
            };
            let index = Index {
                version: VERSION,
                step,
                config: config.to_toml()?,
                videos: Entries(total, &entry),
            };
            claim(out, &index)?;
            missing.extend((0..total).filter(|&at| !out.join(name(at)).exists()));
        }
        let missing = ranks.gather(missing)?.swap_remove(0);
        let mut done = total - missing.len();
        for chunk in missing.chunks(PROMPTS_AT_ONCE) {
            let texts = pipeline.encoders.embed_all(
                &Vec::from_iter(chunk.iter().map(|&at| prompt(at))),
                &config.sample.negative_prompt,
            )?;
            for (&at, text) in chunk.iter().zip(texts) {
                if let Some(video) =
                    generate(&pipeline, &config, text, seed(at), ranks, &mut drop)?.video
                {
                    VideoFile::new(&out.join(name(at)))?.write(&video)?;
                }
                done += 1;
                report(Event::Sampling { done, total });
            }
        }
        Ok(())
    })
}

//! Works through a data set's clips in parallel, skipping the bad ones.

use std::path::Path;

use rayon::prelude::*;

use crate::layout::Layout;
use crate::subset::Chooser;
use crate::tally::Tally;
use crate::{Clip, ClipError, Columns, Decoder, Error, Size, Subset};

/// Where clips come from, and which of them to use.
#[derive(Clone, Debug)]
pub struct Source {
    layout: Layout,
    subset: Subset,
    max_bad: f32,
}

/// News from a pass over a data set.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A line for the log.
    Note(String),
    /// A long listing is under way.
    #[non_exhaustive]
    Listing {
        /// Rows or files seen so far.
        rows: u64,
    },
    /// A clip is left out.
    #[non_exhaustive]
    Skipped {
        /// The clip's id.
        id: String,
        /// Why.
        reason: ClipError,
    },
    /// More clips have been read.
    #[non_exhaustive]
    Progress {
        /// Clips read so far.
        done: usize,
        /// Clips to read.
        total: usize,
    },
}

/// What a pass does about too many bad clips.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Excess {
    Stop,
    Warn,
}

impl Source {
    /// The built-in clips of coloured shapes in motion.
    pub fn rendered() -> Self {
        Self::new(Layout::Rendered)
    }

    /// Recognises a manifest, a tar shard, or a folder that holds one manifest, shards or clips. A
    /// manifest's videos are in `videos`, else in `videos/` or `video/` beside it, else in its own folder.
    pub fn open(path: &Path, videos: Option<&Path>, columns: &Columns) -> Result<Self, Error> {
        Layout::recognise(path, videos, columns).map(Self::new)
    }

    fn new(layout: Layout) -> Self {
        Self {
            layout,
            subset: Subset::default(),
            max_bad: 1.0,
        }
    }

    /// Uses only this part.
    #[must_use]
    pub fn with_subset(self, subset: Subset) -> Self {
        Self { subset, ..self }
    }

    /// Gives up once more than this share of the clips that are present are bad.
    #[must_use]
    pub fn with_max_bad(self, max_bad: f32) -> Self {
        Self { max_bad, ..self }
    }

    /// Applies `work` to every clip, in the source's order. At least one must survive it.
    pub(crate) fn process<T: Send>(
        &self,
        decoder: &Decoder,
        work: impl Fn(&Clip) -> Result<T, ClipError> + Sync,
        excess: Excess,
        report: &mut dyn FnMut(Event),
    ) -> Result<Vec<(Clip, T)>, Error> {
        let mut tally = Tally::new(report);
        let mut chooser = Chooser::new(&self.subset, decoder, &mut tally)?;
        self.layout.scan(&mut chooser)?;
        let mut waiting = chooser.finish().into_iter();

        let mut kept = Vec::new();
        let total = waiting.len();
        while waiting.len() > 0 {
            if excess == Excess::Stop {
                tally.check_share(kept.len() + waiting.len(), self.max_bad)?;
            }
            let chunk: Vec<_> = waiting
                .by_ref()
                .take(4 * rayon::current_num_threads())
                .collect();
            let results: Vec<_> = chunk.par_iter().map(&work).collect();
            for (clip, result) in chunk.into_iter().zip(results) {
                match result {
                    Ok(value) => kept.push((clip, value)),
                    Err(reason) => tally.skip(&clip.id, reason)?,
                }
            }
            let done = total - waiting.len();
            tally.report(Event::Progress { done, total });
        }
        if kept.is_empty() {
            return Err(Error::NoClips(
                tally.explain_nothing() + &self.layout.hint(),
            ));
        }
        match tally.check_share(kept.len(), self.max_bad) {
            Err(error) if excess == Excess::Stop => return Err(error),
            Err(error) => tally.report(Event::Note(format!("training would stop: {error}"))),
            Ok(()) => {
                let worth_saying = tally.any_bad() || self.subset.limit.is_none();
                if let Some(summary) = tally.summary().filter(|_| worth_saying) {
                    tally.report(Event::Note(format!("skipped {summary}")));
                }
            }
        }
        Ok(kept)
    }
}

/// Decodes every clip, and returns each that training would use with its size. Nothing is written.
pub fn check(
    source: &Source,
    decoder: &Decoder,
    report: &mut dyn FnMut(Event),
) -> Result<Vec<(Clip, Size)>, Error> {
    source.process(
        decoder,
        |clip| Ok(decoder.decode(clip)?.size()),
        Excess::Warn,
        report,
    )
}

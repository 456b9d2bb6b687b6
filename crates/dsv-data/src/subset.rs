//! Chooses clips while a layout is streamed, holding no more of them than will be kept.

use std::collections::BTreeMap;

use dsv_random::Key;
use regex::{Regex, RegexBuilder};
use serde::{Deserialize, Serialize};

use crate::clip::{Origin, Part};
use crate::tally::Tally;
use crate::{Clip, ClipError, Decoder, Error, Event, Rules, Warning};

/// Rows between two [`Event::Listing`]s.
const LISTING_INTERVAL: u64 = 1 << 16;

/// The part of a data set to use. The default is all of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Subset {
    /// Draws this many of the clips that pass the filters and whose video is present.
    pub limit: Option<usize>,
    /// Decides the draw, together with the clips' ids. A larger draw contains a smaller one.
    pub seed: u64,
    /// A regular expression that a caption must contain, in any case.
    pub filter: Option<String>,
    /// The shortest duration kept.
    pub min_seconds: Option<f64>,
    /// The longest duration kept.
    pub max_seconds: Option<f64>,
}

impl Subset {
    /// Refuses a limit of 0, bounds that nothing can meet and a malformed filter.
    pub fn validate(&self) -> Result<(), Error> {
        if self.limit == Some(0) {
            return Err(Error::Invalid(
                "a limit of 0 leaves no clip; use 1 or more".into(),
            ));
        }
        let (least, most) = self.seconds().unwrap_or((0.0, 0.0));
        if !(0.0..=most).contains(&least) {
            return Err(Error::Invalid(format!(
                "{least} to {most} seconds is no range of durations; keep min_seconds from 0 to max_seconds"
            )));
        }
        self.pattern().map(drop)
    }

    fn seconds(&self) -> Option<(f64, f64)> {
        self.min_seconds.or(self.max_seconds)?;
        Some((
            self.min_seconds.unwrap_or(0.0),
            self.max_seconds.unwrap_or(f64::INFINITY),
        ))
    }

    fn pattern(&self) -> Result<Option<Regex>, Error> {
        let compile = |filter: &String| {
            RegexBuilder::new(filter).case_insensitive(true).build().map_err(|error| {
                let error = error.to_string();
                let cause = error.lines().last().unwrap_or_default().trim_start_matches("error: ");
                Error::Invalid(format!(
                    "the caption filter {filter:?} is not a regular expression ({cause}); put \\ before a literal symbol"
                ))
            })
        };
        self.filter.as_ref().map(compile).transpose()
    }
}

/// What a layout says of a clip.
#[derive(Default)]
pub(crate) struct Description {
    pub caption: String,
    pub seconds: Option<f64>,
    /// Whether the caption may be garbled by its encoding.
    pub doubtful: bool,
}

/// Gives each id a random lot, and keeps the clips with the lowest.
pub(crate) struct Chooser<'a, 'b> {
    pub rules: Rules,
    subset: &'a Subset,
    pattern: Option<Regex>,
    decoder: &'a Decoder,
    tally: &'a mut Tally<'b>,
    /// By lot and id, with each clip's place in the layout.
    chosen: BTreeMap<(u64, String), (u64, Description, Origin, Part)>,
    listed: u64,
}

impl<'a, 'b> Chooser<'a, 'b> {
    pub fn new(
        subset: &'a Subset,
        rules: Rules,
        decoder: &'a Decoder,
        tally: &'a mut Tally<'b>,
    ) -> Result<Self, Error> {
        subset.validate()?;
        Ok(Self {
            rules,
            subset,
            pattern: subset.pattern()?,
            decoder,
            tally,
            chosen: BTreeMap::new(),
            listed: 0,
        })
    }

    /// Whether the user has asked for every clip.
    pub fn wants_all(&self) -> bool {
        self.subset.limit.is_none() && self.pattern.is_none() && self.subset.seconds().is_none()
    }

    /// Calls `describe` and `locate` only while the clip can still be chosen.
    pub fn consider(
        &mut self,
        id: &str,
        part: Part,
        describe: impl FnOnce() -> Result<Description, ClipError>,
        locate: impl FnOnce() -> Result<Origin, ClipError>,
    ) -> Result<(), Error> {
        let id = &format!("{id}{part}");
        self.listed += 1;
        if self.listed.is_multiple_of(LISTING_INTERVAL) {
            self.tally.report(Event::Listing { rows: self.listed });
        }
        let limit = self.subset.limit.unwrap_or(usize::MAX);
        let lot = Key::new(self.subset.seed, id).with(0).bits(0);
        let highest = self.chosen.last_key_value().map_or(0, |((lot, _), _)| *lot);
        if self.chosen.len() == limit && lot > highest {
            return Ok(());
        }
        match self.screen(describe(), locate) {
            Ok(Some((description, origin))) => {
                let key = (lot, id.to_owned());
                if self.chosen.contains_key(&key) {
                    return self.skip(id, ClipError::Duplicate);
                }
                self.chosen
                    .insert(key, (self.listed, description, origin, part));
                if self.chosen.len() > limit {
                    self.chosen.pop_last();
                }
            }
            Ok(None) => self.tally.filtered += 1,
            // A subset is drawn from the videos that are present, so missing ones are not reported.
            Err(reason @ ClipError::NoFile(_)) if self.subset.limit.is_some() => {
                self.tally.count(id, &reason)
            }
            Err(reason) => self.skip(id, reason)?,
        }
        Ok(())
    }

    /// `None` when a filter leaves the clip out.
    fn screen(
        &self,
        description: Result<Description, ClipError>,
        locate: impl FnOnce() -> Result<Origin, ClipError>,
    ) -> Result<Option<(Description, Origin)>, ClipError> {
        let bounds = self.subset.seconds();
        let outside =
            |seconds| bounds.is_some_and(|(least, most)| !(least..=most).contains(&seconds));
        if let Ok(Description {
            caption, seconds, ..
        }) = &description
        {
            let unmatched = |pattern: &Regex| !pattern.is_match(caption);
            if seconds.is_some_and(outside) || self.pattern.as_ref().is_some_and(unmatched) {
                return Ok(None);
            }
        }
        let origin = locate()?;
        let description = description?;
        if bounds.is_some()
            && description.seconds.is_none()
            && outside(self.decoder.seconds(&origin)?)
        {
            return Ok(None);
        }
        Ok(Some((description, origin)))
    }

    pub fn skip(&mut self, id: &str, reason: ClipError) -> Result<(), Error> {
        self.tally.skip(id, reason)
    }

    pub fn warn(&mut self, id: &str, reason: Warning) {
        self.tally.warn(id, reason);
    }

    /// The chosen clips, in the layout's order.
    pub fn finish(self) -> Vec<Clip> {
        let chosen = self.chosen.len();
        let listed = self.listed;
        if self.subset.limit.is_some() || self.tally.filtered > 0 {
            self.tally.report(Event::Note(format!(
                "the subset has {chosen} of the {listed} clips listed"
            )));
        }
        let mut clips: Vec<_> = self.chosen.into_iter().collect();
        clips.sort_unstable_by_key(|(_, (place, ..))| *place);
        let clip =
            |((_, id), (_, description, origin, part)): ((_, String), (_, Description, _, _))| {
                if description.doubtful {
                    self.tally.warn(&id, Warning::Encoding);
                }
                let caption = description.caption;
                Clip {
                    id,
                    caption,
                    origin,
                    part,
                }
            };
        clips.into_iter().map(clip).collect()
    }
}

//! Counts the clips that are left out, and decides when they are too many.

use std::collections::BTreeMap;

use crate::{ClipError, Error, Event, Warning};

pub(crate) struct Tally<'a> {
    report: &'a mut dyn FnMut(Event),
    /// Clips that the subset's filters left out.
    pub filtered: u64,
    /// Skipped clips, for each kind of reason.
    skipped: BTreeMap<&'static str, u64>,
    /// Those that are not absent, repeats or left unused.
    bad: u64,
    example: Option<String>,
    /// For each kind of warning, its count and the first of them.
    warned: BTreeMap<&'static str, (u64, String)>,
}

impl<'a> Tally<'a> {
    pub fn new(report: &'a mut dyn FnMut(Event)) -> Self {
        Self {
            report,
            filtered: 0,
            skipped: BTreeMap::new(),
            bad: 0,
            example: None,
            warned: BTreeMap::new(),
        }
    }

    pub fn report(&mut self, event: Event) {
        (self.report)(event);
    }

    pub fn count(&mut self, id: &str, reason: &ClipError) {
        *self.skipped.entry(reason.kind()).or_default() += 1;
        let bad = !matches!(
            reason,
            ClipError::NoFile(_) | ClipError::Duplicate | ClipError::Unused(_)
        );
        // Missing files are common, so prefer any other reason as the example.
        if self.example.is_none() || (bad && self.bad == 0) {
            self.example = Some(format!("{id}: {reason}"));
        }
        self.bad += u64::from(bad);
    }

    /// Counts and reports a clip, unless the fault is not its own.
    pub fn skip(&mut self, id: &str, reason: ClipError) -> Result<(), Error> {
        if let ClipError::Fatal(error) = reason {
            return Err(error);
        }
        self.count(id, &reason);
        let id = id.to_owned();
        self.report(Event::Skipped { id, reason });
        Ok(())
    }

    pub fn warn(&mut self, id: &str, reason: Warning) {
        let first = || (0, format!("{id}: {reason}"));
        self.warned.entry(reason.kind()).or_insert_with(first).0 += 1;
        self.report(Event::warning(id, reason));
    }

    /// Reports a line for each kind of warning.
    pub fn sum_up_warnings(&mut self) {
        for (kind, (count, first)) in std::mem::take(&mut self.warned) {
            self.report(Event::Note(format!(
                "warning: {count} {kind}; such as {first}"
            )));
        }
    }

    pub fn skipped(&self) -> u64 {
        self.skipped.values().sum()
    }

    pub fn any_missing(&self) -> bool {
        self.skipped
            .contains_key(ClipError::NoFile("".into()).kind())
    }

    /// Such as "3 too short, 1 without a caption; such as ...". `None` when nothing was skipped.
    pub fn summary(&self) -> Option<String> {
        let kinds: Vec<_> = self
            .skipped
            .iter()
            .map(|(kind, count)| format!("{count} {kind}"))
            .collect();
        Some(format!(
            "{}; such as {}",
            kinds.join(", "),
            self.example.as_ref()?
        ))
    }

    pub fn any_bad(&self) -> bool {
        self.bad > 0
    }

    /// Refuses more than the share `most` of bad clips, beside `usable` that are or may be good.
    pub fn check_share(&self, usable: usize, most: f32) -> Result<(), Error> {
        let bad = self.bad;
        let all = self.bad + usable as u64;
        if bad as f32 / all.max(1) as f32 <= most {
            return Ok(());
        }
        Err(Error::TooManyBad(format!(
            "{bad} of {all}, over the share of {most} that data.max_bad allows ({}); mend them, or raise it",
            self.summary().unwrap_or_default()
        )))
    }

    /// Why no clip is left.
    pub fn explain_nothing(&self) -> String {
        let skipped = self.skipped();
        let filtered = self.filtered;
        match (self.summary(), filtered) {
            (Some(summary), 0) => format!("all {skipped} were skipped: {summary}"),
            (Some(summary), _) => format!("the subset's filters left out {filtered}, and the rest were skipped: {summary}"),
            (None, 0) => "expected a manifest with rows, tar shards, or a folder of videos or frame folders, \
                          each beside a .txt of the same name".to_owned(),
            (None, _) => format!("the subset's filters left out all {filtered}; loosen them"),
        }
    }
}

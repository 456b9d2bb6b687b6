//! Prints what `dsv check` finds.

use std::io::{Write, stdout};

use anyhow::Result;
use dsv_train::{Event, Settings};
use serde_json::json;

use crate::logging::escaped;

/// Lists what was skipped even when nothing is left, which is when the reasons matter most.
pub fn check(settings: &Settings, json: bool, report: &mut dsv_train::Report) -> Result<()> {
    let mut out = std::io::BufWriter::new(stdout());
    let mut skipped = 0_u64;
    let mut written = Ok(());
    let mut warnings = Vec::new();
    // Skips are written as they come: a partial copy of WebVid has millions.
    let found = dsv_train::check(settings, &mut |event| {
        if let Event::Data(dsv_data::Event::Warning { id, reason, .. }) = event {
            return warnings.push((id, reason.to_string()));
        }
        let Event::Data(dsv_data::Event::Skipped { id, reason, .. }) = &event else {
            return report(event);
        };
        if json {
            let lead = if skipped == 0 { "{\"skipped\":[" } else { "," };
            written = write!(
                out,
                "{lead}{}",
                json!({"id": id, "reason": reason.to_string()})
            );
        } else if !matches!(reason, dsv_data::ClipError::NoFile(_)) {
            written = writeln!(out, "skip {}: {}", escaped(id), escaped(reason));
        }
        skipped += 1;
    });
    written?;
    let clips = found.as_deref().unwrap_or_default();
    if found.is_err() && skipped == 0 {
        return Ok(found.map(drop)?);
    }
    if json {
        let path =
            |clip: &dsv_data::Clip| clip.path().map(|path| path.to_string_lossy().into_owned());
        let clips = clips
            .iter()
            .map(|(clip, size)| {
                json!({"id": clip.id, "caption": clip.caption, "path": path(clip), "size": size})
            });
        let lead = if skipped == 0 { "{\"skipped\":[" } else { "" };
        writeln!(
            out,
            "{lead}],\"clips\":{},\"warnings\":{}}}",
            serde_json::Value::from_iter(clips),
            serde_json::Value::from_iter(
                warnings
                    .iter()
                    .map(|(id, reason)| json!({"id": id, "reason": reason}))
            )
        )?;
    } else {
        for (clip, _) in clips {
            writeln!(out, "use  {}: {:?}", escaped(&clip.id), clip.caption)?;
        }
        for (id, reason) in &warnings {
            writeln!(out, "warn {}: {reason}", escaped(id))?;
        }
        writeln!(out, "{} clips usable, {skipped} skipped", clips.len())?;
    }
    out.flush()?;
    Ok(found.map(drop)?)
}

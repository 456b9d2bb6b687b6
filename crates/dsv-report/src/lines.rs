//! Reads a file with a JSON object for each step, and steps over its damaged lines.

use serde::de::DeserializeOwned;

/// An object with a step.
pub trait Stepped: DeserializeOwned {
    /// Counts from 1.
    fn step(&self) -> u64;
}

/// Hands `take` each whole line with its bytes, in rising order of steps, and describes those that
/// were left out. An unfinished last line is no damage, because the run may be writing it.
pub fn whole_lines<T: Stepped>(bytes: &[u8], mut take: impl FnMut(T, &[u8])) -> Option<String> {
    let mut bad = Vec::new();
    // A line waits for the next, which shows whether a changed digit has raised its step.
    let mut waiting: Option<(T, &[u8], usize)> = None;
    let mut last = 0;
    for (text, number) in bytes.split_inclusive(|&byte| byte == b'\n').zip(1..) {
        let line = match serde_json::from_slice::<T>(text) {
            Ok(line) if line.step() > last => line,
            Err(_) if text.trim_ascii().is_empty() || !text.ends_with(b"\n") => continue,
            _ => {
                bad.push(number);
                continue;
            }
        };
        let step = line.step();
        match waiting.replace((line, text, number)) {
            Some((before, text, _)) if before.step() < step => {
                last = before.step();
                take(before, text);
            }
            before => bad.extend(before.map(|(.., number)| number)),
        }
    }
    if let Some((line, text, _)) = waiting {
        take(line, text);
    }
    let first = bad.iter().min()?;
    Some(match bad.len() {
        1 => format!("line {first} is unreadable or out of order"),
        count => format!("{count} lines from line {first} on are unreadable or out of order"),
    })
}

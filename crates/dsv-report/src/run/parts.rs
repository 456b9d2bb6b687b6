//! Where the time of a stage's steps goes.

use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

/// Seconds by name, in the order of the file.
#[derive(Default, Serialize)]
pub struct Parts(Vec<(String, f64)>);

impl Parts {
    fn add(&mut self, name: String, seconds: f64) {
        match self.0.iter_mut().find(|(known, _)| *known == name) {
            Some((_, sum)) => *sum += seconds,
            None => self.0.push((name, seconds)),
        }
    }
}

impl<'de> Deserialize<'de> for Parts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Parts {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a map from names to seconds")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some((name, seconds)) = map.next_entry::<String, Option<f64>>()? {
            self.add(name, seconds.unwrap_or(0.0));
        }
        Ok(self)
    }
}

/// Sums over all steps of one stage, and over those whose parts were timed.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StageTime {
    pub steps: u64,
    seconds: f64,
    timed_steps: u64,
    timed_seconds: f64,
    parts: Parts,
}

impl StageTime {
    pub fn add(&mut self, seconds: f64, parts: Option<Parts>) {
        self.steps += 1;
        self.seconds += seconds;
        if let Some(Parts(parts)) = parts {
            self.timed_steps += 1;
            self.timed_seconds += seconds;
            for (name, seconds) in parts {
                self.parts.add(name, seconds);
            }
        }
    }
}

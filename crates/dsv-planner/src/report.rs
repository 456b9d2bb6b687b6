//! A plan as text.

use std::fmt;

use crate::{Plan, Work};

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let work = match self.work {
            Work::Sample => "sampling",
            _ => "training",
        };
        write!(f, "Simulated {work} step: {} tokens", self.tokens)?;
        write!(f, " on {} GPUs", self.gpus)?;
        if self.replicas > 1 {
            write!(f, " in {} replicas", self.replicas)?;
        }
        writeln!(f, " ({})\n", self.cluster)?;

        let names = self.blocks.iter().map(|it| it.plan.strategy.to_string());
        let width = names.map(|name| name.len()).fold(8, usize::max);
        let title = "strategy";
        writeln!(
            f,
            "blocks   density  {title:width$}  heads a rank    ms each"
        )?;
        let mut first = 0;
        for alike in self.blocks.chunk_by(|a, b| a == b) {
            let block = &alike[0];
            let last = first + alike.len() - 1;
            let counts = || block.plan.heads.iter().map(Vec::len);
            writeln!(
                f,
                "{:7}  {:7.3}  {:width$}  {:>12}  {:9.2}",
                range(first, last),
                block.density,
                block.plan.strategy,
                range(counts().min().unwrap_or(0), counts().max().unwrap_or(0)),
                block.seconds * 1e3
            )?;
            first = last + 1;
        }

        writeln!(
            f,
            "\nstep        {:.3} s: attention {:.3}, other layers {:.3}, weights {:.3}",
            self.step_seconds, self.attention_seconds, self.layer_seconds, self.weight_seconds
        )?;
        for (name, seconds) in &self.baselines {
            let ratio = seconds / self.step_seconds;
            writeln!(f, "{name:10}  {seconds:.3} s, {ratio:.2} times as long")?;
        }
        for name in &self.out_of_memory {
            writeln!(f, "{name:10}  does not fit in memory")?;
        }
        let (needed, capacity) = (self.memory_gib, self.capacity_gib);
        write!(f, "memory      {needed:.1} of {capacity:.1} GiB a GPU")?;
        if self.sharded {
            write!(f, ", with sharded weights")?;
        }
        if self.work == Work::TrainSavingAttention {
            write!(f, "\nBlocks are recomputed, but save their attention.")?;
        }
        if !self.fits {
            write!(
                f,
                "\nNo plan fits in memory; use more GPUs or fewer tokens."
            )?;
        }
        if self.assumed_unions {
            write!(
                f,
                "\nThe share of remote keys that a rank needs is assumed."
            )?;
        }
        Ok(())
    }
}

fn range(first: usize, last: usize) -> String {
    match first == last {
        true => first.to_string(),
        false => format!("{first}-{last}"),
    }
}

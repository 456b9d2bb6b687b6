//! Burn's LoRA on the blocks' linear layers.

use burn::module::{Lora, Module, ParamGroup};
use dsv_random::Key;

use crate::{Dit, Error};

impl Dit {
    /// Freezes the model, and adds `alpha / rank` times a trainable product of two thin matrices to
    /// each linear layer in the named `parts` of every block: `attn1`, `attn2` or `ffn`. The product
    /// starts at zero, so the output is unchanged.
    pub fn with_lora(
        self,
        rank: usize,
        alpha: f64,
        parts: &[&str],
        seed: u64,
    ) -> Result<Self, Error> {
        let known = |part: &&str| ["attn1", "attn2", "ffn"].contains(part);
        if rank == 0 || parts.is_empty() || !parts.iter().all(known) {
            return Err(Error::Invalid(format!(
                "LoRA needs a rank above 0 and some of attn1, attn2 and ffn, not {rank} and {parts:?}"
            )));
        }
        let paths = parts.iter().map(|part| format!(".{part}.")).collect();
        let lora = Lora::new(rank, alpha).set_param_group(ParamGroup::from_any_predicates(paths));
        // Burn draws the first matrix from a generator that the whole process shares.
        super::walk(self.apply_lora(lora), |slot, _| {
            Ok(slot.name.contains("lora_A").then(|| {
                let key = Key::new(seed, &slot.name);
                let inputs = slot.shape[0];
                (0..(inputs * rank) as u64)
                    .map(|at| key.normal(at) / (inputs as f32).sqrt())
                    .collect()
            }))
        })
    }
}

//! What a top-k must select: how many units in each head, and which of them whatever their scores.

use cubecl::prelude::*;
use dsv_compute::launch::upload;

use crate::problem;

#[derive(CubeType, CubeLaunch)]
pub struct Quota {
    /// Each head's count, then each line's required units.
    table: Box<[u32]>,
    heads: u32,
    each: u32,
}

pub fn upload_quota(client: &Client, quota: &problem::Quota) -> QuotaLaunch {
    let table = [&quota.counts[..], &quota.required].concat();
    QuotaLaunch::new(
        upload(client, &table),
        quota.counts.len() as u32,
        quota.each as u32,
    )
}

#[cube]
impl Quota {
    pub fn count(&self, head: u32) -> u32 {
        self.table[head as usize]
    }

    /// How many of a line's required units fit the budget of `head`.
    pub fn required(&self, head: u32) -> u32 {
        min(self.each, self.count(head))
    }

    /// The `index`-th required unit of `line`, which counts within its head.
    pub fn unit(&self, line: u32, index: u32) -> u32 {
        self.table[(self.heads + line * self.each + index) as usize]
    }
}

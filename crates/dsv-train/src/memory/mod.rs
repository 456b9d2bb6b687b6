//! Whether a job fits its device, and how: which blocks keep their graph, and which are streamed.

mod split;
mod storage;

use std::fs::read_to_string;

use burn::tensor::DType;
use dsv_dit::BlockModel;
use dsv_planner::{Memory, Work};

use crate::config::Config;
use crate::device::ComputeDevice;
use crate::{DeviceChoice, Error, Event, Ranks, Report};
pub(crate) use split::{job, unprofiled};
use storage::advice;
pub(crate) use storage::{Census, storage};

pub(crate) const GIB: f64 = (1_u64 << 30) as f64;
/// The share of a GPU's free memory that is planned with. The rest is for the allocator and the runtime.
const USABLE: f64 = 0.9;
/// The same on the CPU, where the program's allocator holds on to what was freed in the last second.
const USABLE_ON_CPU: f64 = 0.7;
/// What the kept graphs may take on a device that does not tell its memory.
const BLIND_GRAPHS: f64 = 4.0 * GIB;
/// From this length and width on, attention is worth keeping, and a block outlasts its input's way to the host.
const OFFLOADING_PAYS: [usize; 2] = [16_384, 1_536];
/// The share of the host's free memory that inputs may take only to make room for attention.
const HOST_SHARE: f64 = 0.25;

/// How a step uses memory.
#[derive(Clone)]
pub(crate) struct Plan {
    /// The blocks before these last ones are recomputed.
    pub kept_blocks: usize,
    /// So many of the recomputed ones save their attention.
    pub saved_blocks: usize,
    /// The first so many keep their frozen matrices on the host.
    pub streamed_blocks: usize,
    /// The first so many keep their input on the host.
    pub offloaded_blocks: usize,
    /// The most [`dsv_planner::Strategy::remote_keys`] that there is room for.
    pub remote_keys: usize,
    /// The peak in bytes.
    pub needed: f64,
    /// What to change, if that is over the limit.
    pub advice: Option<String>,
    /// How many such steps would fit at once.
    copies: f64,
}

/// What one of `ranks` has to work with.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub dtype: DType,
    pub has_fp8: bool,
    /// The bytes that are planned with, if they are known.
    pub budget: Option<f64>,
    /// Those past which even the leanest plan is refused.
    pub limit: Option<f64>,
    /// Whether the host's memory is another than the device's.
    pub has_host: bool,
    /// This rank's share of the host's free bytes, if they are known.
    pub host: Option<f64>,
    pub ranks: usize,
}

/// The budget and the limit on a `device` with so many bytes `free`.
pub(crate) fn bounds(config: &Config, device: DeviceChoice, free: Option<f64>) -> [Option<f64>; 2] {
    let given = config.train.memory_gib.map(|gib| gib * GIB);
    let usable = match device {
        DeviceChoice::Cpu => USABLE_ON_CPU,
        _ => USABLE,
    };
    [given.or(free.map(|free| usable * free)), given.or(free)]
}

impl Room {
    fn of(config: &Config, compute: &ComputeDevice, ranks: &Ranks) -> Self {
        let free = free_bytes(compute).map(|free| (free / compute.sharers as u64) as f64);
        let [budget, limit] = bounds(config, compute.kind, free);
        Self {
            dtype: config.dtype(&compute.device),
            has_fp8: dsv_layers::has_fp8(&compute.device),
            budget,
            limit,
            has_host: compute.kind != DeviceChoice::Cpu,
            host: free_host_bytes().map(|it| it as f64 / ranks.count() as f64),
            ranks: ranks.count(),
        }
    }

    /// The estimate with the fewest streamed blocks under which `peak` fits, or else with the most.
    fn streaming<M: BlockModel>(
        self,
        config: &Config,
        work: Work,
        tokens: usize,
        peak: impl Fn(&Memory) -> f64,
    ) -> Result<(usize, Memory), Error> {
        let layers = config.model.layers;
        let freezes = work == Work::Sample || config.keeps_base();
        let can = freezes && config.architecture.is_none();
        let (mut streamed, most) = match config.train.stream_blocks {
            Some(count) if can => (count.min(layers), count.min(layers)),
            _ => (0, if can && self.has_host { layers } else { 0 }),
        };
        let batch = if work == Work::Sample {
            1
        } else {
            config.train.batch
        };
        let own = [
            batch,
            tokens.div_ceil(self.ranks / config.parallel.replicas),
        ];
        let shards = if config.parallel.shard { self.ranks } else { 1 };
        let census = Census::of::<M>(config)?;
        loop {
            let mut storage = storage(config, census, work, self.dtype, streamed);
            storage.fp8 &= self.has_fp8;
            let memory = Memory::new(config.planned_model(), storage, own, shards);
            if streamed == most || self.budget.is_none_or(|budget| peak(&memory) <= budget) {
                return Ok((streamed, memory));
            }
            streamed += 1;
        }
    }

    /// How a training step of `tokens` best uses it, where a graph holds so many `remote_keys` for each of its own.
    pub fn plan<M: BlockModel>(
        self,
        config: &Config,
        tokens: usize,
        remote_keys: usize,
    ) -> Result<Plan, Error> {
        let least = config.train.keep_blocks.unwrap_or(1);
        let (streamed, memory) =
            self.streaming::<M>(config, Work::Train, tokens, |it| it.peak(least))?;
        let layers = config.model.layers;
        let most = if self.has_host {
            layers.saturating_sub(least.max(1))
        } else {
            0
        };
        let savable = |kept: usize| layers.saturating_sub(kept);
        let fewest = |saved| {
            let peak = |count| memory.offloading(count).peak_saving(least, saved);
            let is_enough = |&count: &usize| self.budget.is_none_or(|budget| peak(count) <= budget);
            (0..most).find(is_enough).unwrap_or(most)
        };
        let [long, wide] = OFFLOADING_PAYS;
        let pays = self.dtype == DType::BF16 && tokens >= long && config.dit().width() >= wide;
        let welcome = self
            .host
            .map_or(most, |free| (HOST_SHARE * free / memory.input()) as usize);
        let wanted = if pays {
            fewest(savable(least)).min(welcome)
        } else {
            0
        };
        let offloaded = config.train.offload_blocks.unwrap_or(fewest(0).max(wanted));
        let memory = memory.offloading(offloaded);
        let room = self.budget.unwrap_or(memory.peak(1) + BLIND_GRAPHS);
        // Each graph holds K and V, and one block has their gradients.
        let keys = |kept: usize| 2.0 * (kept.max(1) + 1) as f64 * memory.input();
        let peak = |kept, saved| memory.peak_saving(kept, saved) + remote_keys as f64 * keys(kept);
        // A byte spares more time as attention's output than in a graph, so outputs come first.
        let fits = |kept, saved| peak(kept, saved) <= room;
        let most = (1..=layers).rfind(|&kept| fits(kept, savable(kept)));
        let kept = config.train.keep_blocks.or(most).unwrap_or(1).min(layers);
        let saved = (0..=savable(kept)).rfind(|&saved| fits(kept, saved));
        let saved = saved.unwrap_or(0);
        // Remote keys are no reason to refuse: another split or a narrow selection does without them.
        let own = memory.peak_saving(kept, saved);
        let exceeded = self.limit.filter(|&limit| own > limit);
        let needed = peak(kept, saved);
        Ok(Plan {
            kept_blocks: kept,
            saved_blocks: saved,
            streamed_blocks: streamed,
            offloaded_blocks: offloaded.min(layers - kept),
            remote_keys: ((room - own) / keys(kept)) as usize,
            needed,
            advice: exceeded.map(|limit| advice(&memory, config, limit)),
            copies: self.budget.map_or(1.0, |budget| budget / needed),
        })
    }

    /// What a job `needed` in bytes, beside the limit.
    fn compare(self, config: &Config, needed: f64) -> String {
        let source = match config.train.memory_gib {
            Some(_) => "train.memory_gib allows",
            None => "the device can spare",
        };
        let budget = self
            .limit
            .map(|it| format!(", and {source} {:.2}", it / GIB));
        format!(
            "about {:.2} GiB of memory{}",
            needed / GIB,
            budget.unwrap_or_default()
        )
    }
}

impl Plan {
    /// Whether there is room for [`dsv_compute::ExactSizes`] with clips of so many `sizes`. Each size
    /// then has its own buffers, and one share more allows for those that are idle at the peak.
    pub fn has_room_for(&self, sizes: usize) -> bool {
        self.copies >= (sizes + 1) as f64
    }

    /// The kind of step that most of the recomputed ones among `layers` blocks take.
    pub fn work(&self, layers: usize) -> Work {
        match layers - self.kept_blocks {
            0 => Work::TrainWithoutRecomputing,
            recomputed if 2 * self.saved_blocks > recomputed => Work::TrainSavingAttention,
            _ => Work::Train,
        }
    }

    /// What becomes of a model's `layers` blocks.
    pub fn describe(&self, layers: usize) -> String {
        let mut text = format!("{} of {layers} blocks keep their graph", self.kept_blocks);
        if self.saved_blocks > 0 {
            text += &format!(", and {} their attention", self.saved_blocks);
        }
        if self.streamed_blocks > 0 {
            text += &format!("; {} are streamed from the host", self.streamed_blocks);
        }
        if self.offloaded_blocks > 0 {
            text += &format!("; {} keep their input on the host", self.offloaded_blocks);
        }
        text
    }
}

/// Call it before the model is on the device.
pub(crate) fn plan<M: BlockModel>(
    config: &Config,
    tokens: usize,
    compute: &ComputeDevice,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<Plan, Error> {
    let room = Room::of(config, compute, ranks);
    let remote_keys = split::remote_keys(config, tokens, room.ranks)?;
    let mut plan = room.plan::<M>(config, tokens, remote_keys)?;
    // A recomputed block communicates again, so all ranks must recompute and save the same ones.
    // They also share one split.
    for count in [
        &mut plan.kept_blocks,
        &mut plan.saved_blocks,
        &mut plan.remote_keys,
    ] {
        *count = ranks.gather(*count)?.into_iter().fold(*count, usize::min);
    }
    let text = room.compare(config, plan.needed);
    if let Some(advice) = &plan.advice {
        return Err(Error::Device(format!(
            "at {tokens} tokens this run needs {text}; {advice}"
        )));
    }
    let blocks = plan.describe(config.model.layers);
    report(Event::Note(format!("a step needs {text}; {blocks}")));
    Ok(plan)
}

/// The blocks that are streamed while a video of `tokens` is sampled.
pub(crate) fn plan_sampling<M: BlockModel>(
    config: &Config,
    tokens: usize,
    compute: &ComputeDevice,
    ranks: &Ranks,
    report: &mut Report,
) -> Result<usize, Error> {
    let room = Room::of(config, compute, ranks);
    let (streamed, memory) = room.streaming::<M>(config, Work::Sample, tokens, Memory::sampling)?;
    if room.limit.is_some_and(|limit| memory.sampling() > limit) {
        return Err(Error::Device(format!(
            "at {tokens} tokens sampling needs {}; choose a smaller --size or more --ranks",
            room.compare(config, memory.sampling())
        )));
    } else if streamed > 0 {
        report(Event::Note(format!(
            "{streamed} blocks are streamed from the host"
        )));
    }
    Ok(streamed)
}

/// What this process can still take of the device, if it tells.
pub(crate) fn free_bytes(compute: &ComputeDevice) -> Option<u64> {
    match compute.kind {
        DeviceChoice::Cpu => free_host_bytes(),
        _ => dsv_compute::spare_memory(&compute.device),
    }
}

/// What Linux can still hand out, within a container's limit.
fn free_host_bytes() -> Option<u64> {
    let info = read_to_string("/proc/meminfo").ok()?;
    let line = info.split_once("MemAvailable:")?.1;
    let kib: u64 = line.split_whitespace().next()?.parse().ok()?;
    let limit = read_to_string("/sys/fs/cgroup/memory.max").ok();
    let limit = limit.and_then(|text| text.trim().parse().ok());
    Some((kib * 1024).min(limit.unwrap_or(u64::MAX)))
}

//! The time that bytes take between ranks. Ranks fill the hosts in order.

use crate::Cluster;
use crate::cluster::Link;

/// SparSP reports that copy engines reach 1.53 to 1.76 times NCCL's bandwidth over PCIe.
const NCCL_ON_PCIE: f64 = 1.0 / 1.65;

/// The share of the multiprocessors that NCCL is assumed to take while it transfers.
const NCCL_INTERFERENCE: f64 = 0.1;

/// The links among the ranks of a set, as the worst placed of them sees them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Links {
    /// Seconds that any exchange takes.
    pub latency: f64,
    /// Seconds for each byte that a rank sends, spread evenly over the others.
    pub spread: f64,
    /// The same when it all goes to the next rank.
    pub to_next: f64,
    /// Seconds of computing that are lost in each second of a transfer.
    pub interference: f64,
}

impl Links {
    /// For `sets` of one size, each ascending, that all exchange at once.
    pub fn among(cluster: &Cluster, sets: &[Vec<usize>]) -> Self {
        let host = &cluster.0.host;
        let size = sets[0].len();
        if size == 1 {
            return Self::default();
        }
        let together = sets
            .iter()
            .flat_map(|set| set.chunk_by(|a, b| a / host.gpus == b / host.gpus))
            .map(<[usize]>::len);
        let (fewest, most) = together.fold((size, 1), |(a, b), len| (a.min(len), b.max(len)));
        let slowed = host.link == Link::Pcie && !host.copy_engine;
        let inside = 1e-9 / host.gbytes_per_second / if slowed { NCCL_ON_PCIE } else { 1.0 };
        let share = |peers: usize| peers as f64 / (size - 1) as f64;
        let within = Self {
            latency: host.latency_us * 1e-6,
            spread: inside * share(most - 1),
            to_next: if most > 1 { inside } else { 0.0 },
            interference: f64::from(!host.copy_engine) * NCCL_INTERFERENCE,
        };
        let Some(network) = cluster.0.network.as_ref().filter(|_| fewest < size) else {
            return within;
        };
        // A GPU uses one adapter at most, and shares it when `senders` outnumber the adapters.
        let outside = |senders: f64| {
            1e-9 / network.gbytes_per_second * (senders / network.adapters as f64).max(1.0)
        };
        let gpus = host.gpus as f64;
        Self {
            latency: within.latency.max(network.latency_us * 1e-6),
            spread: within.spread.max(outside(gpus) * share(size - fewest)),
            to_next: within.to_next.max(outside(gpus / fewest as f64)),
            interference: NCCL_INTERFERENCE,
        }
    }
}

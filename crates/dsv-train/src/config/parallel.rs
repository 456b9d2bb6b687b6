//! How a job is spread over its ranks. It belongs to one invocation, so a run does not keep it.

use std::path::PathBuf;

use dsv_comm::{ContextConfig, CudaTransport};
use dsv_planner::{Cluster, Layout, Order, Routing, Strategy, Work};
use serde::Deserialize;

use crate::Error;

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Parallel {
    pub replicas: usize,
    pub shard: bool,
    pub layout: Layout,
    pub cluster: Option<PathBuf>,
    /// Either of these two takes the place of the planner's choice.
    pub head_ranks: Option<usize>,
    pub routing: Option<Routing>,
    pub transport: Transport,
}

/// What carries tensors between CUDA devices. Between others they go through the host.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Transport {
    Nccl,
    CopyEngine,
    Host,
}

impl Transport {
    pub fn on_cuda(self) -> Option<CudaTransport> {
        match self {
            Self::Nccl => Some(CudaTransport::Nccl),
            Self::CopyEngine => Some(CudaTransport::CopyEngine),
            Self::Host => None,
        }
    }
}

impl Default for Parallel {
    fn default() -> Self {
        Self {
            replicas: 1,
            shard: false,
            layout: Layout::default(),
            cluster: None,
            head_ranks: None,
            routing: None,
            transport: Transport::Nccl,
        }
    }
}

impl Parallel {
    /// Refuses what `ranks` in all cannot do.
    pub fn check(&self, ranks: usize, accumulate: usize) -> Result<(), Error> {
        let replicas = self.replicas;
        let heads = self.head_ranks.unwrap_or(1);
        let problem = if !ranks.is_multiple_of(replicas) {
            format!("parallel.replicas is {replicas}, which does not divide the {ranks} ranks")
        } else if !accumulate.is_multiple_of(replicas) {
            format!(
                "{replicas} replicas cannot share a step's {accumulate} batches; make \
                 train.accumulate a multiple of parallel.replicas"
            )
        } else if !(ranks / replicas).is_multiple_of(heads) {
            let each = ranks / replicas;
            format!(
                "parallel.head_ranks is {heads}, which does not divide a sequence's {each} ranks"
            )
        } else {
            return Ok(());
        };
        Err(Error::Config(problem))
    }

    /// The strategy of every block on `ranks`, unless the planner is to choose.
    pub fn strategy(&self, ranks: usize) -> Option<Strategy> {
        (self.head_ranks.is_some() || self.routing.is_some()).then(|| {
            let heads = self.head_ranks.unwrap_or(1);
            let routing = self.routing.unwrap_or_default();
            let sp_groups = ranks / self.replicas / heads;
            Strategy::new(heads, sp_groups, Order::HeadsInside, routing)
        })
    }

    pub fn cluster(&self) -> Result<Cluster, Error> {
        let given = self.cluster.as_deref().map(Cluster::read);
        Ok(given.transpose()?.unwrap_or_default())
    }

    pub fn context(&self, ranks: usize, work: Work) -> Result<ContextConfig, Error> {
        let mut context = ContextConfig::default();
        (context.replicas, context.sharded) = (self.replicas, self.shard);
        (context.layout, context.cluster, context.work) = (self.layout, self.cluster()?, work);
        context.strategy = self.strategy(ranks);
        Ok(context)
    }
}

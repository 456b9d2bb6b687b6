//! How tensors get from one rank to another.

use std::sync::Arc;

use burn::tensor::{Tensor, TensorData};
use dsv_planner::Kind;

use crate::Error;
use crate::link::{Frame, Mailbox};
use crate::tensors::Form;

/// One rank's part in an exchange. Peers are ranks of the whole run, and no tensor is empty.
pub(crate) struct Exchange {
    pub kind: Kind,
    pub form: Form,
    pub sends: Vec<(usize, Tensor<1>)>,
    /// With the number of values from each.
    pub receives: Vec<(usize, usize)>,
}

/// What all ranks of a run can do to tensors of one length.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Collective {
    AllGather,
    ReduceScatter,
    AllReduce,
}

/// Returns what an exchange receives. Kernels that are launched afterwards find it there.
pub(crate) type Transfer = Box<dyn FnOnce() -> Result<Vec<Tensor<1>>, Error>>;

pub(crate) trait Transport: Send {
    /// Begins an exchange without waiting for the peers. Two ranks begin theirs in the same order.
    fn start(&self, exchange: Exchange) -> Result<Transfer, Error>;

    /// Whether an exchange makes the host wait for its device.
    fn waits(&self) -> bool {
        true
    }

    /// Begins a collective that gives `len` values, if the transport has its own. Sums are of f32.
    fn collective(
        &self,
        _: Collective,
        _x: &Tensor<1>,
        _len: usize,
    ) -> Option<Result<Transfer, Error>> {
        None
    }

    /// Returns once the device has done all exchanges that were begun.
    fn drain(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// Through host memory and the ranks' mail: between threads, or over TCP.
pub(crate) struct HostTransport(pub Arc<Mailbox>);

impl Transport for HostTransport {
    fn start(&self, exchange: Exchange) -> Result<Transfer, Error> {
        let mailbox = self.0.clone();
        let form = exchange.form;
        let tag = exchange.kind as u8;
        for (peer, tensor) in exchange.sends {
            let data = tensor.try_into_data();
            let data = data.map_err(|error| Error::Device(error.to_string()))?;
            mailbox.send(peer, Frame::Message(tag, data.as_bytes().to_vec()));
        }
        let claim = |(peer, len)| (mailbox.claim(peer), len);
        let claims: Vec<_> = exchange.receives.into_iter().map(claim).collect();
        Ok(Box::new(move || {
            let receive = |(ticket, len): (_, usize)| {
                let bytes = mailbox.take(ticket, tag, Some(len * form.dtype.size()))?;
                let data = TensorData::from_bytes_vec(bytes, [len], form.dtype);
                Ok(Tensor::from_data(data, form.options()))
            };
            claims.into_iter().map(receive).collect()
        }))
    }
}

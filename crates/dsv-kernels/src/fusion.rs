//! The kernels under Burn's fusion, which queues operations and runs them later.
//!
//! Attention and scoring join the queue, so their results are described here in advance. The layers
//! take lists of tensors, which Burn cannot queue: they wait for their inputs to be launched.

use burn::backend::TensorMetadata;
use burn::backend::fusion::custom::{OperationIr, OperationOutput, StreamId};
use burn::backend::fusion::{NoOp, get_client};
use burn::backend::ir::{BackendIr, InitOperationIr};
use burn::backend::tensor::FloatTensor;
use burn_cubecl::tensor::CubeTensor;
use burn_cubecl::{Cube, CubeBackend};

use crate::buffers::Buffers;
use crate::layers::{Layer, Layers};

/// The shapes and types of the kernels' results. Burn trusts them unchecked.
pub mod outputs {
    use burn::backend::fusion::custom::TensorSpec;
    use burn::tensor::DType;

    use crate::problem::Scoring;

    pub fn forward(q: &TensorSpec) -> (TensorSpec, TensorSpec) {
        let [batch, heads, queries, _] = q.shape.dims();
        let log_sum_exp = TensorSpec::new([batch, heads, queries].into(), DType::F32);
        (q.clone(), log_sum_exp)
    }

    pub fn run_means(x: &TensorSpec, run: &usize) -> TensorSpec {
        let [batch, heads, tokens, width] = x.shape.dims();
        let shape = [batch, heads, tokens.div_ceil(*run), width];
        TensorSpec::new(shape.into(), DType::F32)
    }

    pub fn bitmap(scoring: &Scoring, words: usize) -> TensorSpec {
        flat(scoring, words, DType::I32)
    }

    pub fn floats(scoring: &Scoring, per_line: usize) -> TensorSpec {
        flat(scoring, per_line, DType::F32)
    }

    fn flat(scoring: &Scoring, per_line: usize, dtype: DType) -> TensorSpec {
        TensorSpec::new([scoring.heads * scoring.lines() * per_line].into(), dtype)
    }
}

impl Buffers for Cube {
    fn into_buffer(tensor: FloatTensor<Self>) -> CubeTensor {
        let client = tensor.client.clone();
        client.resolve_tensor_float::<CubeBackend>(tensor)
    }

    fn from_buffer(buffer: CubeTensor) -> FloatTensor<Self> {
        let client = get_client::<CubeBackend>(&buffer.device);
        let (shape, dtype) = (buffer.shape(), buffer.dtype);
        let handle = CubeBackend::float_tensor_handle(buffer);
        let init = InitOperationIr::create(shape, dtype, || client.register_tensor_handle(handle));
        let nothing = NoOp::<CubeBackend>::new();
        let results = client.register(StreamId::current(), OperationIr::Init(init), nothing);
        results.output()
    }
}

impl Layers for Cube {
    fn layer(layer: Layer, inputs: Vec<FloatTensor<Self>>) -> FloatTensor<Self> {
        let inputs = inputs.into_iter().map(Self::into_buffer).collect();
        Self::from_buffer(CubeBackend::layer(layer, inputs))
    }

    fn layer_gradients(
        layer: Layer,
        kept: Vec<FloatTensor<Self>>,
        d_output: FloatTensor<Self>,
        wanted: &[bool],
    ) -> Vec<Option<FloatTensor<Self>>> {
        let kept = kept.into_iter().map(Self::into_buffer).collect();
        CubeBackend::layer_gradients(layer, kept, Self::into_buffer(d_output), wanted)
            .into_iter()
            .map(|gradient| gradient.map(Self::from_buffer))
            .collect()
    }
}

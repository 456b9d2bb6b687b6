//! Builds a `[batch, heads, tokens, width]` tensor from heads and spans of others, in one pass over the values.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use burn::tensor::{Device, Tensor, TensorData};
use burn_cubecl::kernel::into_contiguous;
use cubecl::prelude::*;
use cubecl::server::Handle;
use dsv_compute::launch::{CUBE, buffer, cubes_for, empty, launch, with_float};
use dsv_compute::{cube_device, from_primitive, lies_by_token, primitive};

/// Enough for every block's plan at a few sizes.
const KEPT_TABLES: usize = 1024;

/// The tables that were used lately, since an upload stalls the GPU's kernels.
#[derive(Default)]
pub(crate) struct Tables(Mutex<HashMap<Vec<u32>, Arc<Table>>>);

/// Lists of heads and of spans, end to end. A GPU has a copy.
pub(crate) struct Table {
    entries: Vec<u32>,
    uploaded: Option<Handle>,
    device: Device,
    /// The tokens in a span.
    span: usize,
}

/// Where a block of rows lies in a tensor: its first batch item, and where the table starts to list
/// its heads and its spans.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub item: usize,
    pub heads: usize,
    pub spans: usize,
}

pub(crate) struct Block {
    pub source: Tensor<4>,
    pub from: Place,
    pub to: Place,
    /// Its batch items, heads and tokens.
    pub sizes: [usize; 3],
}

/// How a tensor lies in a GPU's memory.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    /// As attention takes it.
    ByHead,
    /// As a linear layer takes it.
    ByToken,
}

impl Order {
    /// The axes in the memory's order, or back again.
    fn axes(self) -> [usize; 4] {
        match self {
            Self::ByHead => [0, 1, 2, 3],
            Self::ByToken => [0, 2, 1, 3],
        }
    }

    fn side(self, place: Place, [_, heads, tokens, _]: [usize; 4]) -> SideLaunch {
        let (head_rows, token_rows) = match self {
            Self::ByHead => (tokens, 1),
            Self::ByToken => (1, heads),
        };
        let Place {
            item,
            heads: head_list,
            spans,
        } = place;
        SideLaunch::new(
            item,
            head_list,
            spans,
            heads * tokens,
            head_rows,
            token_rows,
        )
    }
}

/// A [`Place`], with the rows from one batch item, head or token of its tensor to the next.
#[derive(Clone, Copy, CubeType, CubeLaunch)]
struct Side {
    item: usize,
    head_list: usize,
    span_list: usize,
    item_rows: usize,
    head_rows: usize,
    token_rows: usize,
}

impl Tables {
    pub fn get(
        &self,
        entries: impl Iterator<Item = usize>,
        span: usize,
        device: &Device,
    ) -> Arc<Table> {
        let entries = Vec::from_iter(entries.map(|it| it as u32));
        let mut kept = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        match kept.get(&entries) {
            Some(table) if table.span == span && table.device == *device => return table.clone(),
            _ if kept.len() == KEPT_TABLES => kept.clear(),
            _ => {}
        }
        let upload =
            |cube: cubecl::Device| cube.client().create_from_slice(u32::as_bytes(&entries));
        let table = Arc::new(Table {
            uploaded: cube_device(device).map(upload),
            entries: entries.clone(),
            device: device.clone(),
            span,
        });
        kept.insert(entries, table.clone());
        table
    }
}

impl Table {
    /// The `blocks` cover all of `shape`, and each lies within its source. There is at least one.
    pub fn assemble(&self, shape: [usize; 4], order: Order, blocks: Vec<Block>) -> Tensor<4> {
        match &self.uploaded {
            Some(table) => self.on_gpu(table, shape, order, blocks),
            None => self.on_cpu(shape, blocks),
        }
    }

    fn on_cpu(&self, shape: [usize; 4], blocks: Vec<Block>) -> Tensor<4> {
        let (device, dtype) = (blocks[0].source.device(), blocks[0].source.dtype());
        let row = shape[3] * dtype.size();
        let mut bytes = vec![0; shape[..3].iter().product::<usize>() * row];
        for block in blocks {
            let [items, heads, tokens] = block.sizes;
            let sides = [(block.from, block.source.dims()), (block.to, shape)];
            let source = block.source.into_data();
            for (line, span) in (0..items * heads)
                .flat_map(|line| (0..tokens.div_ceil(self.span)).map(move |span| (line, span)))
            {
                let [from, to] = sides.map(|(place, [_, all_heads, all_tokens, _])| {
                    let head = self.entries[place.heads + line % heads] as usize;
                    let token = self.entries[place.spans + span] as usize * self.span;
                    (((place.item + line / heads) * all_heads + head) * all_tokens + token) * row
                });
                let len = self.span.min(tokens - span * self.span) * row;
                bytes[to..][..len].copy_from_slice(&source.as_bytes()[from..][..len]);
            }
        }
        Tensor::from_data(
            TensorData::from_bytes_vec(bytes, shape, dtype),
            (&device, dtype),
        )
    }

    fn on_gpu(
        &self,
        table: &Handle,
        shape: [usize; 4],
        order: Order,
        blocks: Vec<Block>,
    ) -> Tensor<4> {
        let mut out = None;
        for block in blocks {
            let lies = match lies_by_token(&block.source) {
                true => Order::ByToken,
                false => Order::ByHead,
            };
            let from = lies.side(block.from, block.source.dims());
            let source =
                into_contiguous(primitive(block.source.permute(lies.axes()).reshape([-1])));
            let len = shape.iter().product::<usize>();
            let out = &*out.get_or_insert_with(|| empty(&source, [len], source.dtype));
            let lanes = (16 / out.dtype.size()).min(1 << shape[3].trailing_zeros());
            let [items, heads, tokens] = block.sizes;
            let vectors = items * heads * tokens * shape[3] / lanes;
            // SAFETY: the handle was made from that many entries.
            let table = unsafe { BufferArg::from_raw_parts(table.clone(), self.entries.len()) };
            with_float!(F of out, launch!(
                copy_rows::<F>,
                &out.client,
                cubes_for(&out.client, vectors, CUBE),
                CUBE,
                lanes,
                buffer(&source),
                buffer(out),
                table,
                from,
                order.side(block.to, shape),
                vectors,
                heads,
                tokens,
                self.span,
                shape[3] / lanes
            ));
        }
        let (out, axes) = (from_primitive(out.expect("there is a block")), order.axes());
        out.reshape(axes.map(|axis| shape[axis])).permute(axes)
    }
}

#[cube]
fn row_of(
    side: &Side,
    table: &[u32],
    item: usize,
    head: usize,
    token: usize,
    #[comptime] span: usize,
) -> usize {
    let head = table[side.head_list + head] as usize;
    let token = table[side.span_list + token / span] as usize * span + token % span;
    (side.item + item) * side.item_rows + head * side.head_rows + token * side.token_rows
}

#[cube(launch_unchecked)]
fn copy_rows<F: Float, N: Size>(
    source: &[Vector<F, N>],
    out: &mut [Vector<F, N>],
    table: &[u32],
    from: &Side,
    to: &Side,
    vectors: usize,
    heads: usize,
    tokens: usize,
    #[comptime] span: usize,
    #[comptime] width: usize,
) {
    if ABSOLUTE_POS < vectors {
        let row = ABSOLUTE_POS / width;
        let column = ABSOLUTE_POS % width;
        let line = row / tokens;
        let token = row % tokens;
        let item = line / heads;
        let head = line % heads;
        let read = row_of(from, table, item, head, token, span) * width + column;
        out[row_of(to, table, item, head, token, span) * width + column] = source[read];
    }
}

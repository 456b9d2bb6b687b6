//! The public attention operations: they check sizes, pick a path and bring tensors to its form.

use burn::backend::Dispatch;
use burn::tensor::{DType, Int, Tensor};
use dsv_compute::INDEX_LIMIT;

use crate::autodiff::Differentiable;
use crate::backend::{Kernels, narrow, widen};
use crate::problem::{HEAD_DIM_LIMIT, Problem};
use crate::{Error, KernelPath, Pattern, Selection};

/// The result of [`forward`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attended {
    /// `[batch, heads, queries, head_dim]`
    pub output: Tensor<4>,
    /// `[batch, heads, queries]` in f32; minus infinity for a query with no key.
    pub log_sum_exp: Tensor<3>,
}

impl Attended {
    /// For results merged from several calls of [`forward`] on parts of the keys.
    pub fn new(output: Tensor<4>, log_sum_exp: Tensor<3>) -> Self {
        Self {
            output,
            log_sum_exp,
        }
    }

    /// [`attention`] on the inputs that gave this result, without computing it again. A block that
    /// is recomputed for its backward pass saves attention's forward pass in this way.
    pub fn differentiable(
        self,
        [q, k, v]: [Tensor<4>; 3],
        selection: Option<&Selection>,
    ) -> Result<Tensor<4>, Error> {
        let call = Occupancy::Full.call([&q, &k, &v], selection)?;
        self.check(q.dims())?;
        let [q, k, v, output] = [q, k, v, self.output].map(|x| call.adapt(x).into_dispatch());
        let log_sum_exp = self.log_sum_exp.cast(DType::F32).into_dispatch();
        let bits = call.bits.clone().into_dispatch();
        let output =
            <Dispatch as Differentiable>::resume(q, k, v, bits, output, log_sum_exp, call.problem);
        Ok(call.restore(Tensor::from_dispatch(output)))
    }

    fn check(&self, shape: [usize; 4]) -> Result<(), Error> {
        let found = (self.output.dims(), self.log_sum_exp.dims());
        if found.0 != shape || found.1 != shape[..3] {
            return Err(Error::Shape(format!(
                "the output {:?} and the log-sum-exp {:?} must match q {shape:?}",
                found.0, found.1
            )));
        }
        Ok(())
    }
}

/// The result of [`backward`], each with the shape and type of its input.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// The gradient of the queries.
    pub q: Tensor<4>,
    /// The gradient of the keys.
    pub k: Tensor<4>,
    /// The gradient of the values.
    pub v: Tensor<4>,
}

/// Differentiable `softmax(Q·Kᵀ / √head_dim)·V` over the selected keys, or over all with `None`.
///
/// `q` is `[batch, heads, queries, head_dim]`; `k` and `v` are `[batch, heads, keys, head_dim]`.
/// A query with no key gets zeros. bf16 runs on tensor cores where the device has them; everything
/// else is computed in f32. The output has the type of `q`.
pub fn attention(
    q: Tensor<4>,
    k: Tensor<4>,
    v: Tensor<4>,
    selection: Option<&Selection>,
) -> Result<Tensor<4>, Error> {
    KernelPath::for_tensors(&q.device(), q.dtype()).attention(q, k, v, selection)
}

impl KernelPath {
    /// [`attention`] on this path, whatever the tensors' type.
    pub fn attention(
        self,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
        selection: Option<&Selection>,
    ) -> Result<Tensor<4>, Error> {
        let call = Call::new(self, [&q, &k, &v], selection)?;
        let [q, k, v] = [q, k, v].map(|x| call.adapt(x).into_dispatch());
        let bits = call.bits.clone().into_dispatch();
        let output = <Dispatch as Differentiable>::attend(q, k, v, bits, call.problem);
        Ok(call.restore(Tensor::from_dispatch(output)))
    }
}

/// The forward pass of [`attention`] alone, outside autodiff.
pub fn forward(
    q: Tensor<4>,
    k: Tensor<4>,
    v: Tensor<4>,
    selection: Option<&Selection>,
) -> Result<Attended, Error> {
    Occupancy::Full.forward(q, k, v, selection)
}

/// The backward pass of [`attention`] alone, outside autodiff. When `attended` was merged over more
/// keys than these, the result is these keys' part of the gradients.
pub fn backward(
    q: Tensor<4>,
    k: Tensor<4>,
    v: Tensor<4>,
    selection: Option<&Selection>,
    attended: Attended,
    d_output: Tensor<4>,
) -> Result<Gradients, Error> {
    Occupancy::Full.backward(q, k, v, selection, attended, d_output)
}

/// With fewer, copies fall behind sparse attention.
const SPARE_MULTIPROCESSORS: usize = 4;

/// How much of a GPU a pass takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Occupancy {
    /// Every multiprocessor.
    Full,
    /// All but four. The driver copies within a GPU by a kernel, which would otherwise wait for the
    /// end of the pass.
    BesideTransfers,
}

impl Occupancy {
    fn call(self, tensors: [&Tensor<4>; 3], selection: Option<&Selection>) -> Result<Call, Error> {
        let path = KernelPath::for_tensors(&tensors[0].device(), tensors[0].dtype());
        let mut call = Call::new(path, tensors, selection)?;
        call.problem.spare_multiprocessors =
            usize::from(self == Self::BesideTransfers) * SPARE_MULTIPROCESSORS;
        Ok(call)
    }

    /// [`forward`] with this share of the device.
    pub fn forward(
        self,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
        selection: Option<&Selection>,
    ) -> Result<Attended, Error> {
        let call = self.call([&q, &k, &v], selection)?;
        let [q, k, v] = [q, k, v].map(|x| call.adapt(x.inner()).into_dispatch());
        let bits = call.bits.clone().into_dispatch();
        let (output, log_sum_exp) = <Dispatch as Kernels>::forward(q, k, v, bits, call.problem);
        Ok(Attended::new(
            call.restore(Tensor::from_dispatch(output)),
            Tensor::from_dispatch(log_sum_exp),
        ))
    }

    /// [`backward`] with this share of the device.
    pub fn backward(
        self,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
        selection: Option<&Selection>,
        attended: Attended,
        d_output: Tensor<4>,
    ) -> Result<Gradients, Error> {
        let call = self.call([&q, &k, &v], selection)?;
        attended.check(q.dims())?;
        if d_output.dims() != q.dims() {
            return Err(Error::Shape(format!(
                "the output's gradient {:?} must match q {:?}",
                d_output.dims(),
                q.dims()
            )));
        }
        let Attended {
            output,
            log_sum_exp,
        } = attended;
        let [q, k, v, output, d_output] =
            [q, k, v, output, d_output].map(|x| call.adapt(x.inner()).into_dispatch());
        let log_sum_exp = log_sum_exp.inner().cast(DType::F32).into_dispatch();
        let bits = call.bits.clone().into_dispatch();
        let gradients: [_; 3] = <Dispatch as Kernels>::backward(
            q,
            k,
            v,
            bits,
            output,
            log_sum_exp,
            d_output,
            call.problem,
        )
        .into();
        let [q, k, v] = gradients.map(|x| call.restore(Tensor::from_dispatch(x)));
        Ok(Gradients { q, k, v })
    }
}

/// A checked call, and the caller's form of its tensors.
struct Call {
    problem: Problem,
    bits: Tensor<1, Int>,
    head_dim: usize,
    dtype: DType,
}

impl Call {
    fn new(
        path: KernelPath,
        [q, k, v]: [&Tensor<4>; 3],
        selection: Option<&Selection>,
    ) -> Result<Self, Error> {
        let device = q.device().without_autodiff();
        if !KernelPath::available(&device).contains(&path) {
            return Err(Error::Unavailable(path));
        }
        let [batch, heads, queries, head_dim] = q.dims();
        let keys = k.dims()[2];
        let expected = [batch, heads, keys, head_dim];
        if k.dims() != expected || v.dims() != expected || q.dims().contains(&0) || keys == 0 {
            return Err(Error::Shape(format!(
                "q {:?}, k {:?} and v {:?} must be [batch, heads, tokens, head_dim], with no empty \
                 axis, and may differ only in the tokens of q",
                q.dims(),
                k.dims(),
                v.dims()
            )));
        }
        let sizes = [batch, heads, queries, keys];
        if let Some(selection) = selection {
            if selection.sizes != sizes {
                return Err(Error::Shape(format!(
                    "the selection is for [batch, heads, queries, keys] = {:?}, but the tensors are {sizes:?}",
                    selection.sizes
                )));
            }
            Error::at_most(
                "the number of selected units",
                selection.totals.entries,
                INDEX_LIMIT,
            )?;
        }
        Error::at_most("the head dimension", head_dim, HEAD_DIM_LIMIT)?;
        let pattern = selection.map_or_else(Pattern::default, Selection::pattern);
        let path = path.serving(pattern.group(), head_dim);
        let elements = batch * heads * queries.max(keys) * path.padded(head_dim);
        Error::at_most("the number of elements in a tensor", elements, INDEX_LIMIT)?;
        let problem = Problem {
            path,
            heads: batch * heads,
            queries,
            keys,
            head_dim: path.padded(head_dim),
            scale: (head_dim as f32).sqrt().recip(),
            pattern,
            selected: selection.map(|selection| selection.totals),
            spare_multiprocessors: 0,
        };
        let bits = match selection {
            Some(selection) => selection.bits.clone().to_device(&device),
            None => Tensor::empty([1], (&device, DType::I32)),
        };
        Ok(Self {
            problem,
            bits,
            head_dim,
            dtype: q.dtype(),
        })
    }

    fn adapt(&self, x: Tensor<4>) -> Tensor<4> {
        widen(x, self.problem.head_dim).cast(self.problem.path.dtype())
    }

    fn restore(&self, x: Tensor<4>) -> Tensor<4> {
        narrow(x.cast(self.dtype), self.head_dim)
    }
}

//! The kernels that models use, one at a time: each is a small graph that its device keeps compiled.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, PoisonError};

use surefoot_core::{Activation, Graph, GraphBuilder, Norm, NormKind};
use surefoot_engine::{Feed, TensorProgram};

use crate::tensor::require_epsilon;
use crate::{DType, Device, Error, ErrorKind, Result, Tensor};

/// How many graphs a device keeps.
const KEPT: usize = 8;

/// One kernel with its parameters, for [`Device::run`]. Each works on the last dimension.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Kernel {
    /// `x / sqrt(mean(x²) + epsilon)`.
    RmsNorm {
        /// Added under the square root.
        epsilon: f32,
    },
    /// `(x - mean) / sqrt(variance + epsilon)`.
    LayerNorm {
        /// Added under the square root.
        epsilon: f32,
    },
    /// GELU by the error function.
    Gelu,
    /// `x / (1 + exp(-x))`.
    Silu,
}

/// A kernel, or with `None` the sampler, and the width of its rows.
type Key = (Option<Kernel>, usize);

/// The one that was used last is first.
#[derive(Default)]
pub(crate) struct ProgramCache(Mutex<VecDeque<(Key, Arc<TensorProgram>)>>);

fn graph((kernel, width): Key) -> Result<Graph> {
    let mut graph = GraphBuilder::new();
    let input = graph.input(width)?;
    let mut norm = |kind, epsilon: f32| {
        require_epsilon(epsilon.into())?;
        let gain = graph.table("gain", 1, width)?;
        graph.norm(input, Norm { kind, gain, bias: None, epsilon })
    };
    let result = match kernel {
        Some(Kernel::RmsNorm { epsilon }) => norm(NormKind::Rms, epsilon)?,
        Some(Kernel::LayerNorm { epsilon }) => norm(NormKind::Layer, epsilon)?,
        Some(Kernel::Gelu) => graph.activation(input, Activation::GeluErf),
        Some(Kernel::Silu) => graph.activation(input, Activation::Silu),
        None => input,
    };
    let output = graph.select(result)?;
    if kernel.is_some() { graph.finish(output) } else { graph.finish_sampling(output) }
}

impl Device {
    pub(crate) fn program(&self, key: Key) -> Result<Arc<TensorProgram>> {
        let mut kept = self.programs().0.lock().unwrap_or_else(PoisonError::into_inner);
        let program = match kept.iter().position(|it| it.0 == key).and_then(|at| kept.remove(at)) {
            Some((_, program)) => program,
            None => {
                let (backend, graph) = (self.backend(), graph(key)?);
                let ones = |info: &surefoot_core::WeightInfo| {
                    let gain = backend.create_weight(info)?;
                    backend.upload(&gain, 0, &1f32.to_le_bytes().repeat(info.cols)).map(|()| gain)
                };
                let weights = graph.weights().iter().map(ones).collect::<Result<_>>()?;
                Arc::new(TensorProgram::new(Arc::clone(backend), graph, weights))
            }
        };
        kept.truncate(KEPT - 1);
        kept.push_front((key, Arc::clone(&program)));
        Ok(program)
    }

    /// Copies F32 values to the device. This is [`Tensor::from_slice`].
    pub fn upload(&self, values: &[f32], shape: &[usize]) -> Result<Tensor> {
        Tensor::from_slice(values, shape, self)
    }

    /// Runs one of the kernels that models use, on an F32, F16 or BF16 tensor of this device.
    pub fn run(&self, kernel: Kernel, input: &Tensor) -> Result<Tensor> {
        self.require_same(input.device(), "run a kernel")?;
        let width = input.width("run a kernel")?;
        input.through(&*self.program((Some(kernel), width))?, 1, width)
    }

    /// Copies a tensor of this device to the host, after all earlier work. This is [`Tensor::to_vec`].
    pub fn download(&self, tensor: &Tensor) -> Result<Vec<f32>> {
        self.require_same(tensor.device(), "download")?;
        tensor.to_vec()
    }
}

impl Tensor {
    /// Its values as contiguous F32, which is what graphs take.
    #[doc(hidden)]
    pub fn for_graph(&self) -> Result<Self> {
        if self.dtype() == DType::F64 {
            let (what, fix) = ("cannot run a model's kernel", "Cast the tensor to F32.");
            return Err(Error::mismatch(ErrorKind::DType, what, "f32, f16 or bf16", DType::F64, fix));
        }
        self.cast(DType::F32)?.contiguous()
    }

    /// Runs its rows through a graph as so many sequences, and gives rows of `width` in its own type.
    #[doc(hidden)]
    pub fn through(&self, program: &TensorProgram, sequences: usize, width: usize) -> Result<Self> {
        let (input, mut shape) = (self.for_graph()?, self.shape().to_vec());
        let own_width = shape.pop().unwrap_or(1);
        shape.push(width);
        if self.is_empty() {
            return Self::zeros(&shape, self.dtype(), self.device());
        }
        let output =
            program.run(Feed::Rows(input.array(), [sequences, self.len() / own_width / sequences]))?;
        Self::new(output, self.device()).reshape(&shape)?.cast(self.dtype())
    }
}

/// The logits that `program` gives after each token of `sequences`.
pub fn forward(program: &TensorProgram, device: &Device, sequences: &[impl AsRef<[u32]>]) -> Result<Tensor> {
    let sequences: Vec<_> = sequences.iter().map(AsRef::as_ref).collect();
    if sequences.is_empty() || sequences.iter().any(|tokens| tokens.is_empty()) {
        let what = "cannot run a sequence";
        return Err(Error::mismatch(ErrorKind::Input, what, "1 or more tokens", 0, "Give some."));
    }
    program.run(Feed::Tokens(&sequences)).map(|logits| Tensor::new(logits, device))
}

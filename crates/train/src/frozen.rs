//! The base model's weights on the device, at no more than the size that they have in their files.

use std::ops::Range;
use std::sync::Arc;

use surefoot_core::array::Array;
use surefoot_core::training::{Matrix, MixedPrecision, Rules};
use surefoot_core::{Buffer, Graph, GraphBuilder, Index, Op, Role, WeightId, WeightInfo};
use surefoot_engine::{Feed, LoadOptions, TensorProgram};
use surefoot_models::Weights;

use crate::rows::matrix;
use crate::{DType, Device, Error, Format, Result, Tensor};

enum Stored {
    /// A table, or a matrix of floats that is multiplied.
    Plain(Tensor),
    /// Such a matrix, as the back end's kernels multiply it.
    Unpacked(Matrix),
    /// A block format, in the back end's own layout. It is unpacked for each use.
    Packed(Buffer),
    /// A matrix whose rows are looked up, and the program that does so.
    Listed(Buffer, Box<TensorProgram>),
}

pub(crate) struct Frozen {
    device: Device,
    rules: Option<Box<dyn Rules>>,
    weights: Vec<(WeightInfo, Stored)>,
}

fn look_up(device: &Device, info: &WeightInfo, buffer: Buffer) -> Result<TensorProgram> {
    let mut graph = GraphBuilder::new();
    let weight = graph.matrix(&info.name, info.format, info.rows, info.cols)?;
    let rows = graph.embed(weight, Index::Token, 1.0)?;
    let output = graph.select(rows)?;
    Ok(TensorProgram::new(Arc::clone(device.backend()), graph.finish(output)?, vec![buffer]))
}

impl Frozen {
    /// Moves the first `count` weights of `graph`. `head` is its output matrix.
    pub fn upload(
        (device, rules): (&Device, Option<Box<dyn Rules>>),
        (graph, weights): (&Graph, &Weights),
        (count, head): (usize, WeightId),
        options: &LoadOptions,
    ) -> Result<Self> {
        let infos = &graph.weights()[..count];
        let embedded = graph.nodes().iter().filter(|node| matches!(node.op, Op::Embed { .. }));
        let listed: Vec<_> =
            embedded.flat_map(|node| node.op.matrices()).chain([head]).map(WeightId::index).collect();
        let mixed = rules.as_deref().and_then(Rules::mixed_precision);
        let is_packed =
            |info: &WeightInfo| !info.format.is_float() || (mixed.is_some() && info.role == Role::Matrix);
        let packed: Vec<_> = (0..count).filter(|at| listed.contains(at) || is_packed(&infos[*at])).collect();
        let total = infos.iter().map(WeightInfo::bytes).sum();
        let (backend, report) = (device.backend().as_ref(), |done, _| options.report_upload(done, total));
        let threads = options.upload_threads();
        let buffers = surefoot_engine::upload_some(backend, (graph, &packed), weights, threads, &report)?;
        let mut done: u64 = packed.iter().map(|&at| infos[at].bytes()).sum();
        let (mut buffers, mut bytes) = (packed.into_iter().zip(buffers).peekable(), vec![]);
        let store = |(at, info): (usize, &WeightInfo)| {
            let stored = match buffers.next_if(|next| next.0 == at) {
                Some((_, buffer)) if listed.contains(&at) => {
                    Stored::Listed(buffer.clone(), Box::new(look_up(device, info, buffer)?))
                }
                Some((_, buffer)) => match mixed {
                    Some(mixed) if info.format.is_float() => {
                        let matrix = mixed.unpack(&buffer, 0..info.rows)?;
                        device.synchronize().map(|()| Stored::Unpacked(matrix))?
                    }
                    _ => Stored::Packed(buffer),
                },
                None => {
                    weights.read(at, 0..info.rows, &mut bytes)?;
                    done += info.bytes();
                    options.report_upload(done, total)?;
                    let dtype = match info.format {
                        Format::F16 => DType::F16,
                        Format::BF16 => DType::BF16,
                        _ => DType::F32,
                    };
                    Stored::Plain(Tensor::from_bytes(&bytes, &[info.rows, info.cols], dtype, device)?)
                }
            };
            Ok((info.clone(), stored))
        };
        let weights = infos.iter().enumerate().map(store).collect::<Result<_>>()?;
        Ok(Self { device: device.clone(), rules, weights })
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The back end's own, which the weights were prepared for.
    pub fn rules(&self) -> Option<&dyn Rules> {
        self.rules.as_deref()
    }

    pub fn mixed_precision(&self) -> Option<&dyn MixedPrecision> {
        self.rules().and_then(Rules::mixed_precision)
    }

    /// In F32.
    pub fn table(&self, id: WeightId) -> Result<Array> {
        self.whole(id).map(|table| table.values)
    }

    /// All of a weight, as the rules multiply it.
    pub fn whole(&self, id: WeightId) -> Result<Matrix> {
        match &self.weights[id.index()] {
            (_, Stored::Plain(tensor)) => Ok(tensor.array().clone().into()),
            (_, Stored::Unpacked(matrix)) => Ok(matrix.clone()),
            (info, _) => self.slab(id, 0..info.rows),
        }
    }

    /// The same for some rows of the output matrix or a block format.
    pub fn slab(&self, id: WeightId, rows: Range<usize>) -> Result<Matrix> {
        match (self.mixed_precision(), &self.weights[id.index()].1) {
            (Some(mixed), Stored::Packed(buffer) | Stored::Listed(buffer, _)) => mixed.unpack(buffer, rows),
            _ => self.rows(id, &Vec::from_iter(rows.map(|row| row as u32))).map(matrix),
        }
    }

    /// Some rows of the output matrix, an embedding or a block format, in F32.
    pub fn rows(&self, id: WeightId, rows: &[u32]) -> Result<Tensor> {
        let (info, stored) = &self.weights[id.index()];
        let array = match stored {
            Stored::Listed(_, program) => program.run(Feed::Tokens(&[rows]))?,
            Stored::Packed(buffer) => {
                look_up(&self.device, info, buffer.clone())?.run(Feed::Tokens(&[rows]))?
            }
            Stored::Plain(_) | Stored::Unpacked(_) => {
                return Err(Error::internal("cannot look up a weight", "it is only multiplied"));
            }
        };
        Tensor::new(array, &self.device).reshape(&[rows.len(), info.cols])
    }
}

impl Drop for Frozen {
    /// Kernels may still be reading the weights.
    fn drop(&mut self) {
        let _ = self.device.synchronize();
    }
}

//! The base model's weights on the device, at the size that they have in their files.

use std::sync::Arc;

use surefoot_core::{Buffer, Graph, GraphBuilder, Index, Op, WeightId, WeightInfo};
use surefoot_engine::{Feed, LoadOptions, Procedure};
use surefoot_models::Weights;

use crate::{DType, Device, Error, Format, Result, Tensor};

enum Stored {
    /// A table, or a matrix of floats that is multiplied.
    Plain(Tensor),
    /// A block format, in the back end's own layout. Its embedding kernel unpacks it for each use.
    Packed(Buffer),
    /// A matrix whose rows are looked up, and the program that does so.
    Listed(Box<Procedure>),
}

pub(super) struct Frozen {
    device: Device,
    weights: Vec<(WeightInfo, Stored)>,
}

fn look_up(device: &Device, info: &WeightInfo, buffer: Buffer) -> Result<Procedure> {
    let mut graph = GraphBuilder::new();
    let weight = graph.matrix(&info.name, info.format, info.rows, info.cols)?;
    let rows = graph.embed(weight, Index::Token, 1.0)?;
    let output = graph.select(rows)?;
    Ok(Procedure::new(Arc::clone(device.backend()), graph.finish(output)?, vec![buffer]))
}

impl Frozen {
    /// Moves the first `count` weights of `graph`. `head` is its output matrix.
    pub fn upload(
        device: &Device,
        (graph, weights): (&Graph, &Weights),
        (count, head): (usize, WeightId),
        options: &LoadOptions,
    ) -> Result<Self> {
        let infos = &graph.weights()[..count];
        let embedded = graph.nodes().iter().filter(|node| matches!(node.op, Op::Embed { .. }));
        let listed: Vec<_> =
            embedded.flat_map(|node| node.op.matrices()).chain([head]).map(WeightId::index).collect();
        let packed: Vec<_> =
            (0..count).filter(|at| listed.contains(at) || !infos[*at].format.is_float()).collect();
        let total = infos.iter().map(WeightInfo::bytes).sum();
        let (backend, report) = (device.backend().as_ref(), |done, _| options.report_upload(done, total));
        let buffers = surefoot_engine::upload_some(
            backend,
            (graph, &packed),
            weights,
            options.upload_threads(),
            &report,
        )?;
        let mut done: u64 = packed.iter().map(|&at| infos[at].bytes()).sum();
        let (mut buffers, mut bytes) = (packed.into_iter().zip(buffers).peekable(), vec![]);
        let store = |(at, info): (usize, &WeightInfo)| {
            let stored = match buffers.next_if(|next| next.0 == at) {
                Some((_, buffer)) if listed.contains(&at) => {
                    Stored::Listed(Box::new(look_up(device, info, buffer)?))
                }
                Some((_, buffer)) => Stored::Packed(buffer),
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
        Ok(Self {
            device: device.clone(),
            weights: infos.iter().enumerate().map(store).collect::<Result<_>>()?,
        })
    }

    /// All of a weight, in F32.
    pub fn whole(&self, id: WeightId) -> Result<Tensor> {
        match &self.weights[id.index()] {
            (_, Stored::Plain(tensor)) => tensor.cast(DType::F32),
            (info, _) => self.rows(id, &Vec::from_iter(0..info.rows as u32)),
        }
    }

    /// Some rows of the output matrix, an embedding or a block format, in F32.
    pub fn rows(&self, id: WeightId, rows: &[u32]) -> Result<Tensor> {
        let (info, stored) = &self.weights[id.index()];
        let array = match stored {
            Stored::Listed(procedure) => procedure.run(Feed::Tokens(&[rows]))?,
            Stored::Packed(buffer) => {
                look_up(&self.device, info, buffer.clone())?.run(Feed::Tokens(&[rows]))?
            }
            Stored::Plain(_) => {
                return Err(Error::internal("cannot look up a weight", "it is only multiplied"));
            }
        };
        Tensor::new(array, &self.device).reshape(&[rows.len(), info.cols])
    }
}

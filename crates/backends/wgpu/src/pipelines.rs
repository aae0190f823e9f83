//! Compiles shaders when they are first needed, and keeps the results.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use surefoot_core::{Error, Result};

use crate::disk_cache::DiskCache;
use crate::gpu::Gpu;
use crate::native;
use crate::shader::{Declared, Shader};

#[derive(Debug)]
pub(crate) struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub buffers: Vec<Declared>,
}

#[derive(Debug)]
pub(crate) struct Pipelines {
    compiled: Mutex<HashMap<Shader, Arc<Pipeline>>>,
    disk: Option<DiskCache>,
}

impl Pipelines {
    pub fn new(gpu: &Gpu) -> Self {
        Self { compiled: Mutex::default(), disk: DiskCache::open(gpu) }
    }

    pub fn compiled(&self) -> MutexGuard<'_, HashMap<Shader, Arc<Pipeline>>> {
        self.compiled.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A pipeline for each shader. Those that are new are compiled side by side.
    pub fn get(&self, gpu: &Gpu, shaders: &[&Shader]) -> Result<Vec<Arc<Pipeline>>> {
        let mut missing: Vec<&Shader> = vec![];
        for shader in shaders {
            if !missing.contains(shader) && !self.compiled().contains_key(shader) {
                missing.push(shader);
            }
        }
        let compile = |shader: &Shader| {
            let doing = format!("compile its {} kernel", shader.kernel);
            let pipeline = gpu.guard(&doing, || self.compile(gpu, shader)).map_err(|error| {
                // wgpu reports a fault of the driver's compiler as the loss of the device.
                let fix = "Update its driver, choose another --device, or set SUREFOOT_WGPU_FEATURES=none to use plainer kernels.";
                Error::new(error.kind(), format!("{} cannot {doing}", gpu.info.id), error.problem().why(), fix)
            })?;
            self.compiled().insert(shader.clone(), Arc::new(pipeline));
            Ok(())
        };
        side_by_side(&missing, compile)?;
        if let Some(disk) = self.disk.as_ref().filter(|_| !missing.is_empty()) {
            disk.save();
        }
        let compiled = self.compiled();
        Ok(shaders.iter().map(|&shader| Arc::clone(&compiled[shader])).collect())
    }

    fn compile(&self, gpu: &Gpu, shader: &Shader) -> Result<Pipeline> {
        let (source, label) = (shader.source()?, Some(shader.kernel));
        let entry = |(binding, declared): (u32, &Declared)| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: !declared.written },
                has_dynamic_offset: false,
                min_binding_size: wgpu::BufferSize::new(16),
            },
            count: None,
        };
        let entries: Vec<_> = (0..).zip(&source.buffers).map(entry).collect();
        let layout = gpu
            .device
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let compute = gpu.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&gpu.device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            })),
            module: &native::unchecked_module(&gpu.device, shader.kernel, &source.wgsl),
            entry_point: Some("main"),
            // Every kernel writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: self.disk.as_ref().map(DiskCache::cache),
        });
        Ok(Pipeline { compute, layout, buffers: source.buffers })
    }
}

/// Where no thread can be started, as in a browser, the calling thread does all the work.
fn side_by_side(shaders: &[&Shader], compile: impl Fn(&Shader) -> Result<()> + Sync) -> Result<()> {
    let queue = Mutex::new(shaders.iter());
    let next = || queue.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || std::iter::from_fn(next).try_for_each(|shader| compile(shader));
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(shaders.len());
    if threads <= 1 {
        return work();
    }
    std::thread::scope(|scope| {
        let helpers: Vec<_> =
            (1..threads).flat_map(|_| std::thread::Builder::new().spawn_scoped(scope, work)).collect();
        let own = work();
        helpers.into_iter().flat_map(|helper| helper.join()).fold(own, Result::and)
    })
}

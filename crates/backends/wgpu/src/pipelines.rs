//! Compiles kernels when they are first needed, and keeps the results.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use surefoot_core::{Result, setting};
use surefoot_gpu::lock;
use wgpu::{BindGroupEntry, Buffer};

use crate::device::Device;
use crate::disk_cache::DiskCache;
use crate::driver;
use crate::kernels::{Declared, Kernel, Source};
use crate::threads::side_by_side;

#[derive(Debug)]
pub(crate) struct Pipeline {
    compute: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
    pub buffers: Vec<Declared>,
}

impl Pipeline {
    /// `buffers` are in the order in which the kernel declares them.
    pub fn bind<'a>(
        &self,
        device: &Device,
        buffers: impl IntoIterator<Item = &'a Buffer>,
    ) -> wgpu::BindGroup {
        let entry =
            |(binding, it): (_, &'a Buffer)| BindGroupEntry { binding, resource: it.as_entire_binding() };
        let entries = &Vec::from_iter((0..).zip(buffers).map(entry));
        device.raw.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.layout,
            entries,
        })
    }

    /// Launches `groups` workgroups, in lines of `grid`.
    pub fn dispatch(
        &self,
        pass: &mut wgpu::ComputePass,
        buffers: &wgpu::BindGroup,
        groups: usize,
        grid: usize,
    ) {
        pass.set_pipeline(&self.compute);
        pass.set_bind_group(0, buffers, &[]);
        pass.dispatch_workgroups(groups.min(grid) as u32, groups.div_ceil(grid) as u32, 1);
    }
}

#[derive(Debug)]
pub(crate) struct Pipelines {
    compiled: Mutex<HashMap<Kernel, Arc<Pipeline>>>,
    disk: Option<DiskCache>,
}

impl Pipelines {
    pub fn new(device: &Device) -> Self {
        Self { compiled: Mutex::default(), disk: DiskCache::open(device) }
    }

    pub fn compiled(&self) -> MutexGuard<'_, HashMap<Kernel, Arc<Pipeline>>> {
        lock(&self.compiled)
    }

    /// A pipeline for each kernel. Those that are new are compiled side by side.
    pub fn get(&self, device: &Device, kernels: &[&Kernel]) -> Result<Vec<Arc<Pipeline>>> {
        let mut missing: Vec<&Kernel> = vec![];
        for kernel in kernels {
            if !missing.contains(kernel) && !self.compiled().contains_key(kernel) {
                missing.push(kernel);
            }
        }
        let compile = |kernel: &Kernel| {
            let doing = format!("compile its {} kernel", kernel.name);
            let pipeline = device.guard(&doing, || self.compile(device, kernel)).map_err(|error| {
                // wgpu reports a fault of the driver's compiler as the loss of the device.
                let plainer = "set SUREFOOT_WGPU_FEATURES=none to use plainer kernels";
                let fix = format!("Update its driver, choose another {}, or {plainer}.", setting("device"));
                device.error(error.kind(), &doing, error.problem().why(), &fix)
            })?;
            self.compiled().insert(kernel.clone(), Arc::new(pipeline));
            Ok(())
        };
        side_by_side(&missing, usize::MAX, |kernel| compile(kernel))?;
        if let Some(disk) = self.disk.as_ref().filter(|_| !missing.is_empty()) {
            disk.save();
        }
        let compiled = self.compiled();
        Ok(kernels.iter().map(|&kernel| Arc::clone(&compiled[kernel])).collect())
    }

    fn compile(&self, device: &Device, kernel: &Kernel) -> Result<Pipeline> {
        let (source, label) = (kernel.source()?, Some(kernel.name));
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
        let layout = device
            .raw
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
        let compute = device.raw.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.raw.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 0,
            })),
            module: &module(device, kernel, &source)?,
            entry_point: Some("main"),
            // Every kernel writes its workgroup memory before it reads it.
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: self.disk.as_ref().map(|disk| &disk.cache),
        });
        Ok(Pipeline { compute, layout, buffers: source.buffers })
    }
}

fn module(device: &Device, kernel: &Kernel, source: &Source) -> Result<wgpu::ShaderModule> {
    #[cfg(not(target_family = "wasm"))]
    let refusal = |why: &str| device.error(surefoot_core::ErrorKind::Device, "compile a kernel", why, "");
    #[cfg(windows)]
    if let Some(model) = driver::shader_model(&device.adapter, &device.raw) {
        let bytecode = crate::hlsl::bytecode(source, model).map_err(|why| refusal(&why.to_string()))?;
        return Ok(driver::compiled_module(&device.raw, kernel.name, &bytecode));
    }
    let shader = match device.target.matrix_shape {
        #[cfg(not(target_family = "wasm"))]
        shape if kernel.has_fragments() && shape != [shape[0]; 3] => {
            let module = crate::matrix_units::reshaped(&source.wgsl, shape).map_err(|why| refusal(&why))?;
            wgpu::ShaderSource::Naga(std::borrow::Cow::Owned(module))
        }
        _ => wgpu::ShaderSource::Wgsl(source.wgsl.as_str().into()),
    };
    Ok(driver::unchecked_module(&device.raw, kernel.name, shader))
}

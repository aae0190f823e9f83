//! An open device and its queue. Whatever wgpu or a driver reports becomes a typed error here.

use std::ops::RangeInclusive;
use std::sync::{Arc, OnceLock};

use surefoot_core::{DeviceInfo, DeviceKind, Error, ErrorKind, Result, setting};
use surefoot_gpu::{cannot_open, or_another_device};

use crate::blocks::BLOCK_BYTES;
use crate::driver::{self, Facts, without_panic};
use crate::enumerate::{Adapter, describe};
use crate::matrix_units::Shape;
use crate::pace::Pace;
use crate::switches::Switches;
use crate::target::{AMD, APPLE, INTEL, NVIDIA, Offer, Target};

const MATRICES: wgpu::Features =
    wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(wgpu::Features::SHADER_F16);

/// Counts the queue's submissions.
pub(crate) type Submission = u64;

#[derive(Debug)]
pub(crate) struct Device {
    pub info: DeviceInfo,
    pub target: Target,
    pub adapter: wgpu::Adapter,
    pub raw: wgpu::Device,
    pub pace: Pace,
    queue: wgpu::Queue,
    /// The submissions until one is dropped, as Metal drops one that fails. None is while this is 0.
    #[cfg(feature = "driver-tests")]
    pub until_loss: std::sync::Mutex<usize>,
    /// Why the device can no longer be used.
    fault: Arc<OnceLock<String>>,
}

fn offer(adapter: &wgpu::Adapter, kind: DeviceKind) -> Offer {
    let (info, features) = (adapter.get_info(), adapter.features());
    let metal = info.backend == wgpu::Backend::Metal;
    // Metal names no vendor and no subgroup width. Apple's own GPUs all have subgroups of 32.
    let apple = info.vendor == APPLE || metal && info.name.starts_with("Apple");
    let widths =
        if apple { 32..=32 } else { info.subgroup_min_size as usize..=info.subgroup_max_size as usize };
    let usable = [widths.start(), widths.end()].iter().all(|width| width.is_power_of_two() && **width <= 128);
    // DX12 has packed dot products wherever it has F16 and a current compiler; Metal has none.
    let dx12_dot = info.backend == wgpu::Backend::Dx12
        && features.contains(wgpu::Features::SHADER_F16)
        && [AMD, INTEL, NVIDIA].contains(&info.vendor);
    let facts = driver::facts(adapter);
    Offer {
        vendor: if apple { APPLE } else { info.vendor },
        kind,
        limits: adapter.limits(),
        matrix_shapes: matrix_shapes(adapter, widths.clone(), &facts),
        subgroups: (usable && features.contains(wgpu::Features::SUBGROUP)).then_some(widths),
        // A software driver takes them too, so that tests reach those kernels.
        dot: dx12_dot || facts.packed_dot || kind == DeviceKind::Software,
        // SPIR-V allows it everywhere, but lavapipe 26 loads the wrong values.
        packed_tiles: info.backend == wgpu::Backend::Vulkan && info.vendor == NVIDIA,
        has_blocks: matches!(info.backend, wgpu::Backend::Vulkan | wgpu::Backend::Dx12),
    }
}

#[cfg(not(target_family = "wasm"))]
fn matrix_shapes(adapter: &wgpu::Adapter, subgroups: RangeInclusive<usize>, facts: &Facts) -> Vec<Shape> {
    use wgpu::CooperativeScalarType::{F16, F32};
    let (info, mut listed) = (adapter.get_info(), adapter.cooperative_matrix_properties());
    listed.retain(|it| adapter.features().contains(MATRICES) && (it.ab_type, it.cr_type) == (F16, F32));
    let shapes =
        listed.iter().map(|it| [it.m_size, it.n_size, it.k_size].map(|side| side as usize)).collect();
    let (vendor, name, mixed_dot) = (info.vendor, &*info.name, facts.mixed_dot);
    crate::matrix_units::Claim { vendor, name, subgroups, mixed_dot, shapes }.real_shapes()
}

/// WebGPU has no cooperative matrices, and a browser's module lacks their kernels.
#[cfg(target_family = "wasm")]
fn matrix_shapes(_: &wgpu::Adapter, _: RangeInclusive<usize>, _: &Facts) -> Vec<Shape> {
    vec![]
}

/// The whole chain of causes, on one line.
fn explain(error: &dyn std::error::Error) -> String {
    error.to_string().split_whitespace().collect::<Vec<_>>().join(" ")
}

impl Device {
    pub async fn open(adapter: wgpu::Adapter, id: &str, switches: &Switches) -> Result<Self> {
        let Adapter { name, kind, .. } = describe(&adapter);
        let refusal = |why: String| cannot_open(id, why, or_another_device("Update its driver"));
        let target = Target::new(&offer(&adapter, kind), switches)?;
        let (threads, Target { shared_bytes, buffers, .. }) = (target.most_threads(), &target);
        if threads < 128 || *shared_bytes < 16 << 10 || *buffers < 8 {
            return Err(refusal(format!(
                "it has {threads} threads and {shared_bytes} bytes a workgroup and {buffers} buffers a kernel, where 128, 16384 and 8 are needed"
            )));
        }
        let mut features =
            adapter.features() & (wgpu::Features::TIMESTAMP_QUERY | wgpu::Features::PIPELINE_CACHE);
        features.set(wgpu::Features::SUBGROUP, target.subgroups.is_some());
        features.set(MATRICES, target.matrix_side.is_some());
        #[cfg(windows)]
        features.set(wgpu::Features::PASSTHROUGH_SHADERS, adapter.get_info().backend == wgpu::Backend::Dx12);
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("surefoot"),
            required_features: features,
            required_limits: target.limits.clone(),
            memory_hints: wgpu::MemoryHints::Manual {
                suballocated_device_memory_block_size: BLOCK_BYTES..BLOCK_BYTES,
            },
            experimental_features: driver::experimental_features(),
            ..Default::default()
        };
        // On the native APIs this call does all the work, and panics if a driver goes back on its offer.
        let request = without_panic(|| adapter.request_device(&descriptor)).map_err(refusal)?;
        let (device, queue) = request.await.map_err(|error| refusal(explain(&error)))?;

        let fault = Arc::new(OnceLock::new());
        let (lost, uncaught) = (Arc::clone(&fault), Arc::clone(&fault));
        device.set_device_lost_callback(move |reason, message| {
            lost.get_or_init(|| format!("the device was lost ({reason:?}) {message}").trim_end().to_owned());
        });
        device.on_uncaptured_error(Arc::new(move |error| {
            uncaught.get_or_init(|| explain(&error));
        }));
        let info = DeviceInfo { id: id.to_owned(), name, kind, kernels: target.kernels() };
        Ok(Self {
            info,
            target,
            adapter,
            raw: device,
            pace: Pace::default(),
            queue,
            #[cfg(feature = "driver-tests")]
            until_loss: Default::default(),
            fault,
        })
    }

    /// Marks the device as unusable from now on.
    pub fn fail(&self, why: String) -> Error {
        let why = self.fault.get_or_init(|| why).clone();
        let device = setting("device");
        let fix = format!(
            "Start again. If it recurs, run `surefoot doctor`, update the driver, or choose another {device}."
        );
        Error::new(ErrorKind::Device, format!("{} stopped working", self.info.id), why, fix)
    }

    pub fn healthy(&self) -> Result<()> {
        self.fault.get().map_or(Ok(()), |why| Err(self.fail(why.clone())))
    }

    /// Says that it cannot do `doing`.
    pub fn error(&self, kind: ErrorKind, doing: &str, why: &str, fix: &str) -> Error {
        Error::new(kind, format!("{} cannot {doing}", self.info.id), why, fix)
    }

    pub fn out_of_memory(&self, doing: &str, why: &str) -> Error {
        let (quant, [context, device]) = (setting("quant").to("q4_k_m"), ["context", "device"].map(setting));
        let fix =
            format!("Free some of its memory, or try {quant}, a smaller {context} or another {device}.");
        self.error(ErrorKind::OutOfMemory, doing, why, &fix)
    }

    /// Runs calls to wgpu, which reports errors on the side, and panics on a few of a driver's.
    pub fn guard<T>(&self, doing: &str, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.healthy()?;
        let mut reported = None;
        let result = without_panic(|| self.capture(&mut reported, calls)).map_err(|why| self.fail(why))?;
        if let Some(wgpu::Error::OutOfMemory { .. }) = reported {
            return Err(self.out_of_memory(doing, "its driver ran out of memory"));
        }
        self.healthy()?;
        let Some(error) = reported else { return result };
        let fix = or_another_device("Update its driver") + " If that does not help, please report it.";
        Err(self.error(ErrorKind::Device, doing, &explain(&error), &fix))
    }

    /// Waits for all that has been queued.
    pub fn finish(&self, doing: &str) -> Result<()> {
        self.guard(doing, || self.poll(Some(self.submit(self.encoder())?)))
    }

    pub fn write(&self, buffer: &wgpu::Buffer, offset: u64, bytes: &[u8]) {
        self.queue.write_buffer(buffer, offset, bytes);
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&Default::default())
    }

    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<Submission> {
        self.submit_finished(encoder.finish())
    }

    pub fn seconds_a_tick(&self) -> f64 {
        f64::from(self.queue.get_timestamp_period()) * 1e-9
    }
}

/// wgpu's own `poll` panics when the device is lost, so these call the layer beneath it.
#[cfg(not(target_family = "wasm"))]
impl Device {
    fn capture<T>(&self, reported: &mut Option<wgpu::Error>, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        use wgpu::ErrorFilter::{Internal, OutOfMemory, Validation};
        let internal = self.raw.push_error_scope(Internal);
        let validation = self.raw.push_error_scope(Validation);
        let memory = self.raw.push_error_scope(OutOfMemory);
        let result = calls();
        for scope in [memory, validation, internal] {
            let error = driver::immediately(scope.pop())?;
            *reported = reported.take().or(error);
        }
        result
    }

    pub fn submit_finished(&self, commands: wgpu::CommandBuffer) -> Result<Submission> {
        #[cfg(feature = "driver-tests")]
        let commands = {
            let mut left = surefoot_gpu::lock(&self.until_loss);
            let is_lost = *left == 1;
            *left = left.saturating_sub(1);
            if is_lost { self.encoder().finish() } else { commands }
        };
        let submission = self
            .queue
            .as_core()
            .zip(commands.as_core())
            .and_then(|(queue, commands)| queue.submit(&[commands]));
        submission.ok_or_else(|| Error::internal("cannot submit work to a GPU", "its queue refused it"))
    }

    /// Runs the callbacks of finished work, after waiting for `submission` if there is one.
    pub fn poll(&self, submission: Option<Submission>) -> Result<()> {
        /// Far longer than any submission takes on hardware.
        const PATIENCE: std::time::Duration = std::time::Duration::from_secs(60);
        let timeout = (self.info.kind != DeviceKind::Software).then_some(PATIENCE);
        let wait = |index| wgpu::wgt::PollType::Wait { submission_index: Some(index), timeout };
        let status =
            self.raw.as_core().map(|device| device.poll(submission.map_or(wgpu::wgt::PollType::Poll, wait)));
        match status {
            Some(Err(wgpu::wgc::device::WaitIdleError::Timeout)) => {
                Err(self.fail(format!("it finished no work in {} seconds", PATIENCE.as_secs())))
            }
            Some(Err(error)) => Err(self.fail(explain(&error))),
            _ => self.healthy(),
        }
    }
}

/// A browser reports errors later, to the handler, and runs callbacks by itself.
#[cfg(target_family = "wasm")]
impl Device {
    fn capture<T>(&self, _: &mut Option<wgpu::Error>, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        calls()
    }

    pub fn submit_finished(&self, commands: wgpu::CommandBuffer) -> Result<Submission> {
        self.queue.submit([commands]);
        Ok(0)
    }

    pub fn poll(&self, _: Option<Submission>) -> Result<()> {
        self.healthy()
    }
}

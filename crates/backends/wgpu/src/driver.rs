//! The calls that need care: to Vulkan, DXGI and Metal for what wgpu does not tell of an adapter,
//! and to the parts of wgpu that trust their caller, panic or return futures.

#![allow(unsafe_code, reason = "this module calls the graphics APIs")]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use surefoot_core::{Error, Result};

/// One pool of memory that an adapter can allocate from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heap {
    /// Its size in bytes.
    pub size: u64,
    /// What this process could allocate now, at most `size`, where the driver tells.
    pub free: Option<u64>,
    /// Whether it is the GPU's own memory, as opposed to host memory that the GPU can reach.
    pub device_local: bool,
}

impl Heap {
    #[cfg(not(target_family = "wasm"))]
    fn new(size: u64, budget_and_usage: Option<(u64, u64)>, device_local: bool) -> Self {
        let free = budget_and_usage.map(|(budget, usage)| budget.saturating_sub(usage).min(size));
        Self { size, free, device_local }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Facts {
    pub uuid: Option<[u8; 16]>,
    pub luid: Option<[u8; 8]>,
    pub heaps: Vec<Heap>,
    /// Whether dot products of four signed bytes are fast.
    pub packed_dot: bool,
    /// And those of signed with unsigned ones.
    #[cfg(not(target_family = "wasm"))]
    pub mixed_dot: bool,
}

/// Turns a panic inside wgpu into its message.
pub(crate) fn without_panic<T>(calls: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(calls)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        text.unwrap_or("its driver failed").to_owned()
    })
}

/// The value of one of wgpu's futures, which on the native APIs are ready when they are made.
pub(crate) fn immediately<T>(future: impl Future<Output = T>) -> Result<T> {
    match pin!(future).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Ok(value),
        Poll::Pending => Err(Error::internal("cannot reach a GPU", "a call that must not block would")),
    }
}

pub(crate) fn experimental_features() -> wgpu::ExperimentalFeatures {
    // SAFETY: the only one requested is cooperative matrices, in sizes that the adapter lists.
    unsafe { wgpu::ExperimentalFeatures::enabled() }
}

/// One of this crate's kernels, without the bounds checks and loop counters that wgpu would add.
pub(crate) fn unchecked_module(
    device: &wgpu::Device,
    name: &str,
    source: wgpu::ShaderSource,
) -> wgpu::ShaderModule {
    let descriptor = wgpu::ShaderModuleDescriptor { label: Some(name), source };
    // SAFETY: every index comes from a shape that sized the buffer (checked when a plan is compiled),
    // from a step that passed `Plan::check`, from a sampled token that the kernel checks, or from a router's
    // choices, which name experts whatever the scores are. No loop's end and no divisor depends on an activation,
    // but for sampling's, which drops a token each round, and those over an expert's share of the step's rows.
    unsafe { device.create_shader_module_trusted(descriptor, wgpu::ShaderRuntimeChecks::unchecked()) }
}

/// The same from the bytecode that [`crate::hlsl`] has made of one.
#[cfg(windows)]
pub(crate) fn compiled_module(device: &wgpu::Device, name: &str, bytecode: &[u8]) -> wgpu::ShaderModule {
    // Only Metal reads the size.
    let main = [wgpu::PassthroughShaderEntryPoint { name: "main".into(), workgroup_size: (1, 1, 1) }];
    let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
        label: Some(name),
        entry_points: main[..].into(),
        dxil: Some(bytecode.into()),
        ..Default::default()
    };
    // SAFETY: as above. Its registers are those of the pipeline's layout, and a stored one has passed its checksum.
    unsafe { device.create_shader_module_passthrough(descriptor) }
}

/// The shader model to compile for, if the device is DX12's. wgpu offers subgroups only where it has found DXC.
#[cfg(windows)]
pub(crate) fn shader_model(
    adapter: &wgpu::Adapter,
    device: &wgpu::Device,
) -> Option<wgpu::naga::back::hlsl::ShaderModel> {
    use wgpu::naga::back::hlsl::ShaderModel;
    use windows::Win32::Graphics::Direct3D12::{
        D3D_SHADER_MODEL_6_4, D3D12_FEATURE_DATA_SHADER_MODEL, D3D12_FEATURE_SHADER_MODEL,
    };

    // SAFETY: the handle is only queried, and is not kept past the guard.
    let hal = unsafe { device.as_hal::<wgpu::hal::api::Dx12>() }?;
    if !adapter.features().contains(wgpu::Features::SUBGROUP) {
        return Some(ShaderModel::V5_1);
    }
    // That one has packed dot products. The driver lowers it to its own highest.
    let mut model = D3D12_FEATURE_DATA_SHADER_MODEL { HighestShaderModel: D3D_SHADER_MODEL_6_4 };
    let (place, size) = ((&raw mut model).cast(), size_of_val(&model) as u32);
    // SAFETY: the pointer is to the structure that this feature takes, and comes with its size.
    let is_known =
        unsafe { hal.raw_device().CheckFeatureSupport(D3D12_FEATURE_SHADER_MODEL, place, size) }.is_ok();
    Some(if is_known && model.HighestShaderModel == D3D_SHADER_MODEL_6_4 {
        ShaderModel::V6_4
    } else {
        ShaderModel::V6_0
    })
}

pub(crate) fn pipeline_cache(device: &wgpu::Device, data: Option<&[u8]>) -> wgpu::PipelineCache {
    // SAFETY: `data` came from `PipelineCache::get_data`, as its checksum shows. wgpu itself discards
    // data from another adapter or driver.
    unsafe {
        device.create_pipeline_cache(&wgpu::PipelineCacheDescriptor { label: None, data, fallback: true })
    }
}

pub(crate) fn facts(adapter: &wgpu::Adapter) -> Facts {
    let facts = match adapter.get_info().backend {
        #[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
        wgpu::Backend::Vulkan => vulkan(adapter),
        #[cfg(windows)]
        wgpu::Backend::Dx12 => dxgi(adapter),
        #[cfg(target_vendor = "apple")]
        wgpu::Backend::Metal => metal(adapter),
        _ => None::<Facts>,
    };
    facts.unwrap_or_default()
}

#[cfg(any(windows, target_os = "linux", target_os = "android", target_os = "freebsd"))]
fn vulkan(adapter: &wgpu::Adapter) -> Option<Facts> {
    use ash::vk;

    // SAFETY: the handle is only queried, and is not kept past the guard.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (instance, device) = (hal.shared_instance(), hal.raw_physical_device());
    let capabilities = hal.physical_device_capabilities();
    if instance.instance_api_version().min(capabilities.properties().api_version) < vk::API_VERSION_1_1 {
        return None;
    }
    let mut ids = vk::PhysicalDeviceIDProperties::default();
    let mut dot = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let has_budget = capabilities.supports_extension(ash::ext::memory_budget::NAME);
    let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
    if capabilities.supports_extension(ash::khr::shader_integer_dot_product::NAME) {
        properties = properties.push_next(&mut dot);
    }
    let mut memory = vk::PhysicalDeviceMemoryProperties2::default();
    if has_budget {
        memory = memory.push_next(&mut budget);
    }
    // SAFETY: both calls are part of Vulkan 1.1, the device belongs to this instance, and each
    // chained structure is one that the device supports.
    unsafe {
        instance.raw_instance().get_physical_device_properties2(device, &mut properties);
        instance.raw_instance().get_physical_device_memory_properties2(device, &mut memory);
    }
    let memory = memory.memory_properties;
    let heaps = memory.memory_heaps.iter().take(memory.memory_heap_count as usize).enumerate();
    let heaps = heaps.map(|(i, heap)| {
        let used = has_budget.then(|| (budget.heap_budget[i], budget.heap_usage[i]));
        Heap::new(heap.size, used, heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL))
    });
    Some(Facts {
        uuid: Some(ids.device_uuid).filter(|uuid| *uuid != [0; 16]),
        luid: (ids.device_luid_valid == vk::TRUE).then_some(ids.device_luid),
        heaps: heaps.collect(),
        packed_dot: dot.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE,
        mixed_dot: dot.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated == vk::TRUE,
    })
}

#[cfg(windows)]
fn dxgi(adapter: &wgpu::Adapter) -> Option<Facts> {
    use windows::Win32::Graphics::Dxgi::{
        DXGI_MEMORY_SEGMENT_GROUP_LOCAL, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL,
    };

    // SAFETY: the handle is only queried, and is not kept past the guard.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Dx12>() }?;
    // SAFETY: the call takes no arguments and the adapter is alive.
    let description = unsafe { hal.raw_adapter().GetDesc1() }.ok()?;
    let used = |group| {
        hal.raw_adapter().query_video_memory_info(group).ok().map(|info| (info.Budget, info.CurrentUsage))
    };
    let (own, shared) = (description.DedicatedVideoMemory as u64, description.SharedSystemMemory as u64);
    // With unified memory, the local group is the budget of both pools together.
    let heaps = if adapter.get_info().device_type == wgpu::DeviceType::DiscreteGpu {
        vec![
            Heap::new(own, used(DXGI_MEMORY_SEGMENT_GROUP_LOCAL), true),
            Heap::new(shared, used(DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL), false),
        ]
    } else {
        vec![Heap::new(own + shared, used(DXGI_MEMORY_SEGMENT_GROUP_LOCAL), true)]
    };
    let luid = description.AdapterLuid;
    let luid = u64::from(luid.HighPart.cast_unsigned()) << 32 | u64::from(luid.LowPart);
    Some(Facts { luid: Some(luid.to_le_bytes()), heaps, ..Facts::default() })
}

#[cfg(target_vendor = "apple")]
fn metal(adapter: &wgpu::Adapter) -> Option<Facts> {
    use objc2_metal::MTLDevice;

    // SAFETY: the handle is only queried, and is not kept past the guard.
    let hal = unsafe { adapter.as_hal::<wgpu::hal::api::Metal>() }?;
    let (size, usage) =
        (hal.raw_device().recommendedMaxWorkingSetSize(), hal.raw_device().currentAllocatedSize());
    Some(Facts { heaps: vec![Heap::new(size, Some((size, usage as u64)), true)], ..Facts::default() })
}

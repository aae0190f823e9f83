//! A stand-in for libcuda, NVML, HIP and the loaders of Vulkan and OpenCL. The tests compile it with `rustc`.
//!
//! Each API acts out the file `API.scene` beside the library. The first line says how it starts: an error
//! code, `segfault` or `hang`. Each further line is a card, as `key=value` with semicolons between.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::ffi::{CStr, c_char, c_void};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::ptr::{copy_nonoverlapping, null};

unsafe extern "C" {
    fn dladdr(address: *const c_void, info: *mut [*const c_char; 4]) -> i32;
    fn signal(signal: i32, handler: usize) -> usize;
    fn raise(signal: i32) -> i32;
}

unsafe fn file(name: &str) -> PathBuf {
    let mut info = [null(); 4];
    dladdr(file as *const c_void, &mut info);
    Path::new(CStr::from_ptr(info[0]).to_str().unwrap()).with_file_name(name)
}

unsafe fn scene(api: &str) -> String {
    std::fs::read_to_string(file(&format!("{api}.scene"))).unwrap()
}

/// Notes that the driver was started, and starts as the scene says. `segfault with X` needs X among
/// the Vulkan manifests that are in use.
unsafe fn start(api: &str) -> i32 {
    let log = std::fs::File::options().create(true).append(true).open(file("starts"));
    log.unwrap().write_all(format!("{api}\n").as_bytes()).unwrap();
    let scene = scene(api);
    let (how, manifest) =
        scene.lines().next().map(|line| line.split_once(" with ").unwrap_or((line, ""))).unwrap();
    if std::env::var("VK_DRIVER_FILES").is_ok_and(|files| !files.contains(manifest)) {
        return 0;
    }
    match how {
        "segfault" => {
            print!("{api}: about to fail");
            std::io::stdout().flush().unwrap();
            signal(11, 0);
            raise(11)
        }
        "hang" => loop {
            std::thread::park();
        },
        code => code.parse().unwrap(),
    }
}

#[derive(Clone)]
struct Card(String);

impl Card {
    fn text(&self, key: &str) -> &str {
        self.0.rsplit(';').find_map(|field| field.strip_prefix(key)?.strip_prefix('=')).unwrap_or("")
    }

    fn number(&self, key: &str) -> u64 {
        self.text(key).parse().unwrap_or(0)
    }

    fn uuid(&self) -> [u8; 16] {
        u128::from_str_radix(&self.text("uuid").get(4..).unwrap_or("0").replace('-', ""), 16)
            .unwrap()
            .to_be_bytes()
    }

    fn pci(&self) -> [u32; 4] {
        let mut parts =
            self.text("pci").split([':', '.']).map(|part| u32::from_str_radix(part, 16).unwrap_or(0));
        [(); 4].map(|()| parts.next().unwrap_or(0))
    }
}

unsafe fn cards(api: &str) -> Vec<Card> {
    scene(api).lines().skip(1).map(|line| Card(line.into())).collect()
}

unsafe fn put<T>(to: *mut u8, offset: usize, value: T) -> i32 {
    to.add(offset).cast::<T>().write_unaligned(value);
    0
}

unsafe fn put_text(to: *mut u8, text: &str) -> i32 {
    copy_nonoverlapping(text.as_ptr(), to, text.len());
    put(to, text.len(), 0_u8)
}

type Out = *mut u8;

macro_rules! exports {
    ($($name:ident($($argument:tt: $type:ty),*) $body:block)*) => {
        $(#[unsafe(no_mangle)] unsafe extern "C" fn $name($($argument: $type),*) -> i32 $body)*
    };
}

/// The cards that `CUDA_VISIBLE_DEVICES` leaves. Without it, only the first MIG instance is seen.
unsafe fn cuda() -> Vec<Card> {
    let all = cards("cuda");
    let Ok(mask) = std::env::var("CUDA_VISIBLE_DEVICES") else {
        let slice = all.iter().find(|card| card.text("uuid").starts_with("MIG"));
        return slice.map(|slice| vec![slice.clone()]).unwrap_or(all);
    };
    let named = |entry: &str| match entry.parse::<usize>() {
        Ok(index) => all.get(index).cloned(),
        Err(_) => all.iter().find(|card| entry.len() > 4 && card.text("uuid").starts_with(entry)).cloned(),
    };
    mask.split(',').map_while(named).collect()
}

exports! {
    cuInit(_: u32) { match start("cuda") { 0 if cuda().is_empty() => 100, code => code } }
    cuDriverGetVersion(to: Out) { put(to, 0, cards("cuda").first().map_or(13_000, |card| card.number("release") as i32)) }
    cuDeviceGetCount(to: Out) { put(to, 0, cuda().len() as i32) }
    cuDeviceGet(to: Out, ordinal: i32) { put(to, 0, ordinal) }
    cuDeviceGetName(to: Out, _: i32, at: i32) { put_text(to, cuda()[at as usize].text("name")) }
    cuDeviceGetPCIBusId(to: Out, _: i32, at: i32) { put_text(to, &cuda()[at as usize].text("pci").to_uppercase()) }
    cuDeviceGetUuid_v2(to: Out, at: i32) { put(to, 0, cuda()[at as usize].uuid()) }
    cuDeviceTotalMem_v2(to: Out, at: i32) { put(to, 0, cuda()[at as usize].number("total")) }
    cuDeviceGetAttribute(to: Out, attribute: i32, at: i32) {
        let key = match attribute { 16 => "cores", 75 => "major", 76 => "minor", _ => "none" };
        put(to, 0, cuda()[at as usize].number(key) as i32)
    }

    hipGetDeviceCount(to: Out) { put(to, 0, cards("hip").len() as i32); start("hip") }
    hipRuntimeGetVersion(to: Out) { put(to, 0, 60_342_134) }
    hipDeviceGetName(to: Out, _: i32, at: i32) { put_text(to, cards("hip")[at as usize].text("name")) }
    hipDeviceGetPCIBusId(to: Out, _: i32, at: i32) { put_text(to, cards("hip")[at as usize].text("pci")) }
}

// An NVML handle is the card's line in the scene. MIG instances follow their card.
unsafe fn nvml(handle: usize) -> Card {
    cards("nvml")[handle].clone()
}

unsafe fn whole_cards() -> Vec<usize> {
    (0..cards("nvml").len()).filter(|&at| !nvml(at).text("uuid").starts_with("MIG")).collect()
}

exports! {
    nvmlInit_v2() { start("nvml") }
    nvmlSystemGetDriverVersion(to: Out, _: u32) { put_text(to, "580.95.05") }
    nvmlDeviceGetCount_v2(to: Out) { put(to, 0, whole_cards().len() as u32) }
    nvmlDeviceGetHandleByIndex_v2(index: u32, to: Out) {
        put(to, 0, whole_cards()[index as usize]);
        nvml(whole_cards()[index as usize]).number("error") as i32
    }
    nvmlDeviceGetName(at: usize, to: Out, _: u32) { put_text(to, nvml(at).text("name")) }
    nvmlDeviceGetUUID(at: usize, to: Out, _: u32) { put_text(to, nvml(at).text("uuid")) }
    nvmlDeviceGetPciInfo_v3(at: usize, to: Out) {
        put(to, 28, 0x2330_10de_u32);
        put_text(to.add(36), &format!("0000{}", nvml(at).text("pci").to_uppercase()))
    }
    nvmlDeviceGetMemoryInfo_v2(at: usize, to: Out) {
        if to.cast::<u32>().read() != 0x0200_0028 { return 25 }
        if nvml(at).number("mig") == 1 { return 4 }
        if nvml(at).number("before_510") == 1 { return 13 }
        put(to, 8, [nvml(at).number("total"), 0, nvml(at).number("free"), 0])
    }
    nvmlDeviceGetMemoryInfo(at: usize, to: Out) {
        if nvml(at).number("before_510") == 1 { put(to, 0, [nvml(at).number("total"), nvml(at).number("free"), 0]) } else { 4 }
    }
    nvmlDeviceGetCudaComputeCapability(at: usize, major: Out, minor: Out) {
        put(major, 0, nvml(at).number("major") as i32) + put(minor, 0, nvml(at).number("minor") as i32)
    }
    nvmlDeviceGetUtilizationRates(at: usize, to: Out) { put(to, 0, [nvml(at).number("busy") as u32, 99]) }
    nvmlDeviceGetTemperature(_: usize, _: i32, to: Out) { put(to, 0, 41) }
    nvmlDeviceGetPowerUsage(_: usize, to: Out) { put(to, 0, 72_500) }
    nvmlDeviceGetMigMode(at: usize, to: Out, _: Out) { put(to, 0, nvml(at).number("mig") as u32) }
    nvmlDeviceGetMaxMigDeviceCount(_: usize, to: Out) { put(to, 0, 7) }
    nvmlDeviceGetMigDeviceHandleByIndex(at: usize, index: u32, to: Out) {
        let slice = at + 1 + index as usize;
        if slice < cards("nvml").len() && !whole_cards().contains(&slice) { put(to, 0, slice) } else { 6 }
    }
}

/// The two-call pattern of Vulkan and OpenCL: the count, and the items if there is room for them.
unsafe fn put_list<T>(count: Out, to: Out, items: Vec<T>) -> i32 {
    if !count.is_null() {
        put(count, 0, items.len() as u32);
    }
    items
        .into_iter()
        .enumerate()
        .filter(|_| !to.is_null())
        .map(|(at, item)| put(to, at * size_of::<T>(), item))
        .sum()
}

unsafe fn put_info(to: Out, size: Out, bytes: &[u8]) -> i32 {
    if !to.is_null() {
        copy_nonoverlapping(bytes.as_ptr(), to, bytes.len());
    }
    if size.is_null() { 0 } else { put(size, 0, bytes.len()) }
}

// In OpenCL and Vulkan a handle is the card's place, counted from 1.
exports! {
    clGetPlatformIDs(_: u32, to: Out, count: Out) { put_list(count, to, vec![1_usize]); start("opencl") }
    clGetPlatformInfo(_: usize, _: u32, _: usize, to: Out, size: Out) { put_info(to, size, b"Stand-in\0") }
    clGetDeviceIDs(_: usize, _: u64, _: u32, to: Out, count: Out) { put_list(count, to, (1..=cards("opencl").len()).collect()) }
    clGetDeviceInfo(at: usize, key: u32, _: usize, to: Out, size: Out) {
        let card = &cards("opencl")[at - 1];
        let (long, short) = (|value: u64| value.to_ne_bytes().to_vec(), |value: u64| (value as u32).to_ne_bytes().to_vec());
        let text = |text: &str| format!("{text}\0").into_bytes();
        put_info(to, size, &match key {
            0x1000 => long(if card.text("kind") == "software" { 2 } else { 4 }),
            0x1001 => short(card.number("vendor")),
            0x1004 | 0x1023 => long(65_536),
            0x101f => long(card.number("total")),
            0x1026..=0x1028 => short(1),
            0x1035 => short((card.text("kind") == "integrated").into()),
            0x102b => text(card.text("name")),
            0x102d => text("1.0"),
            0x1030 => text(if card.text("pci").is_empty() { "" } else { "cl_khr_pci_bus_info" }),
            0x103d => text("OpenCL C 1.2"),
            0x410f => card.pci().map(u32::to_ne_bytes).concat(),
            _ => return -30,
        })
    }
}

macro_rules! refused {
    ($($name:ident)*) => { exports! { $($name() { -5 })* } };
}
refused!(clCreateContext clCreateCommandQueue clCreateBuffer clCreateProgramWithSource clBuildProgram
    clGetProgramBuildInfo clCreateKernel clSetKernelArg clEnqueueNDRangeKernel clEnqueueFillBuffer
    clEnqueueWriteBuffer clEnqueueReadBuffer clEnqueueMapBuffer clEnqueueUnmapMemObject
    clEnqueueMarkerWithWaitList clFlush clFinish clWaitForEvents clGetEventInfo clGetEventProfilingInfo
    clReleaseContext clReleaseCommandQueue clReleaseMemObject clReleaseProgram clReleaseKernel clReleaseEvent);

const VULKAN_1_1: u32 = 1 << 22 | 1 << 12;

/// The structure of type `wanted` in the chain that starts at `next`.
unsafe fn chained(mut next: Out, wanted: u32) -> Option<Out> {
    while !next.is_null() && next.cast::<u32>().read() != wanted {
        next = next.add(8).cast::<Out>().read();
    }
    (!next.is_null()).then_some(next)
}

unsafe fn extension(name: &str) -> [u8; 260] {
    let mut bytes = [0; 260];
    put_text(bytes.as_mut_ptr(), name);
    bytes
}

/// The sizes of a card's heaps. Only the first is the device's own.
unsafe fn heaps(at: usize) -> Vec<u64> {
    let card = &cards("vulkan")[at - 1];
    [card.number("total"), card.number("shared")].into_iter().filter(|&size| size > 0).collect()
}

exports! {
    nothing() { 0 }
    vkEnumerateInstanceVersion(to: Out) { put(to, 0, VULKAN_1_1) }
    vkEnumerateInstanceExtensionProperties(_: usize, count: Out, to: Out) {
        put_list(count, to, vec![extension("VK_KHR_get_physical_device_properties2")])
    }
    vkEnumerateInstanceLayerProperties(count: Out, _: Out) { put(count, 0, 0) }
    vkCreateInstance(_: usize, _: usize, to: Out) { put(to, 0, 1_usize); start("vulkan") }
    vkEnumeratePhysicalDevices(_: usize, count: Out, to: Out) { put_list(count, to, (1..=cards("vulkan").len()).collect()) }
    vkEnumerateDeviceExtensionProperties(_: usize, _: usize, count: Out, to: Out) {
        put_list(count, to, ["VK_EXT_memory_budget", "VK_EXT_pci_bus_info"].map(|name| extension(name)).into())
    }
    vkGetPhysicalDeviceQueueFamilyProperties(_: usize, count: Out, to: Out) { put_list(count, to, vec![[7_u32, 1, 64, 1, 1, 1]]) }
    vkGetPhysicalDeviceProperties(at: usize, to: Out) {
        let card = &cards("vulkan")[at - 1];
        let kind = match card.text("kind") { "integrated" => 1, "software" => 4, _ => 2 };
        put(to, 0, [VULKAN_1_1, 1, card.number("vendor") as u32, 0, kind]);
        put(to, 296, [256_u32; 126]);
        put_text(to.add(20), card.text("name"))
    }
    vkGetPhysicalDeviceProperties2(at: usize, to: Out) {
        let card = &cards("vulkan")[at - 1];
        chained(to, 1_000_071_004).map(|ids| put(ids, 16, card.uuid()));
        chained(to, 1_000_212_000).map(|bus| put(bus, 16, card.pci()));
        vkGetPhysicalDeviceProperties(at, to.add(16))
    }
    vkGetPhysicalDeviceMemoryProperties(at: usize, to: Out) {
        put(to, 0, [1_u32, 7, 0]);
        put_list(to.add(260), to.add(264), heaps(at).into_iter().zip([1, 0]).map(|(size, flags)| [size, flags]).collect())
    }
    vkGetPhysicalDeviceMemoryProperties2(at: usize, to: Out) {
        let card = &cards("vulkan")[at - 1];
        chained(to, 1_000_237_000).map(|budget| put(budget, 16, [card.number("free"), card.number("shared")]));
        vkGetPhysicalDeviceMemoryProperties(at, to.add(16))
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn vkGetInstanceProcAddr(_: usize, name: *const c_char) -> *const c_void {
    macro_rules! find {
        ($($function:ident)*) => {
            match CStr::from_ptr(name).to_str().unwrap().trim_end_matches("KHR") {
                $(stringify!($function) => $function as *const c_void,)*
                _ => nothing as *const c_void,
            }
        };
    }
    find!(vkEnumerateInstanceVersion vkEnumerateInstanceExtensionProperties vkEnumerateInstanceLayerProperties
        vkCreateInstance vkEnumeratePhysicalDevices vkEnumerateDeviceExtensionProperties
        vkGetPhysicalDeviceQueueFamilyProperties vkGetPhysicalDeviceProperties vkGetPhysicalDeviceProperties2
        vkGetPhysicalDeviceMemoryProperties vkGetPhysicalDeviceMemoryProperties2)
}

//! Every variant of every kernel is valid WGSL within its adapter's limits.
//!
//! Shapes are constants in the shaders, so a variant is a way through a kernel's `#if`s. If
//! `SUREFOOT_WGPU_SHADERS` names a folder, Metal's variants are also written there for `translate/`.

use std::collections::BTreeSet;
use std::path::PathBuf;

use surefoot_core::{
    Activation, CacheFormat, Format, Fusion, HeadOrder, NormKind, Pairing, Plan, Pooling, Role, StateInfo,
    WeightInfo,
};
use wgpu::naga;

use super::model::{Design, Experts, limits};
use super::{extended, offers, target};
use crate::arrays::{elementwise_kernel, product_kernel};
use crate::kernels::{KERNELS, Kernel, PARTS, Source};
use crate::lower::Schedule;
use crate::matrix_units::reshaped;
use crate::streaming::repack_kernel;
use crate::target::Target;

fn designs() -> Vec<Design> {
    let small = Design::SMALL;
    let gpt = Design { norm: NormKind::Layer, activation: Activation::GeluTanh, rope: None, ..small };
    let encoder = Design { kv_heads: small.heads, pooling: Some(Pooling::Mean), ..gpt };
    let experts = |count, chosen, has_shared| Some(Experts { count, chosen, has_shared });
    let published = Some((StateInfo::new([2, 128], [4, 128], 4), HeadOrder::Tiled));
    let awkward = Some((StateInfo::new([3, 22], [6, 37], 3), HeadOrder::Grouped));
    let mut designs = vec![
        Design {
            format: Format::Q4_K,
            hidden: 2048,
            recurrent: published,
            experts: experts(1024, 16, true),
            ..small
        },
        Design { recurrent: awkward, hidden: 99, experts: experts(1024, 64, false), ..small },
        gpt,
        Design { rope: Some(Pairing::Halves), normed_heads: true, head_dim: 128, ..small },
        Design { head_dim: 256, hidden: 14336, normed_heads: true, is_gated: true, ..small },
        Design { heads: 1, kv_heads: 1, head_dim: 512, ..small },
        Design { heads: 3, kv_heads: 3, head_dim: 26, hidden: 99, vocabulary: 37, ..small },
        Design { activation: Activation::GeluErf, ..encoder },
        Design { activation: Activation::Tanh, pooling: Some(Pooling::Max), ..encoder },
    ];
    let quantized = Design { cache: CacheFormat::Q8_0, heads: 2, kv_heads: 1, ..small };
    designs.extend([26, 512].map(|head_dim| Design { head_dim, ..quantized }));
    designs.push(Design { head_dim: 256, normed_heads: true, is_gated: true, ..quantized });
    designs.extend(Format::ALL.map(|format| Design { format, ..small }));
    designs
}

/// Each distinct shader that some design needs on `target`, with its kernel's name.
fn sources(target: &Target) -> Vec<(&'static str, Source)> {
    let mut shaders =
        vec![elementwise_kernel(Activation::Silu), product_kernel(1, true), product_kernel(2, false)];
    let matrices = Format::ALL.map(|format| WeightInfo::new("", Role::Matrix, format, [64, 512]));
    shaders.extend(matrices.iter().map(|info| repack_kernel(target, info).unwrap().0));
    for graph in designs().iter().map(|design| design.graph().unwrap()).chain(extended::graphs()) {
        for fusions in [&Fusion::ALL[..], &[]] {
            let plan = Plan::new(&graph, fusions, limits(&graph, 512, 16, 1024)).unwrap();
            for launch in Schedule::new(target, &plan, &|_| true).unwrap().launches {
                if !shaders.contains(&launch.kernel) {
                    shaders.push(launch.kernel);
                }
            }
        }
    }
    let first = |name| shaders.iter().find(|shader| shader.name.starts_with(name)).unwrap().clone();
    let cut = ["matmul", "attention"]
        .map(first)
        .map(|it| Kernel { defines: it.defines.with("IN_PIECES", true), ..it });
    shaders.extend(cut.into_iter().chain([Kernel::plain("serial")]));
    shaders.iter().map(|shader| (shader.name, shader.source().unwrap())).collect()
}

fn validate(kernel: &str, source: &Source, target: &Target) {
    let wgsl = &source.wgsl;
    let module = reshaped(wgsl, target.matrix_shape).unwrap_or_else(|error| panic!("{kernel}: {error}"));
    let mut capabilities = naga::valid::Capabilities::empty();
    capabilities.set(naga::valid::Capabilities::SUBGROUP, target.subgroups.is_some());
    let matrices = naga::valid::Capabilities::COOPERATIVE_MATRIX | naga::valid::Capabilities::SHADER_FLOAT16;
    capabilities.set(matrices, target.matrix_side.is_some());
    let info = naga::valid::Validator::new(naga::valid::ValidationFlags::all(), capabilities)
        .subgroup_stages(naga::valid::ShaderStages::COMPUTE)
        .subgroup_operations(naga::valid::SubgroupOperationSet::all())
        .validate(&module)
        .unwrap_or_else(|error| panic!("{kernel}: {}", error.emit_to_string(wgsl)));
    // naga's validator accepts some uses of matrices that its writer then fails on.
    #[cfg(not(target_vendor = "apple"))]
    if wgsl.contains("coopLoad") {
        let options = naga::back::spv::Options { lang_version: (1, 3), ..Default::default() };
        naga::back::spv::write_vec(&module, &info, &options, None).unwrap();
    }

    let shared = module.global_variables.iter().filter(|&(handle, variable)| {
        variable.space == naga::AddressSpace::WorkGroup && !info.get_entry_point(0)[handle].is_empty()
    });
    let size = |ty: naga::Handle<naga::Type>| module.types[ty].inner.size(module.to_ctx()) as usize;
    let sizes: Vec<_> = shared.map(|(_, variable)| size(variable.ty)).collect();
    let aligned = sizes.iter().all(|size| size.is_multiple_of(16));
    assert!(aligned || !wgsl.contains("coopLoad"), "{kernel} would load matrices from odd addresses");
    let shared_bytes: usize = sizes.iter().map(|size| size.next_multiple_of(16)).sum();
    assert!(shared_bytes <= target.shared_bytes, "{kernel} takes {shared_bytes} bytes on {target:?}");
    assert!(module.entry_points[0].workgroup_size[0] as usize <= target.most_threads(), "{kernel}");
    assert!(source.buffers.len() <= target.buffers, "{kernel} binds {:?}", source.buffers);
}

#[test]
fn every_line_of_every_kernel_is_valid_and_within_its_limits() {
    let mut reached = BTreeSet::new();
    for (offer, _) in offers() {
        let (target, mut validated) = (target(&offer), BTreeSet::new());
        for (kernel, source) in sources(&target) {
            // A format changes nothing but the unpacking, which need not be validated in every setting.
            let sizes = source.wgsl.lines().filter(|line| line.starts_with("const ")).collect::<String>();
            let lines = source.lines.iter().map(|&line| (kernel, line, String::new()));
            let news = lines.chain([(kernel, std::ptr::null(), sizes)]);
            if news.filter(|new| validated.insert(new.clone())).count() > 0 {
                validate(kernel, &source, &target);
            }
            reached.extend(source.lines.iter().copied());
        }
    }
    for (name, text) in KERNELS.iter().chain(PARTS) {
        for (number, line) in (1..).zip(text.lines()).filter(|(_, line)| !line.starts_with('#')) {
            assert!(reached.contains(&line.as_ptr()), "no design here reaches line {number} of {name}");
        }
    }
    if let Some(folder) = std::env::var_os("SUREFOOT_WGPU_SHADERS").map(PathBuf::from) {
        for (number, (kernel, source)) in variants("msl").iter().enumerate() {
            std::fs::write(folder.join(format!("{kernel}-{number}.wgsl")), &source.wgsl).unwrap();
        }
    }
}

/// One shader for each way through a kernel that an adapter with this `compiler` takes.
fn variants(compiler: &str) -> Vec<(&'static str, Source)> {
    let (mut seen, offers) = (BTreeSet::new(), offers().into_iter().filter(|it| it.1.contains(&compiler)));
    let all = offers.flat_map(|(offer, _)| sources(&target(&offer)));
    all.filter(|(kernel, source)| seen.insert((*kernel, source.lines.clone()))).collect()
}

/// These need d3dcompiler_47.dll and dxcompiler.dll. The kernels are compiled side by side, as a model's are.
#[cfg(all(windows, feature = "driver-tests"))]
mod microsoft {
    use std::sync::Mutex;

    use super::naga::back::hlsl::ShaderModel;
    use super::*;

    fn compile_all(compiler: &str, model: ShaderModel) {
        let bare = |(kernel, it): (_, Source)| (kernel, it.wgsl, it.buffers);
        let (jobs, faults) = (Vec::from_iter(variants(compiler).into_iter().map(bare)), Mutex::new(vec![]));
        let compile = |(kernel, wgsl, buffers): &(&str, String, Vec<_>)| {
            let source = Source { wgsl: wgsl.clone(), buffers: buffers.clone(), ..Source::default() };
            match crate::hlsl::bytecode(&source, model) {
                Ok(code) => assert!(code.starts_with(b"DXBC")),
                Err(error) => faults.lock().unwrap().push(format!("{kernel}: {error}")),
            }
            Ok(())
        };
        crate::threads::side_by_side(&jobs, usize::MAX, compile).unwrap();
        let faults = faults.into_inner().unwrap();
        assert!(faults.is_empty(), "{} of {} fail:\n{}", faults.len(), jobs.len(), faults.join("\n"));
        println!("{compiler} compiled {} variants", jobs.len());
    }

    #[test]
    fn fxc_compiles_every_kernel() {
        compile_all("fxc", ShaderModel::V5_1);
    }

    #[test]
    fn dxc_compiles_every_kernel() {
        compile_all("dxc", ShaderModel::V6_4);
    }
}

//! Compiles kernels for DX12, and keeps the results.
//!
//! wgpu would compile each one again at every start, which takes FXC minutes for a model, and would call one DXC
//! compiler from several threads, which DXC does not allow. Here each kernel has a compiler of its own.

#![allow(unsafe_code, reason = "this module calls Microsoft's compilers")]

use std::ffi::c_void;
use std::sync::OnceLock;
use std::{env, ptr, slice};

use libloading::Library;
use wgpu::naga::back::hlsl::{self, ShaderModel};
use wgpu::naga::{self, valid};
use windows::Win32::Graphics::Direct3D::{Dxc, Fxc, ID3DBlob};
use windows::core::{GUID, HRESULT, HSTRING, Interface, PCSTR, PCWSTR};

use crate::disk_cache;
use crate::kernels::Source;

type Failure = Box<dyn std::error::Error>;

/// DXC, if it is beside the program or on the PATH. By its bare name Windows would also look in the current folder, which
/// may be a download.
pub(crate) fn dxc_library() -> Option<String> {
    let own = env::current_exe().ok().and_then(|program| Some(program.parent()?.to_owned()));
    let path = env::var_os("PATH").unwrap_or_default();
    let folders = own.into_iter().chain(env::split_paths(&path)).filter(|folder| folder.is_absolute());
    folders.map(|folder| folder.join("dxcompiler.dll")).find(|file| file.is_file())?.to_str().map(Into::into)
}

/// The bytecode of a kernel. Shader model 5.1 is FXC's, which comes with Windows, and later ones are DXC's.
pub(crate) fn bytecode(source: &Source, model: ShaderModel) -> Result<Vec<u8>, Failure> {
    let (text, profile) = (translate(source, model)?, format!("cs_{}", model.to_str()));
    let compile = if model == ShaderModel::V5_1 { fxc } else { dxc };
    disk_cache::remembered("dx12", &format!("{profile}\n{text}"), || compile(&text, &profile))
}

/// Registers are numbered as in wgpu's root signature: in the order of the bindings, read and written ones apart.
fn translate(source: &Source, shader_model: ShaderModel) -> Result<String, Failure> {
    let module = naga::front::wgsl::parse_str(&source.wgsl)?;
    let info = valid::Validator::new(valid::ValidationFlags::all(), hlsl::supported_capabilities())
        .subgroup_stages(valid::ShaderStages::COMPUTE)
        .subgroup_operations(valid::SubgroupOperationSet::all())
        .validate(&module)?;
    let bind = |(at, buffer): (usize, &crate::kernels::Declared)| {
        let register = source.buffers[..at].iter().filter(|it| it.written == buffer.written).count() as u32;
        (
            naga::ResourceBinding { group: 0, binding: at as u32 },
            hlsl::BindTarget { register, ..Default::default() },
        )
    };
    let options = hlsl::Options {
        shader_model,
        binding_map: source.buffers.iter().enumerate().map(bind).collect(),
        fake_missing_bindings: false,
        // As for the other APIs: see `driver::unchecked_module`.
        zero_initialize_workgroup_memory: false,
        restrict_indexing: false,
        force_loop_bounding: false,
        ..Default::default()
    };
    let mut text = String::new();
    hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None)?;
    Ok(text)
}

/// # Safety
///
/// `F` is the type of the function `name`.
unsafe fn function<F: Copy>(
    library: &'static OnceLock<Library>,
    file: &str,
    name: &str,
) -> Result<F, Failure> {
    // SAFETY: these are the libraries that wgpu has loaded too. They stay loaded.
    unsafe {
        let loaded = Library::new(file)?;
        Ok(*library.get_or_init(|| loaded).get::<F>(name.as_bytes())?)
    }
}

fn fxc(text: &str, profile: &str) -> Result<Vec<u8>, Failure> {
    type Null = *const c_void;
    type Blob = *mut Option<ID3DBlob>;
    type Compile = unsafe extern "system" fn(
        *const u8,
        usize,
        Null,
        Null,
        Null,
        PCSTR,
        PCSTR,
        u32,
        u32,
        Blob,
        Blob,
    ) -> HRESULT;
    static LIBRARY: OnceLock<Library> = OnceLock::new();

    let (mut code, mut messages, null) = (None, None, ptr::null());
    let (profile, flags) = (format!("{profile}\0"), Fxc::D3DCOMPILE_ENABLE_STRICTNESS);
    let (entry, profile) = (windows::core::s!("main"), PCSTR(profile.as_ptr()));
    // SAFETY: the type is that of d3dcompiler.h, the strings outlive the call, and a blob has the bytes that it says.
    unsafe {
        let compile: Compile = function(&LIBRARY, "d3dcompiler_47.dll", "D3DCompile")?;
        let status = compile(
            text.as_ptr(),
            text.len(),
            null,
            null,
            null,
            entry,
            profile,
            flags,
            0,
            &mut code,
            &mut messages,
        );
        let bytes = |blob: ID3DBlob| {
            slice::from_raw_parts(blob.GetBufferPointer().cast(), blob.GetBufferSize()).to_vec()
        };
        code.filter(|_| status.is_ok()).map(bytes).ok_or_else(|| refusal("FXC", status, messages.map(bytes)))
    }
}

fn dxc(text: &str, profile: &str) -> Result<Vec<u8>, Failure> {
    type Create =
        unsafe extern "system" fn(*const GUID, *const GUID, *mut Option<Dxc::IDxcCompiler3>) -> HRESULT;
    static LIBRARY: OnceLock<Library> = OnceLock::new();

    // naga writes the HLSL of 2018.
    let words = ["-E", "main", "-T", profile, "-HV", "2018", "-no-warnings", "-Ges"].map(HSTRING::from);
    let arguments = words.each_ref().map(|word| PCWSTR(word.as_ptr()));
    let source = Dxc::DxcBuffer { Ptr: text.as_ptr().cast(), Size: text.len(), Encoding: Dxc::DXC_CP_UTF8.0 };
    // SAFETY: the type is that of dxcapi.h, the strings outlive the call, and a blob has the bytes that it says.
    unsafe {
        let (create, mut compiler) =
            (function::<Create>(&LIBRARY, &dxc_library().ok_or("DXC is gone")?, "DxcCreateInstance")?, None);
        create(&Dxc::CLSID_DxcCompiler, &Dxc::IDxcCompiler3::IID, &mut compiler).ok()?;
        let result: Dxc::IDxcResult =
            compiler.ok_or("DXC did not start")?.Compile(&source, Some(&arguments), None)?;
        let bytes = |blob: &Dxc::IDxcBlob| {
            slice::from_raw_parts(blob.GetBufferPointer().cast(), blob.GetBufferSize()).to_vec()
        };
        match result.GetStatus()? {
            status if status.is_ok() => Ok(bytes(&result.GetResult()?)),
            status => Err(refusal("DXC", status, result.GetErrorBuffer().ok().map(|it| bytes(&it)))),
        }
    }
}

fn refusal(compiler: &str, status: HRESULT, messages: Option<Vec<u8>>) -> Failure {
    let messages = String::from_utf8_lossy(messages.as_deref().unwrap_or_default()).into_owned();
    let error = messages.lines().find(|line| line.contains("error")).unwrap_or_default();
    format!("{compiler} fails with {status} {error}").trim_end().into()
}

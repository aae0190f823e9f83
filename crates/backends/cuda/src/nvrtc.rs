//! Compiles the kernels with NVRTC: for `cargo xtask kernels` and for tuning, never for users.

use std::ffi::{CString, OsString, c_char, c_int};
use std::path::Path;
use std::{env, fs, ptr};

use libloading::Library;
use surefoot_core::{Error, ErrorKind, Result};

use crate::driver::Handle;

pub(crate) const OPTIONS: [&str; 2] = ["-std=c++20", "-default-device"];

const LIBRARY_VARIABLE: &str = "SUREFOOT_NVRTC";
const LIBRARY: &str = if cfg!(windows) { "nvrtc64_120_0.dll" } else { "libnvrtc.so.12" };

type Failure = Box<dyn std::error::Error>;
type Strings = *const *const c_char;

/// Whether the compiler makes PTX for `target`, and not machine code.
pub(crate) fn is_ptx(target: &str) -> bool {
    target.starts_with("compute_")
}

/// Compiles `all.cu` in the folder `sources` for a target such as `sm_80`.
pub fn compile(sources: &Path, target: &str) -> Result<Vec<u8>> {
    let library = env::var_os(LIBRARY_VARIABLE).unwrap_or_else(|| LIBRARY.into());
    run(library, sources, target).map_err(|error| {
        let what = format!("cannot compile the kernels in {} for {target}", sources.display());
        let fix = format!("Mend the source, or set {LIBRARY_VARIABLE} to the library of NVRTC 12.9.");
        Error::new(ErrorKind::Device, what, error.to_string(), fix)
    })
}

/// Reads what the pair of functions `nvrtcGet{what}Size` and `nvrtcGet{what}` give.
///
/// # Safety
///
/// `program` is a live program of `library`, which is NVRTC.
unsafe fn read(library: &Library, program: Handle, what: &str) -> Result<Vec<u8>, Failure> {
    // SAFETY: the types are those of nvrtc.h, and the buffer has the size that NVRTC asked for.
    unsafe {
        let size = library.get::<unsafe extern "C" fn(Handle, *mut usize) -> c_int>(
            format!("nvrtcGet{what}Size").as_bytes(),
        )?;
        let get = library
            .get::<unsafe extern "C" fn(Handle, *mut u8) -> c_int>(format!("nvrtcGet{what}").as_bytes())?;
        let mut length = 0;
        let sized = size(program, &mut length) == 0;
        let mut bytes = vec![0; length];
        if sized && get(program, bytes.as_mut_ptr()) == 0 {
            Ok(bytes)
        } else {
            Err(format!("NVRTC gave no {what}").into())
        }
    }
}

fn run(library: OsString, sources: &Path, target: &str) -> Result<Vec<u8>, Failure> {
    let source = CString::new(fs::read(sources.join("all.cu"))?)?;
    let own = [format!("-arch={target}"), format!("-I{}", sources.display())];
    let options =
        OPTIONS.into_iter().map(str::to_owned).chain(own).map(CString::new).collect::<Result<Vec<_>, _>>()?;
    let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
    // SAFETY: the types are those of nvrtc.h, and every string outlives the call that reads it.
    unsafe {
        let library = Library::new(library)?;
        type Create =
            unsafe extern "C" fn(*mut Handle, *const c_char, *const c_char, c_int, Strings, Strings) -> c_int;
        let create = library.get::<Create>(b"nvrtcCreateProgram")?;
        let compile =
            library.get::<unsafe extern "C" fn(Handle, c_int, Strings) -> c_int>(b"nvrtcCompileProgram")?;
        let destroy = library.get::<unsafe extern "C" fn(*mut Handle) -> c_int>(b"nvrtcDestroyProgram")?;
        let mut program = Handle::NULL;
        if create(&mut program, source.as_ptr(), c"all.cu".as_ptr(), 0, ptr::null(), ptr::null()) != 0 {
            return Err("NVRTC refused the source".into());
        }
        let result = match compile(program, pointers.len() as c_int, pointers.as_ptr()) {
            0 => read(&library, program, if is_ptx(target) { "PTX" } else { "CUBIN" }),
            _ => read(&library, program, "ProgramLog")
                .and_then(|log| Err(String::from_utf8_lossy(&log).trim_end_matches('\0').into())),
        };
        destroy(&mut program);
        result
    }
}

//! How much of a card's memory Windows grants this process.
//!
//! There, and in WSL, CUDA grants more than that, and Windows quietly keeps the excess in the host's memory, where it is
//! many times slower.

use std::ffi::c_void;
use std::ptr;

use libloading::Library;

/// Where the calls of d3dkmthk.h are.
const LIBRARY: &str = if cfg!(windows) { "gdi32.dll" } else { "libdxcore.so" };

/// Gives 0 on success.
type Call<T> = unsafe extern "system" fn(*mut T) -> i32;

/// `D3DKMT_OPENADAPTERFROMLUID`.
#[repr(C)]
struct Opening {
    luid: [u8; 8],
    adapter: u32,
}

/// `D3DKMT_QUERYVIDEOMEMORYINFO`. Zeros ask about this process and the card's own memory.
#[repr(C)]
struct Query {
    process: *mut c_void,
    adapter: u32,
    segment_group: u32,
    budget: u64,
    usage: u64,
    reservations: [u64; 2],
    physical_adapter: u32,
}

pub struct Budget {
    adapter: u32,
    query: Call<Query>,
    close: Call<u32>,
    _library: Library,
}

impl Budget {
    /// `None` where Windows does not manage the card's memory: on Linux itself, and for a card that has no `luid`.
    pub fn open(luid: impl FnOnce() -> Option<[u8; 8]>) -> Option<Self> {
        // SAFETY: the library is the system's, each type is the one that d3dkmthk.h gives the symbol, and the call
        // writes only to its structure.
        unsafe {
            let library = Library::new(LIBRARY).ok()?;
            let open: Call<Opening> = *library.get(b"D3DKMTOpenAdapterFromLuid").ok()?;
            let query = *library.get(b"D3DKMTQueryVideoMemoryInfo").ok()?;
            let close = *library.get(b"D3DKMTCloseAdapter").ok()?;
            let mut opening = Opening { luid: luid()?, adapter: 0 };
            (open(&mut opening) == 0).then(|| Self {
                adapter: opening.adapter,
                query,
                close,
                _library: library,
            })
        }
    }

    /// What the process may still take. It falls when other programs want the card.
    pub fn left(&self) -> Option<u64> {
        let mut query = Query {
            process: ptr::null_mut(),
            adapter: self.adapter,
            segment_group: 0,
            budget: 0,
            usage: 0,
            reservations: [0; 2],
            physical_adapter: 0,
        };
        // SAFETY: the adapter is open, and the call writes only to its structure.
        (unsafe { (self.query)(&mut query) } == 0).then(|| query.budget.saturating_sub(query.usage))
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        // SAFETY: `D3DKMT_CLOSEADAPTER` holds only the handle, which is ours.
        unsafe { (self.close)(&mut self.adapter) };
    }
}

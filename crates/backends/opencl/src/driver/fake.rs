//! A driver that computes nothing and fails on request, for tests. Each thread has its own state.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ptr::null_mut;

use super::{Api, Raw, key};

const COMPILER_LOG: &[u8] = b"note: first\nkernel.cl:3: error: no such type\n";

#[derive(Default)]
pub struct State {
    /// How many calls have been made.
    pub calls: usize,
    /// The calls from this one on fail, with this status, as on a device that is lost. With status 0
    /// they claim success and give nothing.
    pub fails: Option<(usize, i32)>,
    /// Answers about the device, over those of a good one.
    pub answers: HashMap<u32, Vec<u8>>,
    pub compiler_fails: bool,
    /// The objects that have not been released, with a buffer's memory.
    pub objects: HashMap<usize, Vec<u8>>,
}

thread_local! {
    pub static STATE: RefCell<State> = RefCell::default();
}

/// Counts a call, and does `work` unless it must fail.
fn call(work: impl FnOnce(&mut State) -> i32) -> i32 {
    STATE.with_borrow_mut(|state| {
        state.calls += 1;
        state.fails.filter(|&(from, _)| state.calls > from).map_or_else(|| work(state), |(_, status)| status)
    })
}

fn put<T>(place: *mut T, value: T) {
    // SAFETY: the back end passes null or a place for a `T`.
    unsafe { place.as_mut() }.into_iter().zip([value]).for_each(|(place, value)| *place = value);
}

fn create(bytes: usize, status: *mut i32) -> Raw {
    let mut raw = null_mut();
    let make = |state: &mut State| {
        raw = state.calls as Raw;
        state.objects.insert(state.calls, vec![0; bytes]);
        0
    };
    put(status, call(make));
    raw
}

fn enqueue(event: *mut Raw) -> i32 {
    if event.is_null() {
        return call(|_| 0);
    }
    let mut status = 0;
    put(event, create(0, &mut status));
    status
}

fn one(into: *mut Raw, count: *mut u32) -> i32 {
    call(|_| {
        put(into, 1 as Raw);
        put(count, 1);
        0
    })
}

fn tell(size: usize, into: Raw, needed: *mut usize, answer: impl FnOnce(&State) -> Vec<u8>) -> i32 {
    call(|state| {
        let answer = answer(state);
        put(needed, answer.len());
        answer
            .iter()
            .take(size)
            .enumerate()
            .for_each(|(at, &byte)| put(into.cast::<u8>().wrapping_add(at), byte));
        0
    })
}

fn good_answer(asked: u32) -> Vec<u8> {
    let number: u64 = match asked {
        key::NAME => return b"Fake GPU \0".to_vec(),
        key::OPENCL_C_VERSION => return b"OpenCL C 1.2\0".to_vec(),
        key::TYPE => 4,
        key::MAX_WORK_GROUP_SIZE => 256,
        key::LOCAL_MEM_SIZE => 32 << 10,
        key::MAX_MEM_ALLOC_SIZE => 4 << 20,
        key::GLOBAL_MEM_SIZE => 16 << 20,
        key::AVAILABLE | key::COMPILER_AVAILABLE | key::ENDIAN_LITTLE | key::MAX_COMPUTE_UNITS => 1,
        _ => 0,
    };
    number.to_le_bytes().to_vec()
}

fn map(buffer: Raw, status: *mut i32) -> *mut u8 {
    let mut start = null_mut();
    let find = |state: &mut State| {
        start = state.objects.get_mut(&(buffer as usize)).unwrap().as_mut_ptr();
        0
    };
    put(status, call(find));
    start
}

extern "system" fn release(raw: Raw) -> i32 {
    STATE
        .with_borrow_mut(|state| state.objects.remove(&(raw as usize)).expect("an object is released twice"));
    call(|_| 0)
}

/// Makes a C function of each body.
macro_rules! table {
    ($($name:ident($($argument:tt: $type:ty),*) -> $result:ty = $body:expr;)*) => {
        Api {
            $($name: {
                extern "system" fn function($($argument: $type),*) -> $result { $body }
                function
            },)*
            release_context: release,
            release_queue: release,
            release_buffer: release,
            release_program: release,
            release_kernel: release,
            release_event: release,
        }
    };
}

type Any = *const std::ffi::c_void;
type Text = *const std::ffi::c_char;
type List = *const Raw;
type Size = *const usize;

pub static API: Api = table! {
    platforms(_: u32, into: *mut Raw, count: *mut u32) -> i32 = one(into, count);
    platform_info(_: Raw, _: u32, size: usize, into: Raw, needed: *mut usize) -> i32 =
        tell(size, into, needed, |_| b"Fake\0".to_vec());
    devices(_: Raw, _: u64, _: u32, into: *mut Raw, count: *mut u32) -> i32 = one(into, count);
    device_info(_: Raw, asked: u32, size: usize, into: Raw, needed: *mut usize) -> i32 =
        tell(size, into, needed, |state| state.answers.get(&asked).cloned().unwrap_or(good_answer(asked)));
    create_context(_: *const isize, _: u32, _: List, _: Any, _: Any, status: *mut i32) -> Raw = create(0, status);
    create_queue(_: Raw, _: Raw, _: u64, status: *mut i32) -> Raw = create(0, status);
    create_buffer(_: Raw, _: u64, bytes: usize, _: Raw, status: *mut i32) -> Raw = create(bytes, status);
    create_program(_: Raw, _: u32, _: *const *const u8, _: Size, status: *mut i32) -> Raw = create(0, status);
    build(_: Raw, _: u32, _: List, _: Text, _: Any, _: Any) -> i32 =
        call(|state| if state.compiler_fails { -11 } else { 0 });
    build_info(_: Raw, _: Raw, _: u32, size: usize, into: Raw, needed: *mut usize) -> i32 =
        tell(size, into, needed, |_| COMPILER_LOG.to_vec());
    create_kernel(_: Raw, _: Text, status: *mut i32) -> Raw = create(0, status);
    set_argument(_: Raw, _: u32, _: usize, _: Any) -> i32 = call(|_| 0);
    launch(_: Raw, _: Raw, _: u32, _: Size, _: Size, _: Size, _: u32, _: List, event: *mut Raw) -> i32 =
        enqueue(event);
    fill(_: Raw, _: Raw, _: *const u32, _: usize, _: usize, _: usize, _: u32, _: List, event: *mut Raw) -> i32 =
        enqueue(event);
    write(_: Raw, _: Raw, _: u32, _: usize, _: usize, _: *const u8, _: u32, _: List, event: *mut Raw) -> i32 =
        enqueue(event);
    read(_: Raw, _: Raw, _: u32, _: usize, _: usize, _: *mut u8, _: u32, _: List, event: *mut Raw) -> i32 =
        enqueue(event);
    map(_: Raw, buffer: Raw, _: u32, _: u64, _: usize, _: usize, _: u32, _: List, _: *mut Raw, status: *mut i32)
        -> *mut u8 = map(buffer, status);
    unmap(_: Raw, _: Raw, _: *mut u8, _: u32, _: List, event: *mut Raw) -> i32 = enqueue(event);
    mark(_: Raw, _: u32, _: List, event: *mut Raw) -> i32 = enqueue(event);
    flush(_: Raw) -> i32 = call(|_| 0);
    finish(_: Raw) -> i32 = call(|_| 0);
    wait(_: u32, _: List) -> i32 = call(|_| 0);
    event_info(_: Raw, _: u32, _: usize, _: Raw, _: *mut usize) -> i32 = call(|_| 0);
    event_time(_: Raw, _: u32, _: usize, _: Raw, _: *mut usize) -> i32 = call(|_| 0);
};

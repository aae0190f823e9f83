//! What the processor can do at best, measured with loops that do nothing else.

use std::hint::black_box;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use crate::memory::{Block, Pages};
use crate::simd::{LANES, Line, Simd};

/// Bytes that are read for each thread, a quarter in each try: far more than its share of any cache.
const READ_BYTES: usize = 256 << 20;
/// Rounds of an arithmetic loop.
const ROUNDS: usize = 200_000;
/// Each measurement is short and repeated, so that some try is not disturbed by other programs.
const TRIES: usize = 24;

/// Rates a second, on all threads together. A product counts as two operations.
#[derive(Clone, Copy)]
pub struct Floors {
    pub bytes: f64,
    pub float_operations: f64,
    pub bf16_operations: f64,
    pub integer_operations: f64,
}

/// The least time in which all threads finish `work`, which is given the thread and the try.
fn fastest(threads: usize, work: impl Fn(usize, usize) + Sync) -> f64 {
    let arrivals = AtomicUsize::new(0);
    // Gives the time before this thread arrived, so that being held up afterwards cannot shorten a try.
    let meet = |meeting: usize| {
        let before = Instant::now();
        arrivals.fetch_add(1, SeqCst);
        while arrivals.load(SeqCst) < meeting * threads {
            std::hint::spin_loop();
        }
        before
    };
    let attempt = |thread: usize, turn: usize| {
        let start = meet(2 * turn + 1);
        work(thread, turn);
        meet(2 * turn + 2);
        start.elapsed().as_secs_f64()
    };
    let tries = move |thread: usize| (0..TRIES).map(|turn| attempt(thread, turn)).fold(f64::MAX, f64::min);
    std::thread::scope(|scope| {
        (1..threads).for_each(|thread| _ = scope.spawn(move || tries(thread)));
        tries(0)
    })
}

/// Reads `N` parts of `lines` at once.
#[inline(always)]
fn read<S: Simd, const N: usize>(s: S, lines: &[Line]) {
    let (len, mut sums) = (lines.len() / N, [s.splat(0.0); N]);
    for at in 0..len {
        for (stream, sum) in sums.iter_mut().enumerate() {
            s.prefetch(lines.as_ptr().wrapping_add(stream * len + at + 64 / N).cast());
            *sum = s.add(*sum, s.load(&lines[stream * len + at]));
        }
    }
    black_box(sums);
}

/// The kinds of arithmetic.
const FLOATS: u8 = 0;
const PAIRS: u8 = 1;
const BYTES: u8 = 2;

/// Updates `N` independent sums, which is enough to hide each instruction's latency.
#[inline(always)]
fn compute<S: Simd, const N: usize, const KIND: u8>(s: S) {
    let (factor, inputs) = (black_box(s.splat(0.5)), black_box(0x0102_0304));
    let mut sums = [(); N].map(|()| black_box(factor));
    for _ in 0..ROUNDS {
        for sum in &mut sums {
            *sum = match KIND {
                FLOATS => s.mul_add(factor, factor, *sum),
                PAIRS => s.dot_bf16(*sum, factor, factor),
                // Levels that keep changing stop the compiler from multiplying only once.
                _ => s.with_bits(s.dot(s.to_bits(*sum), s.to_bits(*sum), inputs)),
            };
        }
    }
    for sum in sums {
        black_box(s.sum(sum));
    }
}

fn lanes_a_second<S: Simd, const N: usize, const KIND: u8>(s: S, threads: usize) -> f64 {
    let seconds = fastest(threads, |_, _| {
        s.enter(
            #[inline(always)]
            move || compute::<S, N, KIND>(s),
        )
    });
    (threads * ROUNDS * N * LANES) as f64 / seconds
}

pub fn measure<S: Simd, const N: usize>(s: S, threads: usize) -> surefoot_core::Result<Floors> {
    let mut memory = Block::new("the bandwidth test", (threads * READ_BYTES) as u64, Pages::Huge)?;
    std::thread::scope(|scope| {
        for part in memory.as_mut_slice().chunks_mut(READ_BYTES / size_of::<f32>()) {
            scope.spawn(|| part.fill(1f32));
        }
    });
    let lines = memory.as_slice::<Line>();
    let len = lines.len() / threads / 4;
    let share = |thread: usize, turn: usize| &lines[(4 * thread + turn % 4) * len..][..len];
    // Processors differ in how many streams they read fastest, so the tries take turns.
    let stream = |thread, turn| {
        let lines = share(thread, turn);
        s.enter(
            #[inline(always)]
            || match turn % 3 {
                0 => read::<S, 1>(s, lines),
                1 => read::<S, 3>(s, lines),
                _ => read::<S, 7>(s, lines),
            },
        );
    };
    let float_operations = 2.0 * lanes_a_second::<S, N, FLOATS>(s, threads);
    Ok(Floors {
        bytes: (threads * READ_BYTES / 4) as f64 / fastest(threads, stream),
        float_operations,
        bf16_operations: if s.dots_bf16() {
            4.0 * lanes_a_second::<S, N, PAIRS>(s, threads)
        } else {
            float_operations
        },
        integer_operations: 8.0 * lanes_a_second::<S, N, BYTES>(s, threads),
    })
}

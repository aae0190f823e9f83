// Reads heads of queries, keys or values four values at a time, after their norm and rope. No thread
// waits for another: each loads the partners that its values turn with.

const HEAD_DIM = $HEAD_DIM;
const QUADS = (HEAD_DIM + 3u) / 4u;

#if ROTARY_DIM
#read rope: array<f32>
#end

#each h SOURCES
#read $NAME: array<f32>
#if NORM
#read gain$h: array<f32>
#end

#if ONE_HEAD
// What the head's norm multiplies by. Every thread of the workgroup calls it.
fn factor_of_$NAME(t: u32, row: u32, head: u32) -> f32 {
#if NORM
    var squares = 0.0;
    for (var i = t; i < HEAD_DIM; i += THREADS) {
        let x = $NAME[(row * $HEADS + head) * HEAD_DIM + i];
        squares += x * x;
    }
    return inverseSqrt(sum_all(t, squares) / f32(HEAD_DIM) + $EPSILON);
#else
    return 1.0;
#end
}
#else
// The same, for a thread on its own.
fn factor_of_$NAME(row: u32, head: u32) -> f32 {
#if NORM
    var squares = 0.0;
    for (var i = 0u; i < HEAD_DIM; i += 16u) {
#for j 16
        let x$j = $NAME[(row * $HEADS + head) * HEAD_DIM + min(i + $j, HEAD_DIM - 1u)];
        squares += select(0.0, x$j * x$j, i + $j < HEAD_DIM);
#end
    }
    return inverseSqrt(squares / f32(HEAD_DIM) + $EPSILON);
#else
    return 1.0;
#end
}
#end

fn gained$h(start: u32, i: u32) -> f32 {
#if NORM
    return $NAME[start + i] * gain$h[i];
#else
    return $NAME[start + i];
#end
}

fn turned$h(start: u32, i: u32, position: u32) -> f32 {
    if i >= HEAD_DIM {
        return 0.0;
    }
#if TURNS
    const PAIRS = $ROTARY_DIM / 2u;
    if i < $ROTARY_DIM {
#if ADJACENT
        let pair = i / 2u;
        let second = i % 2u == 1u;
        let partner = gained$h(start, i ^ 1u);
#else
        let pair = i % PAIRS;
        let second = i >= PAIRS;
        let partner = gained$h(start, (i + PAIRS) % $ROTARY_DIM);
#end
        let at = position * $ROTARY_DIM + pair;
        return gained$h(start, i) * rope[at] + select(-partner, partner, second) * rope[at + PAIRS];
    }
#end
    return gained$h(start, i);
}

// Zeros pad the last quad. The caller multiplies by the factor.
fn quad_of_$NAME(row: u32, head: u32, quad: u32, position: u32) -> vec4<f32> {
    let start = (row * $HEADS + head) * HEAD_DIM;
    return vec4(
#for i 4
        turned$h(start, 4u * (quad % QUADS) + $i, position),
#end
    );
}
#end

#if OUTPUT_HEADS
#write output: array<f32>
#if GATE
#read gate: array<f32>
#end
#if SINKS
#include sinks
#end

fn put_quad(row: u32, head: u32, quad: u32, values: vec4<f32>) {
#for i 4
    if 4u * quad + $i < HEAD_DIM {
        let at = (row * $OUTPUT_HEADS + head) * HEAD_DIM + 4u * quad + $i;
#if GATE
        output[at] = values[$i] * sigmoid(gate[at]);
#else
        output[at] = values[$i];
#end
    }
#end
}
#end

// A workgroup for each run of COLS values. NORM normalizes the run. HALVES writes it as F16 for `matmul_cooperative`, so
// many columns of every run after another and scaled so that its largest value fits, and writes the factor that undoes that.
// PREPARED writes it as so many chunks of levels for `matvec`.

#include base
#include step
#include reduce
#include input
#if HALVES
#write output: array<vec2<u32>>
#write factors: array<f32>
#elif PREPARED
#include levels
#write output: array<vec4<u32>>
#write factors: array<vec2<f32>>
#elif WHOLE_QUADS
#write output: array<vec4<f32>>
#else
#write output: array<f32>
#end

const QUADS = ($COLS + 3u) / 4u;

// Leaves F16 room above, and 28 binary places of normal numbers below.
const LARGEST_HALF = 16384.0;

fn centred(run: u32, quad: u32, mean: f32) -> vec4<f32> {
    let inside = 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4($COLS);
    return select(vec4(0.0), quad_of_input(run, quad) - mean, inside);
}

fn normed(run: u32, quad: u32, mean: f32, factor: f32) -> vec4<f32> {
    var x = centred(run, quad, mean);
#if NORM
    x *= factor * quad_of_gain(0u, quad);
#end
#if BIAS
    x += quad_of_bias(0u, quad);
#end
    return x;
}

fn run(t: u32, group: u32) {
    if group >= row_count() * $GROUPS {
        return;
    }
    var mean = 0.0;
    var factor = 1.0;
#if CENTRE
    var sums = vec4(0.0);
    for (var quad = t; quad < QUADS; quad += THREADS) {
        sums += quad_of_input(group, quad);
    }
    mean = sum_all(t, dot(sums, vec4(1.0))) / f32($COLS);
#end
#if NORM
    var squares = 0.0;
    for (var quad = t; quad < QUADS; quad += THREADS) {
        let x = centred(group, quad, mean);
        squares += dot(x, x);
    }
    factor = inverseSqrt(sum_all(t, squares) / f32($COLS) + $EPSILON);
#end
#if HALVES
    var sizes = vec4(1e-30);
    for (var quad = t; quad < QUADS; quad += THREADS) {
        sizes = max(sizes, abs(normed(group, quad, mean, factor)));
    }
    let largest = max_all(t, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    for (var quad = t; quad < $PADDED_COLS / 4u; quad += THREADS) {
        let x = normed(group, quad, mean, factor) * (LARGEST_HALF / largest);
        let line = quad / ($HALVES / 4u) * row_count() * $GROUPS + group;
        output[line * ($HALVES / 4u) + quad % ($HALVES / 4u)] = vec2(pack2x16float(x.xy), pack2x16float(x.zw));
    }
    if t == 0u {
        factors[group] = largest / LARGEST_HALF;
    }
#elif PREPARED
    for (var i = t; i < 2u * $PREPARED; i += THREADS) {
#for q 4
        let x$q = normed(group, 4u * i + $q, mean, factor);
#end
        let rounded = to_levels(x0, x1, x2, x3);
        let at = (2u * group + i % 2u) * $PREPARED + i / 2u;
        output[at] = rounded.levels;
        factors[at] = rounded.factors;
    }
#else
    for (var quad = t; quad < QUADS; quad += THREADS) {
        let x = normed(group, quad, mean, factor);
#if WHOLE_QUADS
        output[group * QUADS + quad] = x;
#else
#for i 4
        if 4u * quad + $i < $COLS {
            output[group * $COLS + 4u * quad + $i] = x[$i];
        }
#end
#end
    }
#end
}

// The 8-bit cache. A quad is a word of levels, each plus 128, and eight quads are a group. A page's keys and
// values are followed by a word for each position and group, with the F16 scales of its key and its value.

#if WRITES_CACHE
#write cache: array<u32>
#else
#read cache: array<u32>
#end

const SCALES = (QUADS + 7u) / 8u;
const POSITION_ITEMS = 2u * QUADS + SCALES;

var<workgroup> words: array<u32, THREADS>;

fn scales_at(start: u32, position: u32, group: u32) -> u32 {
    return start + 2u * QUADS * PAGE + position % PAGE * SCALES + group;
}

fn levels_of(word: u32) -> vec4<f32> {
    return bytes_plus_256(word) - 384.0;
}

// Exact, since neither product has more than 20 bits.
fn scaled(word: u32, scale: f32) -> vec4<f32> {
    return bytes_plus_256(word) * scale - 384.0 * scale;
}

fn key_quad(start: u32, position: u32, quad: u32) -> vec4<f32> {
    let scales = unpack2x16float(cache[scales_at(start, position, quad / 8u)]);
    return scaled(cache[key_at(start, position, quad)], scales.x);
}

fn value_quad(start: u32, position: u32, quad: u32) -> vec4<f32> {
    let scales = unpack2x16float(cache[scales_at(start, position, quad / 8u)]);
    return scaled(cache[value_at(start, position, quad)], scales.y);
}

#if WRITES_CACHE
// The bits of the scale that one quad needs. It is infinite if it overflows or a value is NaN, so that the
// result shows it. `max` of floats would drop a NaN.
fn scale_for(values: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(values) & vec4(0x7fffffffu);
    let largest = max(max(bits.x, bits.y), max(bits.z, bits.w));
    // The bits of 127 times 65,520, from which on F16 rounds to infinity.
    return select(pack2x16float(vec2(bitcast<f32>(largest) / 127.0, 0.0)), 0x7c00u, largest >= 0x4afdf020u);
}

fn to_levels(values: vec4<f32>, scale: f32) -> u32 {
    let levels = clamp(round(values / select(scale, 1.0, scale == 0.0)), vec4(-127.0), vec4(127.0));
    let bytes = vec4<u32>(levels + 128.0) & vec4(255u);
    return bytes.x | (bytes.y << 8u) | (bytes.z << 16u) | (bytes.w << 24u);
}

// The levels of a key's quad and a value's, and their group's scales. Every thread calls it. Each eight have
// one group, and those without a quad give zeros.
fn quantize(t: u32, key: vec4<f32>, value: vec4<f32>) -> vec3<u32> {
    words[t] = scale_for(key) | (scale_for(value) << 16u);
    workgroupBarrier();
    var most = vec2(0u);
    for (var i = 0u; i < 8u; i++) {
        most = max(most, vec2(words[t / 8u * 8u + i]) & vec2(0xffffu, 0xffff0000u));
    }
    let scales = unpack2x16float(most.x | most.y);
    return vec3(to_levels(key, scales.x), to_levels(value, scales.y), most.x | most.y);
}

fn put_quantized(start: u32, position: u32, quad: u32, quantized: vec3<u32>) {
    cache[key_at(start, position, quad)] = quantized.x;
    cache[value_at(start, position, quad)] = quantized.y;
    if quad % 8u == 0u {
        cache[scales_at(start, position, quad / 8u)] = quantized.z;
    }
}
#end

#if GROUP_LOADS
// What `attention_decode` does with it. A scale multiplies a group's sum or a position's weight, never each value.

// Each position's weight times the scale of each group of its value. At the end it has the slices' sums.
const SCALE_QUADS = (SCALES + 3u) / 4u;
var<workgroup> slice_sums: array<vec4<f32>, THREADS * SCALE_QUADS>;

#if WRITES_CACHE
// Every thread calls it. The last ones bring the new key and value to `fresh`, and one workgroup's to the cache.
fn take_fresh(t: u32, row: u32, local_head: u32, key_factor: f32) {
    let token = token_at(row);
    let kv_head = local_head / $SHARING;
    let quad = t % SLICE_LANES;
    let has_quad = t >= THREADS - SLICE_LANES && quad < QUADS;
    var key = vec4(0.0);
    var value = vec4(0.0);
    if has_quad {
        key = quad_of_keys(row, $FIRST_KV_HEAD + kv_head, quad, token.rope_position) * key_factor;
        value = quad_of_values(row, $FIRST_KV_HEAD + kv_head, quad, 0u);
    }
    let quantized = quantize(t, key, value);
    if has_quad {
        fresh[QUADS + quad] = scaled(quantized.x, unpack2x16float(quantized.z).x);
        fresh[2u * QUADS + quad] = scaled(quantized.y, unpack2x16float(quantized.z).y);
        if local_head % $SHARING == 0u {
            put_quantized(page_start(token, kv_head, token.position), token.position, quad, quantized);
        }
    }
}
#end

fn score_at(start: u32, position: u32) -> f32 {
    var products = vec4(0.0);
    for (var first = 0u; first < SCALES; first += $GROUP_LOADS) {
#for g GROUP_LOADS
        let scales$g = cache[scales_at(start, position, min(first + $g, SCALES - 1u))];
#for l 8
        let key$g_$l = cache[key_at(start, position, min(8u * (first + $g) + $l, QUADS - 1u))];
#end
#end
#for g GROUP_LOADS
        var sums$g = vec4(0.0);
#for l 8
        let quad$g_$l = 8u * (first + $g) + $l;
        sums$g += select(vec4(0.0), fresh[min(quad$g_$l, QUADS - 1u)], quad$g_$l < QUADS) * levels_of(key$g_$l);
#end
        products += sums$g * unpack2x16float(scales$g).x;
#end
    }
    return (products.x + products.y) + (products.z + products.w);
}

fn share_weight(t: u32, start: u32, position: u32, weight: f32) {
    for (var i = 0u; i < SCALE_QUADS; i++) {
        slice_sums[i * THREADS + t] = weight * vec4(
#for g 4
            unpack2x16float(cache[scales_at(start, position, min(4u * i + $g, SCALES - 1u))]).y,
#end
        );
    }
    words[t] = value_at(start, position, 0u);
}

// A quad of the values whose weights LOADS threads have shared, from `first` on and a slice apart.
fn weighed(first: u32, quad: u32) -> vec4<f32> {
#for l LOADS
    let value$l = cache[words[first + $l * SLICES] + quad];
#end
    var sums = vec4(0.0);
#for l LOADS
    sums += slice_sums[quad / 32u * THREADS + first + $l * SLICES][quad / 8u % 4u] * levels_of(value$l);
#end
    return sums;
}
#end

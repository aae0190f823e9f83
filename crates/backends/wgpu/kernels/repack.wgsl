// Takes rows from the host's panels (core's `panels`) to the planes of `layout.rs`, bit for bit as an upload does.
//
// A thread gathers one 16-byte vector of one row. Neighbouring threads take the rows of a panel, whose
// fields lie side by side, so both the reads and the writes fill whole sectors.

#include base

// The number of panels, the word where they start, the rows of `matrix`, and then each panel's first row there.
#read load: array<u32>
#write matrix: array<vec4<u32>>

const CHUNKS = $CHUNKS;

// Where this thread's panel starts in `load`, and its row there.
var<private> panel: u32;
var<private> lane: u32;

// The field of four bytes, or of two, that starts at byte `at` of the row.
fn word(at: u32) -> u32 {
    return load[panel + $PANEL_ROWS / 4u * at + lane];
}

fn two_bytes(at: u32) -> u32 {
    return (load[panel + $PANEL_ROWS / 4u * at + lane / 2u] >> (16u * (lane % 2u))) & 0xffffu;
}

#if FLOAT
fn padded(at: u32) -> u32 {
    if at >= $SOURCE_BYTES {
        return 0u;
    }
#if F16
    return two_bytes(at);
#else
    return word(at);
#end
}

fn packed(index: u32) -> u32 {
    let vector = index / 4u;
    let at = 16u * (vector % CHUNKS * ($ROW_VECTORS / CHUNKS) + vector / CHUNKS) + 4u * (index % 4u);
#if F16
    return padded(at) | (padded(at + 2u) << 16u);
#else
    return padded(at);
#end
}
#elif BODY_WORDS
// The planes of `planes.rs`. In a panel, a block starts with one field of LEAD bytes.
fn packed(index: u32) -> u32 {
    const LEAD = $BLOCK_BYTES % 4u;
    if index < $RESTS_AT {
        return word(index / $BODY_WORDS * $BLOCK_BYTES + $BODY_AT + index % $BODY_WORDS * 4u);
    }
    var bits = 0u;
#if REST_BYTES
    for (var k = 0u; k < 4u; k++) {
        let byte = 4u * (index - $RESTS_AT) + k;
        let start = byte / $REST_BYTES * $BLOCK_BYTES;
        if start >= $SOURCE_BYTES {
            break;
        }
        let at = byte % $REST_BYTES + select(4u * $BODY_WORDS, 0u, byte % $REST_BYTES < $BODY_AT);
        let place = $PANEL_ROWS * (start + at / 4u * 4u) + lane * select(LEAD, 4u, LEAD == 0u) + at % 4u;
        bits |= ((load[panel + place / 4u] >> (place % 4u * 8u)) & 255u) << (8u * k);
    }
#end
    return bits;
}
#else
fn byte_at(block: u32, at: u32) -> u32 {
    if at >= $FIRST_HALF && at < $FIRST_HALF + $HALF_BYTES {
        return (two_bytes(block * $BLOCK_BYTES + at - at % 2u) >> (8u * (at % 2u))) & 255u;
    }
    let skipped = (at - $FIRST_WORD) % 4u;
    return (word(block * $BLOCK_BYTES + at - skipped) >> (8u * skipped)) & 255u;
}

// The lowest `bits` of each byte.
fn lowest(bytes: u32, bits: u32) -> u32 {
    return bytes & (0x01010101u * ((1u << bits) - 1u));
}

#each f FIELDS
// The byte of a block that has such a field, and its lowest bit there.
fn place_of_$NAME(index: u32) -> vec2<u32> {
    let bit = index / $RUN * $WIDTH;
    return vec2($AT + bit / 8u * $RUN + index % $RUN, bit % 8u);
}

fn one_$NAME(block: u32, index: u32) -> u32 {
    let place = place_of_$NAME(index);
    return lowest(byte_at(block, place.x) >> place.y, $WIDTH);
}

// Word j of a chunk's levels, a byte for each.
fn four_$NAME(chunk: u32, j: u32) -> u32 {
    let place = place_of_$NAME(chunk % $BLOCK_CHUNKS * 32u + 4u * j);
    return lowest(word(chunk / $BLOCK_CHUNKS * $BLOCK_BYTES + place.x) >> place.y, $WIDTH);
}
#end

#if SIX_BIT_RUN
fn four_levels(chunk: u32, j: u32) -> u32 {
    const RUN = $SIX_BIT_RUN;
    let at = chunk / $BLOCK_CHUNKS * $BLOCK_BYTES + $LEVELS_AT + chunk % $BLOCK_CHUNKS * 3u * RUN + 4u * j;
    if 4u * j < 3u * RUN {
        return lowest(word(at), 6u);
    }
    var levels = 0u;
#for r 3
    levels |= lowest(word(at - (3u - $r) * RUN) >> 6u, 2u) << (2u * $r);
#end
    return levels;
}

fn four_low(chunk: u32, j: u32) -> u32 {
    return lowest(four_levels(chunk, j), $LOW_BITS);
}

fn four_high(chunk: u32, j: u32) -> u32 {
    return lowest(four_levels(chunk, j) >> $LOW_BITS, $HIGH_BITS);
}
#end

fn low_word(index: u32) -> u32 {
#if LOW_8
    return four_low(index / 4u % CHUNKS, index / 4u / CHUNKS * 4u + index % 4u);
#elif LOW_4
    return four_low(index / 4u, index % 4u) | (four_low(index / 4u, index % 4u + 4u) << 4u);
#else
    var bits = 0u;
#for k 4
    bits |= four_low(index / 2u, index % 2u * 4u + $k) << (2u * $k);
#end
    return bits;
#end
}

fn unit_byte(block: u32, i: u32) -> u32 {
    return byte_at(block, select($OFFSET_UNIT, $UNIT, i < 2u) + i % 2u);
}

// Byte i of a block's share of the scales.
#if SIX_BIT_SCALES
fn scale_and_offset(block: u32, group: u32) -> vec2<u32> {
    let at = $PAIRS_AT + group % 4u;
    let own = vec2(byte_at(block, at), byte_at(block, at + 4u));
    let rest = byte_at(block, at + 8u);
    return select(vec2(rest & 15u, rest >> 4u) | ((own >> vec2(6u)) << vec2(4u)), own & vec2(63u), group < 4u);
}

fn scale_byte(block: u32, i: u32) -> u32 {
    if i < 4u {
        return unit_byte(block, i);
    }
    if i < 12u {
        let pair = scale_and_offset(block, i - 4u);
        return pair.x | ((pair.y >> 4u) << 6u);
    }
    return (scale_and_offset(block, 2u * i - 24u).y & 15u) | (scale_and_offset(block, 2u * i - 23u).y << 4u);
}
#else
fn scale_byte(block: u32, i: u32) -> u32 {
#if NIBBLE_SCALES
    return byte_at(block, $PAIRS_AT + i);
#elif SCALE_HIGH_FROM
    return (one_scale_low(block, i) | (one_scale_high(block, i) << $SCALE_HIGH_FROM)) - $ZERO_SCALE;
#elif UNIT_BYTES
    return one_scale_low(block, i) - $ZERO_SCALE;
#else
    return unit_byte(block, i);
#end
}
#end

// A byte of what follows the levels.
fn last_byte(at: u32) -> u32 {
    const SHARE = $SCALE_BYTES * $BLOCK_CHUNKS;
    const SCALES_END = $SCALE_BYTES * CHUNKS;
    if at < SCALES_END {
        return scale_byte(at / SHARE, at % SHARE) & 255u;
    }
#if UNIT_BYTES
    if at < SCALES_END + CHUNKS / $BLOCK_CHUNKS * $UNIT_BYTES {
        return unit_byte((at - SCALES_END) / $UNIT_BYTES, (at - SCALES_END) % $UNIT_BYTES);
    }
#end
    return 0u;
}

fn packed(index: u32) -> u32 {
    if index < $HIGH_AT {
        return low_word(index);
    }
    var bits = 0u;
#if HIGH_BITS
    if index < $SCALES_AT {
        const WORDS = 8u / $HIGH_BITS;
        let at = index - $HIGH_AT;
        for (var k = 0u; k < WORDS; k++) {
            bits |= four_high(at / $HIGH_BITS, at % $HIGH_BITS * WORDS + k) << ($HIGH_BITS * k);
        }
        return bits;
    }
#end
    for (var k = 0u; k < 4u; k++) {
        bits |= last_byte(4u * (index - $SCALES_AT) + k) << (8u * k);
    }
    return bits;
}
#end

fn run(t: u32, group: u32) {
    let number = group / $GROUPS;
    let vector = (group % $GROUPS * THREADS + t) / $PANEL_ROWS;
    if number >= load[0] || vector >= $ROW_VECTORS {
        return;
    }
    panel = load[1] + number * ($PANEL_ROWS / 4u * $SOURCE_BYTES);
    lane = t % $PANEL_ROWS;
    let row = load[3u + number] + lane;
    if row < load[2] {
        let at = 4u * vector;
        matrix[row * $ROW_VECTORS + vector] = vec4(packed(at), packed(at + 1u), packed(at + 2u), packed(at + 3u));
    }
}

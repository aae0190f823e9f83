// The gated delta rule: a workgroup for COLUMNS columns of one sequence's and one head's matrix, which stays in
// registers over all the sequence's tokens.
//
// A team of LANES threads shares a column. The output follows from the matrix before its update, so a token
// takes one exchange within the team, and none without subgroups, where a thread has a whole column. The inputs
// are staged BLOCK tokens at a time. With CONVOLVES and FINISHES, sequences have one token, a workgroup has a
// whole head, and this launch is the whole op.

#include base
#include step
#include state
#read decay: array<f32>
#read strength: array<f32>
#read decay_bias: array<f32>
#read decay_scale: array<f32>
#if !CONVOLVES
#read mixed: array<vec4<f32>>
#end
#write output: array<f32>

const LANES = $LANES;
const COLUMNS = THREADS / LANES;
const BLOCK = $BLOCK;
const QUADS = CHANNELS / 4u;

#if CONVOLVES
var<workgroup> staged: array<f32, CHANNELS>;

fn staged_quad(token: u32, quad: u32) -> vec4<f32> {
    return vec4(staged[4u * quad], staged[4u * quad + 1u], staged[4u * quad + 2u], staged[4u * quad + 3u]);
}
#else
var<workgroup> staged: array<vec4<f32>, BLOCK * QUADS>;
var<workgroup> staged_rates: array<vec2<f32>, BLOCK>;
var<workgroup> staged_lengths: array<vec3<f32>, BLOCK>;

fn staged_quad(token: u32, quad: u32) -> vec4<f32> {
    return staged[token * QUADS + quad];
}
#end

// This thread's quads of its column. Quad i is number `lane + i * LANES`, and stays zero past the last.
#for i LANE_QUADS
var<private> entries$i: vec4<f32>;
#end

// `part` is 0 for the query and 1 for the key.
fn key_quad(token: u32, part: u32, quad: u32) -> vec4<f32> {
#if WHOLE_TEAMS
    return staged_quad(token, part * KEY_QUADS + quad);
#else
    return select(vec4(0.0), staged_quad(token, part * KEY_QUADS + min(quad, KEY_QUADS - 1u)), quad < KEY_QUADS);
#end
}

fn team_sum(parts: vec4<f32>) -> f32 {
    var sum = (parts.x + parts.y) + (parts.z + parts.w);
#for i EXCHANGES
    sum += subgroupShuffleXor(sum, 1u << $i);
#end
    return sum;
}

// What the matrix is multiplied by, and the strength of its update.
fn rates_of(row: u32, head: u32) -> vec2<f32> {
    let at = row * $VALUE_HEADS + head;
    let time = decay[at] + decay_bias[head];
    // Near 1, drivers' logarithms lose the digits that a slow decay depends on.
    let small = exp(-abs(time));
    let logarithm = select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
    return vec2(exp(decay_scale[head] * (max(time, 0.0) + logarithm)), sigmoid(strength[at]));
}

// What scales the query and the key, and their product once they are scaled.
fn lengths_of(token: u32, lane: u32) -> vec3<f32> {
    var queries = vec4(0.0);
    var keys = vec4(0.0);
    var products = vec4(0.0);
    for (var i = 0u; i < $LANE_QUADS; i++) {
        let query = key_quad(token, 0u, lane + i * LANES);
        let key = key_quad(token, 1u, lane + i * LANES);
        queries += query * query;
        keys += key * key;
        products += query * key;
    }
    let of_query = inverseSqrt((team_sum(queries) + $LENGTH_EPSILON) * f32(KEY_DIM));
    let of_key = inverseSqrt(team_sum(keys) + $LENGTH_EPSILON);
    return vec3(of_query, of_key, team_sum(products) * of_query * of_key);
}

// Takes the column through one token, and gives its output.
fn advance(token: u32, lane: u32, column: u32, rates: vec2<f32>, lengths: vec3<f32>) -> f32 {
    var by_query = vec4(0.0);
    var by_key = vec4(0.0);
#for i LANE_QUADS
    let key$i = key_quad(token, 1u, lane + $i * LANES);
    by_key += entries$i * key$i;
    by_query += entries$i * key_quad(token, 0u, lane + $i * LANES);
#end
    let value = staged_quad(token, 2u * KEY_QUADS + column / 4u)[column % 4u];
    let delta = rates.y * (value - rates.x * lengths.y * team_sum(by_key));
#for i LANE_QUADS
    entries$i = rates.x * entries$i + (delta * lengths.y) * key$i;
#end
    return rates.x * lengths.x * team_sum(by_query) + delta * lengths.z;
}

fn run(t: u32, group: u32) {
    if group / $GROUPS >= sequence_count() {
        return;
    }
    let sequence = sequence_at(group / $GROUPS);
    let head = group % $HEADS;
    let lane = t % LANES;
    // Spare teams repeat the last column, and store nothing.
    let wanted = group % $GROUPS / $HEADS * COLUMNS + t / LANES;
    let column = min(wanted, VALUE_DIM - 1u);
    let is_own = wanted < VALUE_DIM && lane == 0u;
    let first_output = (sequence.first * $VALUE_HEADS + $FIRST_HEAD + head) * VALUE_DIM + column;
#for i LANE_QUADS
    let quad$i = lane + $i * LANES;
    let is_kept$i = wanted < VALUE_DIM && quad$i < KEY_QUADS;
    entries$i = select(vec4(0.0), old_state(sequence, head, min(quad$i, KEY_QUADS - 1u) * VALUE_DIM + column), is_kept$i);
#end

#if CONVOLVES
    let rates = rates_of(sequence.first, $FIRST_HEAD + head);
    let factor = gated_gain(first_output, column);
    for (var channel = t; channel < CHANNELS; channel += THREADS) {
        let recent = recent_inputs(sequence, sequence.first, head, channel);
        staged[channel] = convolve(head, channel, recent);
        state[state_index(sequence.write_slot, head, HISTORY_AT + channel)] = recent;
    }
    workgroupBarrier();
    let result = advance(0u, lane, column, rates, lengths_of(0u, lane));
#else
    for (var done = 0u; done < sequence.count; done += BLOCK) {
        let count = min(sequence.count - done, BLOCK);
        let first = sequence.first + done;
        // Each team prepares one token. Those past the end repeat the last.
        let own = t / LANES % BLOCK;
        let rates = rates_of(first + min(own, count - 1u), $FIRST_HEAD + head);
#for l LOADS
        let i$l = t + $l * THREADS;
        let loaded$l = mixed[((first + min(i$l / QUADS, count - 1u)) * $HEADS + head) * QUADS + i$l % QUADS];
#end
        workgroupBarrier();
#for l LOADS
        if i$l < BLOCK * QUADS {
            staged[i$l] = loaded$l;
        }
#end
        workgroupBarrier();
        let lengths = lengths_of(own, lane);
        if t == own * LANES {
            staged_rates[own] = rates;
            staged_lengths[own] = lengths;
        }
        workgroupBarrier();
        for (var token = 0u; token < count; token++) {
            let result = advance(token, lane, column, staged_rates[token], staged_lengths[token]);
            if is_own {
                output[first_output + (done + token) * $VALUE_HEADS * VALUE_DIM] = result;
            }
        }
    }
#end

#for i LANE_QUADS
    if is_kept$i {
        state[state_index(sequence.write_slot, head, quad$i * VALUE_DIM + column)] = entries$i;
    }
#end
#if FINISHES
    let finished = result * factor * norm_factor(t, result, is_own);
    if is_own {
        output[first_output] = finished;
    }
#end
}

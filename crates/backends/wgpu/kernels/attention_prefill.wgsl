// Flash attention in plain F32: a workgroup for QUERIES neighbouring tokens of a sequence and one head,
// a page of the cache at a time, so that no matrix of scores is ever stored.
//
// A team of 16 threads has four queries, one in each component of its vectors. Each thread scores four
// of the page's positions and then sums a sixteenth of the head's values, so each value that it unpacks
// is used four times.

#include base
#include step
#include heads
#include cache

const QUERIES = THREADS / 4u;
const TEAMS = THREADS / 16u;

// Value d of each team's four queries is at d * TEAMS + team.
var<workgroup> staged: array<vec4<f32>, 4u * QUADS * TEAMS>;
var<workgroup> weights: array<vec4<f32>, TEAMS * PAGE>;
var<workgroup> exchange: array<vec4<f32>, THREADS>;

fn run(t: u32, group: u32) {
    if group / $GROUPS >= tile_count() {
        return;
    }
    let tile = tile_at(group / $GROUPS);
    let skipped = group % $GROUPS / ($KV_HEADS * $SHARING) * QUERIES;
    if skipped >= tile.count {
        return;
    }
    let first_row = tile.first + skipped;
    let count = min(tile.count - skipped, QUERIES);
    let local_head = group % ($KV_HEADS * $SHARING);
    let head = $FIRST_KV_HEAD * $SHARING + local_head;
    let token = cached_token(first_row);
    let team = t / 16u;
    let lane = t % 16u;
    // Spare queries repeat the last one.
    let queries_here = min(4u * team + vec4(0u, 1u, 2u, 3u), vec4(count - 1u));
    let rows = first_row + queries_here;
    let positions = token.position + queries_here;
    var earliest: vec4<u32>;
    var latest: vec4<u32>;
#for i 4
    earliest[$i] = first_seen(tile, positions[$i]);
    latest[$i] = last_seen(tile, positions[$i]);
#end

    if lane < 4u {
        exchange[t].x = factor_of_queries(rows[lane], head) * $SCALE;
    }
    workgroupBarrier();
    for (var quad = lane; quad < QUADS; quad += 16u) {
        let by_value = transpose(mat4x4(
#for i 4
            quad_of_queries(rows[$i], head, quad, token.rope_position + queries_here[$i]) * exchange[16u * team + $i].x,
#end
        ));
#for d 4
        staged[(4u * quad + $d) * TEAMS + team] = by_value[$d];
#end
    }
    workgroupBarrier();

    // A softmax that is rescaled as it goes. `total` is this thread's share.
    var largest = vec4(LOWEST);
    var total = vec4(0.0);
#for v LANE_QUADS
#for i 4
    var sums_$v_$i = vec4(0.0);
#end
#end
    let begin = first_seen(tile, token.position);
    let end = last_seen(tile, token.position + count - 1u) + 1u;
    for (var first = begin / PAGE * PAGE; first < end; first += PAGE) {
        let start = page_start(token, local_head / $SHARING, first);
#for j 4
        var scores$j = vec4(0.0);
#end
        for (var quad = 0u; quad < QUADS; quad++) {
#for d 4
            let q$d = staged[(4u * quad + $d) * TEAMS + team];
#end
#for j 4
            let k$j = key_quad(start, lane + 16u * $j, quad);
            scores$j = q3 * k$j.w + (q2 * k$j.z + (q1 * k$j.y + (q0 * k$j.x + scores$j)));
#end
        }
#if REACH
        if token.position < first + PAGE + $REACH {
            let own = array(bias_query(rows.x, head), bias_query(rows.y, head), bias_query(rows.z, head), bias_query(rows.w, head));
#for j 4
            scores$j += biases_of(own, positions, first + lane + 16u * $j);
#end
        }
#elif DISTANCES
#for j 4
#for i 4
        scores$j[$i] += distance_bias(head, positions[$i], first + lane + 16u * $j);
#end
#end
#end
#for j 4
        let seen$j = first + lane + 16u * $j - earliest <= latest - earliest;
        scores$j = select(vec4(LOWEST), scores$j, seen$j);
#end
        exchange[t] = max(max(scores0, scores1), max(scores2, scores3));
        workgroupBarrier();
        var raised = largest;
        for (var i = 0u; i < 16u; i++) {
            raised = max(raised, exchange[16u * team + i]);
        }
        let fade = exp(max(largest - raised, vec4(-100.0)));
        largest = raised;
        total *= fade;
#for j 4
        let weight$j = select(vec4(0.0), exp(scores$j - raised), seen$j);
        total += weight$j;
        weights[team * PAGE + lane + 16u * $j] = weight$j;
#end
#for v LANE_QUADS
#for i 4
        sums_$v_$i *= fade[$i];
#end
#end
        workgroupBarrier();
        // A position that no query here sees may hold NaN, so one that is seen is read in its place.
        let lowest = max(begin, first) - first;
        let highest = min(end - first, PAGE) - 1u;
        for (var octet = lowest / 8u * 8u; octet <= highest; octet += 8u) {
#for p 8
            let w$p = weights[team * PAGE + octet + $p];
#for v LANE_QUADS
            let value_$p_$v = value_quad(start, clamp(octet + $p, lowest, highest), min(lane + 16u * $v, QUADS - 1u));
#for i 4
            sums_$v_$i += w$p[$i] * value_$p_$v;
#end
#end
#end
        }
    }

    exchange[t] = total;
    workgroupBarrier();
    total = vec4(0.0);
    for (var i = 0u; i < 16u; i++) {
        total += exchange[16u * team + i];
    }
#for i 4
    if 4u * team + $i < count {
#if SINKS
        total[$i] += sink_weight(rows[$i], head, largest[$i]);
#end
#for v LANE_QUADS
        put_quad(rows[$i], head, lane + 16u * $v, sums_$v_$i / total[$i]);
#end
    }
#end
}

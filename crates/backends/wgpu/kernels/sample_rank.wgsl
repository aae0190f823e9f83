// The part of sampling that many workgroups share: penalties and the mask turn logits into ranks, and
// each workgroup reports the best of its slice, or NOT_FINITE as its rank.

#include base
#include step
#include reduce
#include input
#include ranks
#write ranks: array<vec4<u32>>
#write slices: array<vec2<u32>>

fn penalized(logit: f32, token: u32, lists: vec4<u32>, repeat: f32) -> f32 {
    var low = 0u;
    var high = lists.y;
    while low < high {
        let middle = (low + high) / 2u;
        let found = batch_word(lists.x + 2u * middle);
        if found == token {
            let subtract = bitcast<f32>(batch_word(lists.x + 2u * middle + 1u));
            return select(logit * repeat, logit / repeat, logit > 0.0) - subtract;
        }
        if found < token {
            low = middle + 1u;
        } else {
            high = middle;
        }
    }
    return logit;
}

fn run(t: u32, group: u32) {
    let row = group / $GROUPS;
    if row >= row_count() {
        return;
    }
    let output = output_at($FIRST_OUTPUT + row);
    let repeat = bitcast<f32>(batch[output + 1u].w);
    // Where the penalties are, how many, and where the mask is.
    let lists = batch[output + 2u];
    var best = vec2(0u);
    for (var quad = group % $GROUPS * THREADS + t; quad < QUADS; quad += $GROUPS * THREADS) {
        let logits = quad_of_input(row, quad);
        var allowed = 15u;
        if lists.z != 0u {
            allowed = batch_word(lists.z + quad / 8u) >> (4u * (quad % 8u));
        }
        var found = vec4(0u);
#for i 4
        if 4u * quad + $i < $COLS && ((allowed >> $i) & 1u) != 0u {
            found[$i] = rank_of(penalized(logits[$i], 4u * quad + $i, lists, repeat));
        }
        if found[$i] > best.x {
            best = vec2(found[$i], 4u * quad + $i);
        }
#end
        if any((bitcast<vec4<u32>>(logits) & vec4(0x7f800000u)) == vec4(0x7f800000u)) {
            best.x = NOT_FINITE;
        }
        ranks[row * QUADS + quad] = found;
    }
    best = best_of_all(t, best);
    if t == 0u {
        slices[group] = best;
    }
}

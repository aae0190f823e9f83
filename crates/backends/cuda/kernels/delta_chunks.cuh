// The chunked form of the delta rule, for runs of tokens. A chunk is a span of the step.
//
// Let S be the matrix before a chunk, K, Q and V the chunk's rows, b their strengths, and F[i][j] what remains at
// token i of something that token j wrote. With e what remains of S at each token, and f the last row of F:
//
//   T = (I + b · the part of F ∘ KKᵀ below the diagonal)⁻¹      P = the lower triangle of F ∘ QKᵀ
//   N = T · b (V - e KS)        outputs = e QS + PN        next S = e[last] S + Kᵀ (f N)
//
// `delta_prepare` makes all that does not depend on S, for all chunks at once. `delta_scan` takes S through them,
// and `delta_finish` applies the norm and the gate.
#pragma once

#include "delta.cuh"
#include "panels.cuh"

namespace delta {

constexpr u32 CHUNK = PANEL_ROWS;

// The scratch has 128 F16 values for each head and token: of all queries, keys and values, then of T beside P.
DEVICE u16* prepared(const DeltaNet& p, Role role, u32 head, u32 row) {
    return p.halves + (u64(role * p.key_heads + head) * p.tokens + row) * DIM;
}

DEVICE u16* triangles(const DeltaNet& p, u32 head, u32 row) { return prepared(p, VALUE, p.value_heads + head, row); }

// What else a token has for each value head: b, e, f, and the power of two that its F16 values stand for.
struct __align__(16) Factors {
    float strength, since_start, until_end, value_scale;
};

DEVICE Factors* factors(const DeltaNet& p, u32 head, u32 row) {
    return (Factors*)p.factors + u64(head) * p.tokens + row;
}

// Gives each lane four neighbouring values from each of some rows. What is missing reads as zeros.
template <int ROWS, class Start> DEVICE void load_rows(float (&x)[ROWS][4], const DeltaNet& p, u32 width, Start start) {
    if (p.key_dim == DIM && p.value_dim == DIM) {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const float* row = start(r);
            float4 four = row ? ((const float4*)row)[lane_id()] : float4{};
            x[r][0] = four.x, x[r][1] = four.y, x[r][2] = four.z, x[r][3] = four.w;
        }
    } else {
        UNROLL for (int r = 0; r < ROWS; r++) {
            const float* row = start(r);
            UNROLL for (u32 i = 0; i < 4; i++) x[r][i] = row && 4 * lane_id() + i < width ? row[4 * lane_id() + i] : 0;
        }
    }
}

DEVICE float sum_of_squares(const float (&x)[4]) { return x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]; }

}  // namespace delta

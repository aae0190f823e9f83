// What lies between the products of an encoder or a vision tower. Their products are so narrow that a pass over the
// activations costs as much, so each kernel here does the work of several ops.

#include "heads.cuh"
#include "product.cuh"

namespace encoders {

// A product whose input first goes through an activation, or else through a layer norm.
struct Prelude {
    Product product;
    const float *gain, *bias;  // The bias may be missing.
    float* normed;             // If given, it gets the norm's result too.
    Activation activation;
    float epsilon;
};

// A thread's share of a token: four fours, which lie beside its neighbours'.
struct Fours {
    float x[16] = {};

    DEVICE static u32 column(int i) { return 4 * (i / 4 * blockDim.x + threadIdx.x); }

    // Zeros stand for all that is missing.
    DEVICE Fours(const float* row, u32 cols) {
        UNROLL for (int i = 0; i < 16; i += 4) {
            float4 four = row && column(i) < cols ? *(const float4*)(row + column(i)) : float4{};
            x[i] = four.x, x[i + 1] = four.y, x[i + 2] = four.z, x[i + 3] = four.w;
        }
    }

    DEVICE void normalize(const Prelude& p, u32 cols) {
        Fours gain(p.gain, cols), bias(p.bias, cols);
        float sum = 0, squares = 0;
        UNROLL for (float value : x) sum += value;
        float mean = over_block<Sum>(sum) / cols;
        UNROLL for (int i = 0; i < 16; i++) x[i] -= column(i) < cols ? mean : 0, squares += x[i] * x[i];
        float factor = rsqrtf(over_block<Sum>(squares) / cols + p.epsilon);
        UNROLL for (int i = 0; i < 16; i++) x[i] = x[i] * factor * gain.x[i] + bias.x[i];
        UNROLL for (int i = 0; i < 16; i += 4) {
            if (p.normed && column(i) < cols)
                *(float4*)(p.normed + u64(blockIdx.x) * cols + column(i)) = {x[i], x[i + 1], x[i + 2], x[i + 3]};
        }
    }

    // As `Inputs::store` lays them out, and keeps what that rounding has left out. Two neighbours swap a pair, so that
    // each has eight bytes of one piece.
    DEVICE void store(const Product& p, u8* plane) {
        u32 odd = threadIdx.x % 2;
        UNROLL for (int i = 0; i < 16; i += 4) {
            u32 first = pack(x[i], x[i + 1]), second = pack(x[i + 2], x[i + 3]), col = column(i);
            u32 swapped = __shfl_xor_sync(ALL_LANES, odd ? first : second, 1);
            uint2* row = (uint2*)(plane + (u64(col / SLAB_COLS) * p.padded_tokens + blockIdx.x) * TOKEN_BYTES);
            u32 piece = (col / 16 % 4 * 2 + odd) ^ blockIdx.x % 8;
            if (col / SLAB_COLS * SLAB_COLS < p.cols)
                row[2 * piece + col / 8 % 2] = {odd ? swapped : first, odd ? second : swapped};
            x[i] -= unpack(first).x, x[i + 1] -= unpack(first).y;
            x[i + 2] -= unpack(second).x, x[i + 3] -= unpack(second).y;
        }
    }
};

// As `prepare_tokens`. The columns are whole fours, and the block has a thread for each 16 of their slabs.
KERNEL __launch_bounds__(512) prepare_after(PARAMETERS Prelude p) {
    begin();
    Fours token(p.product.source(blockIdx.x).values, p.product.cols);
    if (p.activation == GELU_ERF) {
        UNROLL for (float& x : token.x) x = gelu_erf(x);
    } else if (p.activation == GELU_TANH) {
        UNROLL for (float& x : token.x) x = gelu_tanh(x);
    } else if (p.activation != NO_ACTIVATION) {
        UNROLL for (float& x : token.x) x = activate(p.activation, x);
    } else {
        token.normalize(p, p.product.cols);
    }
    float largest = 0;
    UNROLL for (float x : token.x) largest = fmaxf(largest, fabsf(x));
    Range range(over_block<Most>(largest));
    UNROLL for (float& x : token.x) x *= range.to_half;
    token.store(p.product, p.product.halves);
    if (p.product.remainders) token.store(p.product, p.product.remainders);
    if (threadIdx.x == 0) p.product.token_scales[blockIdx.x] = range.from_half;
}

struct Rows {
    Attention attention;
    u32 padded_head;
    u32 is_given;  // Whether the angles have a row for each token, and do not go by position.
};

// As `store_heads` without a cache, a block for each row. Heads have no norm, and they and the halves that rope pairs
// are whole fours.
KERNEL store_rows(PARAMETERS Rows rows) {
    const Attention& p = rows.attention;
    u32 row = blockIdx.x, fours = rows.padded_head / 4;
    u32 position = rows.is_given ? row : p.step->row(row).rope_position;
    begin();
    for (u32 at = threadIdx.x; at < (p.heads + 2 * p.kv_heads) * fours; at += blockDim.x) {
        u32 head = at / fours, col = at % fours * 4;
        Role role = head < p.heads ? QUERY : head < p.heads + p.kv_heads ? KEY : VALUE;
        head -= role == QUERY ? 0 : role == KEY ? p.heads : p.heads + p.kv_heads;
        const float* values = p.head(role, row, head);
        float4 x = col < p.head_dim ? *(const float4*)(values + col) : float4{};
        const Transform& turn = p.transforms[QUERY];
        if (role != VALUE && col < turn.rotary_dim) {
            u32 pairs = turn.rotary_dim / 2, pair = col < pairs ? col : col - pairs;
            const float* angles = turn.angles + u64(position) * turn.rotary_dim + pair;
            float4 other = *(const float4*)(values + (col < pairs ? col + pairs : pair));
            float4 cos = *(const float4*)angles, sin = *(const float4*)(angles + pairs);
            float sign = col < pairs ? -1 : 1;
            x = {x.x * cos.x + sign * other.x * sin.x, x.y * cos.y + sign * other.y * sin.y,
                 x.z * cos.z + sign * other.z * sin.z, x.w * cos.w + sign * other.w * sin.w};
        }
        u64 page = (u64(row / PAGE_TOKENS) * p.kv_heads + head) * 2 + (role == VALUE);
        u16* own = role == QUERY ? p.queries + (u64(row) * p.heads + head) * rows.padded_head
                                 : p.cache + (page * PAGE_TOKENS + row % PAGE_TOKENS) * rows.padded_head;
        *(uint2*)(own + col) = {pack(x.x, x.y), pack(x.z, x.w)};
    }
}

}  // namespace encoders

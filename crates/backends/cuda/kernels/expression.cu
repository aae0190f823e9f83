// Expressions, column by column, and their sums over runs of columns.
//
// A thread interprets a short program for N neighbouring columns, on a stack that is only ever shifted and so stays in
// registers. It finds its columns before it waits, and starts its first loads together, so that one token costs a single
// trip to memory. With many rows a block keeps its columns and walks down.

#include "activations.cuh"
#include "reduce.cuh"
#include "step.cuh"

namespace expression {

constexpr u32 MOST_READS = 32, MOST_INSTRUCTIONS = 64;

// Column c takes the value number c / repeat % period. Four columns take four aligned neighbours, or else one value.
struct Read {
    const float* values;
    u32 stride, repeat, period, padding;  // A table has a stride of 0.

    DEVICE u32 offset(u32 col) const {
        if (repeat > 1) col /= repeat;
        return col < period ? col : col % period;
    }

    DEVICE const float* at(u32 row, u32 offset) const { return values + u64(row) * stride + offset; }

    // A value that the columns share goes only to the first.
    template <int N> DEVICE void load(u32 row, u32 offset, float (&x)[N]) const {
        if constexpr (N == 4) {
            if (repeat == 1) {
                float4 four = *(const float4*)at(row, offset);
                x[0] = four.x, x[1] = four.y, x[2] = four.z, x[3] = four.w;
                return;
            }
        }
        x[0] = *at(row, offset);
    }
};

// The sources below CONSTANT are reads. TOP leaves the stack as it is, and POP takes its value off. The last two are
// the results of `norm_columns`' first and second expressions.
enum Source : u8 { CONSTANT = MOST_READS, POSITION, TOP, POP, MAPPED, SUMMED };
// The activations come before these.
enum Function : u8 { SIGMOID = TANH + 1, EXP, LOG, RECIPROCAL, INVERSE_ROOT, SIGNED_ROOT };
enum Join : u8 { PUSH, REPLACE, ADD, MULTIPLY, MIN, MAX };

// Joins function(source × factor + offset) to the top of the stack.
struct Instruction {
    Source source;
    Function function;
    Join join;
    u8 is_shared;  // Whether neighbouring columns read one value.
    float factor, offset;
};

struct Program {
    const Step* step;
    float *output, *mapped;  // The second gets the first result of `norm_columns`.
    u32 rows, width;    // Of the output.
    u32 run, run_warps;  // Of a sum: its columns, and the warps that share them, which are one or all.
    u32 read_count, ends[3];  // The instruction after each expression.
    Read reads[MOST_READS];
    Instruction instructions[MOST_INSTRUCTIONS];
};

__device__ __noinline__ float rare_function(Function function, float x) {
    if (function == EXP) return expf(x);
    if (function == LOG) return logf(x);
    return function == RECIPROCAL ? 1 / x : copysignf(sqrtf(fabsf(x)), x);
}

#define FOR_COLUMNS UNROLL for (int c = 0; c < N; c++)

template <int N> DEVICE void apply(Function function, float (&x)[N]) {
    if (function == SIGMOID) {
        // Unlike a gate's, this one passes NaN on.
        FOR_COLUMNS x[c] = __fdividef(1, 1 + __expf(-x[c]));
    } else if (function == INVERSE_ROOT) {
        FOR_COLUMNS x[c] = rsqrtf(x[c]);
    } else if (function < SIGMOID) {
        FOR_COLUMNS x[c] = activate(Activation(function), x[c]);
    } else {
        FOR_COLUMNS x[c] = rare_function(function, x[c]);
    }
}

// A thread's N columns. Making them reads nothing that a kernel writes.
template <int N> struct Columns {
    // The reads that have registers, past which they load when they are used, and the values that the stack holds.
    static constexpr u32 EARLY = N == 1 ? 8 : 4, MOST_DEPTH = N == 1 ? 6 : 3;
    u32 first, offsets[EARLY];

    DEVICE Columns(const Program& p, u32 first) : first(first) {
        UNROLL for (u32 i = 0; i < EARLY; i++) {
            offsets[i] = i < p.read_count ? p.reads[i].offset(first) : 0;
            if (i < p.read_count && p.reads[i].stride == 0) prefetch(p.reads[i].at(0, offsets[i]));
        }
    }

    DEVICE void load(const Program& p, u32 row, float (&early)[EARLY][N]) const {
        UNROLL for (u32 i = 0; i < EARLY; i++) {
            if (i < p.read_count) p.reads[i].load(row, offsets[i], early[i]);
            if (N > 1 && i < p.read_count && row + gridDim.y < p.rows) prefetch(p.reads[i].at(row + gridDim.y, offsets[i]));
        }
    }

    // Runs the instructions from `start` to `end`. `other(source, x)` gives the sources that only its kernel has.
    template <class Other>
    DEVICE void run(const Program& p, u32 row, const float (&early)[EARLY][N], u32 start, u32 end, float (&top)[N],
                    Other other) const {
        float below[MOST_DEPTH - 1][N] = {};
        Instruction next = p.instructions[start];
        ROLLED for (u32 at = start + 1; at <= end; at++) {
            Instruction now = next;
            next = p.instructions[at % MOST_INSTRUCTIONS];
            float x[N];
            FOR_COLUMNS x[c] = top[c];
            if (now.source < EARLY) {
                // The compiler would make an index of a plain comparison, and so move the array to memory.
                u32 meant = opaque(1u << now.source);
                UNROLL for (u32 i = 0; i < EARLY; i++) {
                    bool is_meant = meant >> i & 1;
                    FOR_COLUMNS x[c] = is_meant ? early[i][c] : x[c];
                }
            } else if (now.source == POP) {
                FOR_COLUMNS top[c] = below[0][c];
                UNROLL for (u32 i = 1; i < MOST_DEPTH - 1; i++) FOR_COLUMNS below[i - 1][c] = below[i][c];
            } else if (now.source < CONSTANT) {
                p.reads[now.source].load(row, p.reads[now.source].offset(first), x);
            } else if (now.source >= MAPPED) {
                other(now.source, x);
            } else if (now.source != TOP) {
                x[0] = now.source == CONSTANT ? 1 : p.step->row(row).position;
            }
            FOR_COLUMNS x[c] = now.is_shared ? x[0] : x[c];
            FOR_COLUMNS x[c] = x[c] * now.factor + now.offset;
            if (now.function) apply(now.function, x);
            if (now.join == MULTIPLY) {
                FOR_COLUMNS top[c] *= x[c];
            } else if (now.join == ADD) {
                FOR_COLUMNS top[c] += x[c];
            } else if (now.join >= MIN) {
                FOR_COLUMNS top[c] = now.join == MIN ? fminf(top[c], x[c]) : fmaxf(top[c], x[c]);
            } else {
                if (now.join == PUSH) {
                    UNROLL for (u32 i = MOST_DEPTH - 2; i > 0; i--) FOR_COLUMNS below[i][c] = below[i - 1][c];
                    FOR_COLUMNS below[0][c] = top[c];
                }
                FOR_COLUMNS top[c] = x[c];
            }
        }
    }

    DEVICE void evaluate(const Program& p, u32 row, float (&result)[N]) const {
        float early[EARLY][N] = {};
        load(p, row, early);
        run(p, row, early, 0, p.ends[0], result, [](Source, float (&)[N]) {});
    }
};

// The grid is columns × rows.
template <int N> DEVICE void map_columns(const Program& p) {
    admit_next_kernel();
    u32 col = N * (blockIdx.x * blockDim.x + threadIdx.x);
    if (col >= p.width) return;
    Columns<N> columns(p, col);
    await_inputs();
    ROLLED for (u32 row = blockIdx.y; row < p.rows; row += gridDim.y) {
        float x[N] = {}, *own = p.output + u64(row) * p.width + col;
        columns.evaluate(p, row, x);
        if constexpr (N == 4) *(float4*)own = {x[0], x[1], x[2], x[3]};
        else *own = x[0];
    }
}

// The grid is runs × rows.
template <int N> DEVICE void sum_columns(const Program& p) {
    admit_next_kernel();
    u32 team = 32 * p.run_warps, run = (blockIdx.x * blockDim.x + threadIdx.x) / team, own = N * (threadIdx.x % team);
    if (run >= p.width) return;
    Columns<N> columns(p, run * p.run + own);
    await_inputs();
    ROLLED for (u32 row = blockIdx.y; row < p.rows; row += gridDim.y) {
        float sum = 0;
        ROLLED for (u32 col = run * p.run + own; col < (run + 1) * p.run; col += N * team) {
            float x[N] = {};
            if (col != columns.first) columns = Columns<N>(p, col);
            columns.evaluate(p, row, x);
            FOR_COLUMNS sum += x[c];
        }
        sum = p.run_warps == 1 ? over_lanes<Sum>(sum) : over_block<Sum>(sum);
        if (own == 0) p.output[u64(row) * p.width + run] = sum;
    }
}

// A map, which may be missing, a sum, and a map of that sum, as in a norm of each of several streams. The grid is
// runs × rows, with a thread for every four columns, so each result stays in its registers.
KERNEL __launch_bounds__(768, 1) norm_columns(PARAMETERS Program p) {
    constexpr int N = 4;
    admit_next_kernel();
    bool exists = N * threadIdx.x < p.run;
    Columns<N> columns(p, blockIdx.x * p.run + (exists ? N * threadIdx.x : 0));
    await_inputs();
    ROLLED for (u32 row = blockIdx.y; row < p.rows; row += gridDim.y) {
        float early[Columns<N>::EARLY][N] = {}, mapped[N] = {}, summed = 0;
        columns.load(p, row, early);
        ROLLED for (u32 stage = p.ends[0] == 0; stage < 3; stage++) {
            float x[N] = {};
            columns.run(p, row, early, stage ? p.ends[stage - 1] : 0, p.ends[stage], x, [&](Source source, float (&x)[N]) {
                FOR_COLUMNS x[c] = source == MAPPED ? mapped[c] : summed;
            });
            if (stage == 1) {
                summed = over_block<Sum>(exists ? (x[0] + x[1]) + (x[2] + x[3]) : 0);
                continue;
            }
            FOR_COLUMNS mapped[c] = x[c];
            float* own = (stage ? p.output : p.mapped) + u64(row) * p.width + columns.first;
            if (exists) *(float4*)own = {x[0], x[1], x[2], x[3]};
        }
    }
}

#undef FOR_COLUMNS

KERNEL __launch_bounds__(256, 4) map_columns_1(PARAMETERS Program p) { map_columns<1>(p); }
KERNEL __launch_bounds__(256, 3) map_columns_4(PARAMETERS Program p) { map_columns<4>(p); }
KERNEL __launch_bounds__(512, 2) sum_columns_1(PARAMETERS Program p) { sum_columns<1>(p); }
KERNEL __launch_bounds__(512, 1) sum_columns_4(PARAMETERS Program p) { sum_columns<4>(p); }

}  // namespace expression

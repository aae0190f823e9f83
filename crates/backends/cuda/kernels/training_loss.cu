// Cross-entropy, a slab of the vocabulary at a time. A block takes a row.
//
// The running softmax leaves out the target, whose share is added at the end in F32. So the gradient of a token
// that is almost certain is not the difference of two rounded numbers.

#include "training.cuh"

// Of a row, over the slabs so far. `total` counts in units of exp(highest).
struct Running {
    float highest, total, of_target, unused;
};

struct Soften {
    Matrix logits, weights;
    const u32* targets;
    const Running* before;  // None in the first slab.
    Running* after;
    float* fades;  // What sums of earlier weights must be multiplied by.
    u32 first, count;
};

KERNEL __launch_bounds__(1024) train_soften(PARAMETERS Soften p) {
    begin();
    constexpr float LOWEST = -1e30f;
    u32 row = blockIdx.x, target = p.targets[row] - p.first;
    Running old = p.before ? p.before[row] : Running{LOWEST, 0, 0, 0};
    auto others = [&](u32 col) {
        Eight x = p.logits.load(row, col);
        return Eight::each([&](int i) { return col + i < p.count && col + i != target ? x[i] : -infinity(); });
    };
    float highest = old.highest, total = 0;
    for_columns(p.logits.cols, [&](u32 col) { highest = fmaxf(highest, others(col).folded<Most>()); });
    highest = over_block<Most>(highest, LOWEST);
    auto weights = [&](u32 col) {
        Eight x = others(col);
        return Eight::each([&](int i) { return __expf(x[i] - highest); });
    };
    for_columns(p.logits.cols, [&](u32 col) { total += weights(col).folded<Sum>(); });
    total = over_block<Sum>(total);
    if (threadIdx.x == 0) {
        float fade = p.fades[row] = __expf(old.highest - highest);
        float of_target = target < p.count ? p.logits.one(row, target) : old.of_target;
        p.after[row] = {highest, old.total * fade + total, of_target, 0};
    }
    if (p.weights.values) p.weights.write(row, weights);
}

struct Conclude {
    Matrix sums, wanted, gradient;  // The weighted sum of the other tokens' rows, and the target's row.
    const Running* running;
    float* losses;
};

KERNEL __launch_bounds__(1024) train_conclude(PARAMETERS Conclude p) {
    begin();
    u32 row = blockIdx.x;
    Running all = p.running[row];
    float highest = fmaxf(all.highest, all.of_target), fade = expf(all.highest - highest);
    float total = all.total * fade + expf(all.of_target - highest);
    if (threadIdx.x == 0) p.losses[row] = highest - all.of_target + logf(total);
    if (!p.gradient.values) return;
    p.gradient.write(row, [&](u32 col) {
        Eight sum = p.sums.load(row, col), wanted = p.wanted.load(row, col);
        return Eight::each([&](int i) { return (sum[i] - all.total * wanted[i]) * (fade / total); });
    });
}

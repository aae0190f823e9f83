// The ops of fine-tuning that work row by row, and their derivatives. A block takes a row.

#include "activations.cuh"
#include "training.cuh"

struct Halve {
    Matrix input, output;
};

KERNEL __launch_bounds__(1024) train_halve(PARAMETERS Halve p) {
    begin();
    p.output.write(blockIdx.x, [&](u32 col) { return p.input.load(blockIdx.x, col); });
}

// A block takes a run as long as the gain, which is a row of the output.
struct TrainNorm {
    Matrix input, gradient, addend, output;
    const float *gain, *bias;
    u32 centred;
    float epsilon;

    DEVICE Eight load(const Matrix& from, u32 col) const {
        u32 runs = input.cols / output.cols;
        return from.load(blockIdx.x / runs, blockIdx.x % runs * output.cols + col);
    }

    template <class Make> DEVICE float mean_of(Make make) const {
        float sum = 0;
        for_columns(output.cols, [&](u32 col) { sum += make(col).template folded<Sum>(); });
        return over_block<Sum>(sum) / output.cols;
    }
};

// The run, normalized.
struct UnitRun {
    const TrainNorm& p;
    float mean = 0, factor = 1;

    DEVICE UnitRun(const TrainNorm& p) : p(p) {
        if (p.centred) mean = p.mean_of(*this);
        float variance = p.mean_of([&](u32 col) {
            Eight x = (*this)(col);
            return Eight::each([&](int i) { return x[i] * x[i]; });
        });
        factor = rsqrtf(variance + p.epsilon);
    }

    DEVICE Eight operator()(u32 col) const {
        Eight x = p.load(p.input, col);
        return Eight::each([&](int i) { return (x[i] - mean) * factor; });
    }
};

KERNEL __launch_bounds__(1024) train_norm(PARAMETERS TrainNorm p) {
    begin();
    UnitRun unit(p);
    p.output.write(blockIdx.x, [&](u32 col) {
        Eight x = unit(col), gain = Eight::of(p.gain + col), bias = p.bias ? Eight::of(p.bias + col) : Eight{};
        return Eight::each([&](int i) { return x[i] * gain[i] + bias[i]; });
    });
}

KERNEL __launch_bounds__(1024) train_norm_back(PARAMETERS TrainNorm p) {
    begin();
    UnitRun unit(p);
    auto gained = [&](u32 col) {
        Eight gradient = p.load(p.gradient, col), gain = Eight::of(p.gain + col);
        return Eight::each([&](int i) { return gradient[i] * gain[i]; });
    };
    float mean = p.centred ? p.mean_of(gained) : 0;
    float along = p.mean_of([&](u32 col) {
        Eight gradient = gained(col), x = unit(col);
        return Eight::each([&](int i) { return gradient[i] * x[i]; });
    });
    for_columns(p.output.cols, [&](u32 col) {
        Eight gradient = gained(col), x = unit(col), addend = p.addend.values ? p.load(p.addend, col) : Eight{};
        auto value = [&](int i) { return (gradient[i] - mean - x[i] * along) * unit.factor + addend[i]; };
        p.output.store_floats(blockIdx.x, col, Eight::each(value));
    });
}

struct TrainRope {
    Matrix input, angles, output;
    u32 head_dim, adjacent;
    float direction;
};

KERNEL __launch_bounds__(1024) train_rope(PARAMETERS TrainRope p) {
    begin();
    u32 row = blockIdx.x, half = p.angles.cols / 2;
    p.output.write(row, [&](u32 col) {
        Eight own = p.input.load(row, col);
        u32 first = col % p.head_dim;
        if (!p.adjacent && half % 8 == 0 && first < 2 * half) {
            bool leads = first < half;
            Eight other = p.input.load(row, leads ? col + half : col - half);
            Eight cos = p.angles.load(row, first % half), sin = p.angles.load(row, half + first % half);
            float sign = leads ? -p.direction : p.direction;
            return Eight::each([&](int i) { return own[i] * cos[i] + sign * other[i] * sin[i]; });
        }
        return Eight::each([&](int i) {
            u32 at = first + i;
            if (at >= 2 * half) return own[i];
            bool leads = p.adjacent ? i % 2 == 0 : at < half;
            u32 pair = p.adjacent ? at / 2 : leads ? at : at - half;
            float other = p.adjacent ? own[i ^ 1] : p.input.one(row, leads ? col + i + half : col + i - half);
            float sign = leads ? -p.direction : p.direction;
            return own[i] * p.angles.one(row, pair) + sign * other * p.angles.one(row, half + pair);
        });
    });
}

// activation(gate) × up, where there may be no `up`.
struct TrainGate {
    Matrix gate, up, gradient, outputs[2];
    Activation activation;

    DEVICE Eight factor(u32 col) const {
        return up.values ? up.load(blockIdx.x, col) : Eight::each([](int) { return 1.0f; });
    }

    DEVICE Eight activated_times(const Eight& factor, u32 col) const {
        Eight x = gate.load(blockIdx.x, col);
        return Eight::each([&](int i) { return activate(activation, x[i]) * factor[i]; });
    }
};

KERNEL __launch_bounds__(1024) train_gate(PARAMETERS TrainGate p) {
    begin();
    p.outputs[0].write(blockIdx.x, [&](u32 col) { return p.activated_times(p.factor(col), col); });
}

KERNEL __launch_bounds__(1024) train_gate_back(PARAMETERS TrainGate p) {
    begin();
    u32 row = blockIdx.x;
    p.outputs[0].write(row, [&](u32 col) {
        Eight x = p.gate.load(row, col), factor = p.factor(col), gradient = p.gradient.load(row, col);
        return Eight::each([&](int i) { return activation_derivative(p.activation, x[i]) * factor[i] * gradient[i]; });
    });
    if (p.up.values) p.outputs[1].write(row, [&](u32 col) { return p.activated_times(p.gradient.load(row, col), col); });
}

// Functions of one value.
#pragma once

#include "base.cuh"

enum Activation : u32 { NO_ACTIVATION, SILU, GELU_TANH, GELU_ERF, TANH };

__device__ __noinline__ float other_activation(Activation activation, float x) {
    if (activation == GELU_TANH) return x / (1 + expf(-1.5957691216f * (x + 0.044715f * x * x * x)));
    return activation == GELU_ERF ? 0.5f * x * erfcf(-0.70710678119f * x) : tanhf(x);
}

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(fminf(-x, 80))); }

DEVICE float activate(Activation activation, float x) {
    return activation == SILU ? __fdividef(x, 1 + __expf(fminf(-x, 80))) : other_activation(activation, x);
}

// The derivative of an activation that is x times a gate.
DEVICE float activation_derivative(Activation activation, float x) {
    if (activation == GELU_ERF) return 0.5f * erfcf(-0.70710678119f * x) + 0.3989422804f * x * __expf(-0.5f * x * x);
    // The gate is the logistic function of something, which rises by `rate` times x.
    float line = activation == SILU ? x : 1.5957691216f * x, cubic = activation == SILU ? 0 : 0.044715f * x * x;
    float gate = __fdividef(1, 1 + __expf(fminf(-line * (1 + cubic), 80))), rate = line * (1 + 3 * cubic);
    return gate * (1 + rate * (1 - gate));
}

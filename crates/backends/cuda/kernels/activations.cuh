// Functions of one value.
#pragma once

#include "base.cuh"

enum Activation : u32 { NO_ACTIVATION, SILU, GELU_TANH, GELU_ERF, TANH };

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(fminf(-x, 80))); }

DEVICE float gelu_tanh(float x) { return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x)); }

// The normal distribution's tail by Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8 of it.
DEVICE float gelu_erf(float x) {
    float t = __fdividef(1, 1 + 0.2316419f * fminf(fabsf(x), 100));
    float series = t * (0.31938153f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
    float tail = 0.3989422804f * __expf(-0.5f * x * x) * series;
    return x * (x < 0 ? tail : 1 - tail);
}

__device__ __noinline__ float other_activation(Activation activation, float x) {
    return activation == GELU_TANH ? gelu_tanh(x) : activation == GELU_ERF ? gelu_erf(x) : tanhf(x);
}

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

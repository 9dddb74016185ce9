// Each activation function and its derivative. cpu_functions.py is the twin.
#pragma once
#include "vectors.cuh"

// In the order of FUNCTIONS in reference.py.
enum Function { RELU, LEAKY_RELU, GELU, GELU_TANH, SILU, TANH, SIGMOID, MISH };

// A factor that rises from 0 to 1, and its derivative.
struct Gate { float value, slope; };

// Within 2 units in the last place for the divisors here, at a fifth of a division's instructions.
INLINE float reciprocal(float x) { return __fdividef(1.f, x); }

// With e^-|x|, nothing overflows and neither tail cancels.
INLINE Gate sigmoid_gate(float x) {
    const float e = expf(-fabsf(x)), upper = reciprocal(1.f + e), lower = e * upper;
    return {x < 0.f ? lower : upper, lower * upper};
}

// Phi(-|x|) is e^(-x^2/2) times a polynomial in t, fitted to a relative error of 7e-8. Unlike
// erff, it is accurate in the tail and shares its exponential with the derivative.
INLINE Gate gelu_gate(float x) {
    constexpr float HALF_LOG2_E = 0.72134752f, PEAK_DENSITY = 0.39894228f;
    const float t = reciprocal(1.f + 0.25f * fabsf(x));
    float p = -0.19303063f + t * (0.28511643f + t * (-0.1475408f + t * 0.02464987f));
    p = 0.102732256f + t * (0.036808155f + t * (0.19281329f + t * p));
    p = 0.09978866f + t * (0.09866272f + t * p);
    const float bell = exp2f(-HALF_LOG2_E * x * x), tail = t * p * bell;
    return {x < 0.f ? tail : 1.f - tail, PEAK_DENSITY * bell};
}

INLINE Gate gelu_tanh_gate(float x) {
    constexpr float LINEAR = 1.59576912f, CUBIC = 0.044715f * LINEAR;  // LINEAR is 2 sqrt(2/pi).
    const Gate gate = sigmoid_gate(x * (LINEAR + CUBIC * (x * x)));
    return {gate.value, gate.slope * (LINEAR + 3.f * CUBIC * (x * x))};
}

// tanh(ln(1 + e)) = n / (n + 2), with n = e (e + 2).
INLINE Gate mish_gate(float x) {
    const float e = expf(at_most(x, 20.f)), n = e * (e + 2.f), r = reciprocal(n + 2.f);
    return {x > 10.f ? 1.f : n * r, 4.f * (e * r) * ((e + 1.f) * r)};
}

template <int N> struct Activated { Vec<N> value, gradient; };

// f(x) and grad f'(x); what the caller leaves unused is not compiled. All threads take the same
// branch, once for a whole pack, so one kernel serves every function at almost no cost.
template <int N>
INLINE Activated<N> value_and_gradient(int function, float negative_slope, Vec<N> xs,
                                       Vec<N> grads) {
    const auto each = [&](auto f) {
        Activated<N> result;
        UNROLL for (int i = 0; i < N; ++i) {
            const Vec<2> both = f(xs[i], grads[i]);
            result.value[i] = both[0], result.gradient[i] = both[1];
        }
        return result;
    };
    const auto gated = [&](auto gate_of) {
        return each([&](float x, float grad) {
            // Past FLAT a gate is exactly 0 or 1 and its slope 0, which infinity must not meet.
            constexpr float FLAT = 128.f;
            x = at_least(x, -FLAT);
            const float near = at_most(x, FLAT);
            const Gate gate = gate_of(near);
            return vec(x * gate.value, grad * (gate.value + near * gate.slope));
        });
    };
    switch (function) {
    case RELU:
        return each([](float x, float grad) { return x <= 0.f ? vec(0.f, 0.f) : vec(x, grad); });
    case LEAKY_RELU:
        return each([&](float x, float grad) {
            const float slope = x > 0.f ? 1.f : negative_slope;
            return vec(slope * (negative_slope == 0.f ? at_least(x, 0.f) : x), slope * grad);
        });
    case TANH:
        return each([](float x, float grad) {
            return vec(tanhf(x), grad * (4.f * sigmoid_gate(2.f * x).slope));
        });
    case SIGMOID:
        return each([](float x, float grad) {
            const Gate gate = sigmoid_gate(x);
            return vec(gate.value, grad * gate.slope);
        });
    case GELU: return gated([](float x) { return gelu_gate(x); });
    case GELU_TANH: return gated([](float x) { return gelu_tanh_gate(x); });
    case SILU: return gated([](float x) { return sigmoid_gate(x); });
    default: return gated([](float x) { return mish_gate(x); });
    }
}

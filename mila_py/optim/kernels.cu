// AdamW over all parameters at once. See reference.py for the formulas.
#include "reductions.cuh"
#include "table.cuh"

template <int N> INLINE Vec<N> zeros_at(At<N>) { return 0.f; }

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
zero_gradients(const Table* __restrict__ table) {
    for_each_piece(table, table->all_rows, [](const TableRow& row, Piece piece) {
        piece.each([&](auto at) { at.store(row.grad, zeros_at(at)); });
    });
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
gradient_norm(const Table* __restrict__ table, float* partials, unsigned* ticket, float* norm) {
    Vec<1> squares = 0.f;
    for_each_piece(table, table->trainable_rows, [&](const TableRow& row, Piece piece) {
        piece.each([&](auto at) {
            const auto grad = at.load(row.grad);
            squares[0] += dot(grad, grad);
        });
    });
    if (grid_sum(squares, partials, ticket)) *norm = sqrtf(squares[0]);
}

// What one step does to one parameter, with the bias corrections folded in.
struct Update {
    float clip, first_rate, second_rate, step_size, root_correction, epsilon, shrink;
};

template <class T> INLINE void update_piece(const TableRow& row, Piece piece, Update u) {
    T* const values = static_cast<T*>(row.value);
    piece.each([&](auto at) {
        const auto grad = at.load(row.grad) * u.clip;
        auto m = at.load(row.first_moment), v = at.load(row.second_moment), w = at.load(values);
        if constexpr (sizeof(T) == 2) {
            const auto current = [](float value, float master) {
                return widen(narrow<T>(master)) == value ? master : value;
            };
            w = map(current, w, at.load(row.master));
        }
        m = (m - u.first_rate * m) + u.first_rate * grad;
        v = (v - u.second_rate * v) + u.second_rate * grad * grad;
        const auto root = map([](float x) { return sqrtf(x); }, v);
        w -= u.shrink * w + u.step_size * (m / (root * u.root_correction + u.epsilon));
        at.store(row.first_moment, m);
        at.store(row.second_moment, v);
        at.store(values, w);
        if constexpr (sizeof(T) == 2) at.store(row.master, w);
    });
}

// Every block reads the step counts, so it is the last to finish that advances them.
INLINE void count_step(const Table* table, unsigned* ticket) {
    __shared__ bool is_last;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicInc(ticket, gridDim.x - 1) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();
    if (!is_last) return;
    for (int i = threadIdx.x; i < table->trainable_rows; i += TILE_THREADS)
        ++*table->rows()[i].step;
}

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
adamw_update(const Table* __restrict__ table, unsigned* ticket,
             const float* __restrict__ learning_rate, const float* __restrict__ grad_norm,
             float first_rate, float second_rate, float log_beta1, float log_beta2, float epsilon,
             float weight_decay, float max_grad_norm) {
    const float rate = *learning_rate;
    const float clip = grad_norm ? at_most(max_grad_norm / (*grad_norm + 1e-6f), 1.f) : 1.f;
    for_each_piece(table, table->trainable_rows, [&](const TableRow& row, Piece piece) {
        const float step = *row.step + 1.f;
        const Update update{clip, first_rate, second_rate, rate / -expm1f(step * log_beta1),
                            1.f / sqrtf(-expm1f(step * log_beta2)), epsilon,
                            row.decays ? rate * weight_decay : 0.f};
        if (row.dtype == AS_FP32) update_piece<float>(row, piece, update);
        else if (row.dtype == AS_FP16) update_piece<fp16>(row, piece, update);
        else update_piece<bf16>(row, piece, update);
    });
    count_step(table, ticket);
}

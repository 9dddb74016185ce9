// The softmax between attention's products, on a tile of [units, queries, keys] scores.
// A warp serves one query, and reads its row a second time from cache. In FP32 the results take
// the place of the scores.
#include "call.cuh"

template <int N> struct Query {
    i64 number;    // Among all of the call's queries.
    i64 row;       // Its first pack in the tile.
    int packs;
    int first, stop;  // The columns that it sees: none if it is padding.

    INLINE Query(const Call& call, int unit, int first_query, int queries, int first_key, int keys) {
        const int group = call.heads / call.kv_heads, query = blockIdx.x * WARPS + threadIdx.y;
        const Place place = call.place(unit / call.kv_heads);
        const int token = (first_query + query) / group, own = token + place.shift;
        number = i64(unit) * call.tokens * group + first_query + query;
        packs = keys / N;
        row = (i64(blockIdx.y) * queries + query) * packs;
        first = max(0, own - call.back) - first_key;
        stop = min(place.shift + place.length, own + call.ahead + 1) - first_key;
        if (token >= place.length) first = stop = 0;
    }

    INLINE bool is_padding() const { return first == stop; }
    INLINE i64 at(int pack) const { return (row + pack) * N; }

    // A pack of the row, with `blank` in place of what the query does not see.
    INLINE Vec<N> seen(const float* tile, int pack, float blank) const {
        if ((pack + 1) * N <= first || pack * N >= stop) return blank;
        Vec<N> value = load<N>(tile + at(pack));
        UNROLL for (int i = 0; i < N; ++i)
            if (pack * N + i < first || pack * N + i >= stop) value[i] = blank;
        return value;
    }

    INLINE Vec<N> weights(const float* scores, int pack, float largest) const {
        return map([=](float s) { return __expf(s - largest); }, seen(scores, pack, -infinity()));
    }
};

// The weights are left undivided, so that in a long row they stay within FP16's range.
// variants: T
template <class T>
__global__ void __launch_bounds__(THREADS, 8)
attention_softmax(int tokens, int heads, int kv_heads, int head_dim, int width, int back, int ahead,
                  int capacity, const int* lengths, const int* positions, int first_unit,
                  int first_query, int queries, int first_key, int keys, const float* scores, T* p,
                  float* statistics) {
    constexpr int N = PACK<T, true>;
    if (blockIdx.x * WARPS + threadIdx.y >= queries) return;
    const Query<N> query(THIS_CALL, first_unit + blockIdx.y, first_query, queries, first_key, keys);
    Vec<1> largest = LOWEST, total = 0.f;
    for (int pack = threadIdx.x; pack < query.packs; pack += WARP) {
        const Vec<N> value = query.seen(scores, pack, LOWEST);
        UNROLL for (int i = 0; i < N; ++i) largest[0] = fmaxf(largest[0], value[i]);
    }
    largest = across_warp(largest, Larger());
    for (int pack = threadIdx.x; pack < query.packs; pack += WARP) {
        const Vec<N> value = query.weights(scores, pack, largest[0]);
        total += sum(value);
        store(p + query.at(pack), value);
    }
    total = across_warp(total, Add());
    if (threadIdx.x == 0) {
        statistics[2 * query.number] = largest[0];
        statistics[2 * query.number + 1] = query.is_padding() ? 0.f : 1.f / total[0];
    }
}

// ds = p · (dp − Σ p · dp). The tile holds whole rows, so that sum needs no cached output.
// variants: T
template <class T>
__global__ void __launch_bounds__(THREADS, 8)
attention_softmax_backward(int tokens, int heads, int kv_heads, int head_dim, int width, int back,
                           int ahead, int capacity, const int* lengths, const int* positions,
                           int first_unit, int first_query, int queries, int first_key, int keys,
                           const float* scores, const float* dp, T* p, T* ds,
                           const float* statistics) {
    constexpr int N = PACK<T, true>;
    if (blockIdx.x * WARPS + threadIdx.y >= queries) return;
    const Query<N> query(THIS_CALL, first_unit + blockIdx.y, first_query, queries, first_key, keys);
    const float largest = statistics[2 * query.number], share = statistics[2 * query.number + 1];
    Vec<1> mean = 0.f;
    for (int pack = threadIdx.x; pack < query.packs; pack += WARP)
        mean = dot(query.weights(scores, pack, largest) * share, query.seen(dp, pack, 0.f), mean[0]);
    mean = across_warp(mean, Add());
    for (int pack = threadIdx.x; pack < query.packs; pack += WARP) {
        const Vec<N> value = query.weights(scores, pack, largest) * share;
        const Vec<N> slope = query.seen(dp, pack, 0.f) - mean[0];
        store(p + query.at(pack), value);
        store(ds + query.at(pack), value * slope);
    }
}

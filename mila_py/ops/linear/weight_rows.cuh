// A row of a weight as few_rows.cu streams it: in groups, which are one 16-byte load each.
// BITS is that of a quantised weight, or 0 for a plain one of type T.
#pragma once
#include "../common/quantization.cuh"

template <class T, int BITS> struct WeightRow {
    using Loaded = Group<BITS>;
    static constexpr int COLUMNS = GROUP<BITS>;  // Of one group.
    static constexpr int IN_FLIGHT = 2;          // The groups of a row that one lane holds.
    QuantizedRow row;

    static INLINE WeightRow of(const void* matrix, unsigned groups, i64 number) {
        return {quantized_row(static_cast<const unsigned*>(matrix), groups, number)};
    }
    INLINE void skip(unsigned groups) { row.skip(groups); }
    INLINE Loaded first_group() const { return row.template first_group<BITS>(); }
};

// The row must be whole groups.
template <class T> struct WeightRow<T, 0> {
    static constexpr int COLUMNS = PACK<T, true>;
    // A group takes so few instructions that only more loads can hide the memory's latency.
    static constexpr int IN_FLIGHT = 4;
    const T* row;

    struct Loaded {
        Pack<T, COLUMNS> pack;

        INLINE float scale() const { return 1.f; }
        INLINE float level(int i) const { return pack.widened()[i]; }
    };

    static INLINE WeightRow of(const void* matrix, unsigned groups, i64 number) {
        return {static_cast<const T*>(matrix) + number * groups * COLUMNS};
    }
    INLINE void skip(unsigned groups) { row += groups * COLUMNS; }
    INLINE Loaded first_group() const {
        Loaded group;
        group.pack.read(row);
        return group;
    }
};

// Copies gradients into a bucket's buffer, or back. See buckets.py for the table.
#include "../optim/table.cuh"

extern "C" __global__ void __launch_bounds__(TILE_THREADS)
move_gradients(const Table* __restrict__ table, bool packing, float scale) {
    for_each_piece(table, table->all_rows, [&](const TableRow& row, Piece piece) {
        float* const place = static_cast<float*>(row.value);
        const float* const source = packing ? row.grad : place;
        float* const target = packing ? place : row.grad;
        piece.each([&](auto at) { at.store(target, at.load(source) * scale); });
    });
}

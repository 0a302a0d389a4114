// The skeleton of every op that reduces each row and then rewrites it; row_op.cuh says what an op
// supplies. Traffic is one read and one write while a row fits on the chip, and two reads beyond.
//
//   packed_rows.cuh  `inner` is 1, the tensors are aligned, and a row is many packs or whole ones.
//   long_rows.cuh    The same, but the rows are very long, and too few to fill the GPU.
//   tiled_rows.cuh   All else: short rows, a middle axis, unaligned views.
#pragma once

#include "kernels/common/long_rows.cuh"
#include "kernels/common/packed_rows.cuh"
#include "kernels/common/tiled_rows.cuh"

namespace kerasops {

// Runs the op on every row and returns the number of blocks that called `end`. Those that stream
// the tensor are at most `max_blocks`. With `scratch`, which has `rows::kPieceBytes`, many blocks
// can share a long row; `output` may then not be `first`.
template <class Op>
int64_t launch_rows(const Args& args, const Op& op, RowShape shape,
                    int64_t max_blocks = rows::kMaxBlocks, void* scratch = nullptr) {
  constexpr int N = kPerPack<typename Op::First>;
  // Under this, a row's unpacked ends and what each thread does once would dominate.
  const int min_ragged_packs = Op::kLightRows || op.reads_along() ? 32 : 100;
  const int max_tiled_bytes = op.reads_along() ? 2 * kPackBytes : rows::kMaxPackedTileRow;
  // For each block of a team. Shorter rows take less time than three launches do.
  constexpr int kLongRowBytes = 256 << 10;
  constexpr int kFillingBlocksPerSM = 4;  // Fewer are one wave, which leaves some SMs short.
  if (shape.rows == 0) return 0;
  const bool aligned = pack_aligned(op.first, op.second, op.output);
  const int64_t row_bytes = int64_t(shape.length) * rows::kElementBytes<Op>;
  const bool packed =
      aligned && shape.inner == 1 &&
      (shape.length % N ? shape.length >= min_ragged_packs * N : row_bytes > max_tiled_bytes);
  if (packed && scratch && row_bytes > kLongRowBytes) {
    const int team = has_clusters(rows::packed_rows<Op>) ? kMaxCluster : 1;
    if (row_bytes > team * kLongRowBytes &&
        shape.rows * team < kFillingBlocksPerSM * multiprocessors()) {
      return rows::launch_long(args, op, shape, scratch);
    }
  }
  return packed ? rows::launch_packed(args, op, shape, max_blocks)
                : rows::launch_tiled(args, op, shape, aligned, max_blocks, scratch);
}

}  // namespace kerasops

// How blocks share a long row: one launch sums its pieces, `merge_pieces` joins the sums, and
// another launch rewrites the pieces.
#pragma once

#include "kernels/common/row_op.cuh"

namespace kerasops::rows {

constexpr int kMaxPieces = 1024;
constexpr int kPieceBytes = 512 << 10;  // For the sums of enough pieces to fill the GPU.

template <class Stats>
struct Pieces {
  int count, length;
  Stats* sums;  // Null if a row is one piece.
  bool merged;  // Whether the sums of each row's first piece are those of the row.
};

// A block for each row, and a thread for each piece. With no output, this is the last step.
template <class Op>
__global__ void __launch_bounds__(kMaxPieces)
    merge_pieces(Op op, RowShape shape, Pieces<typename Op::Stats> pieces) {
  if (op.idle()) return;
  using Stats = typename Op::Stats;
  Stats* const sums = pieces.sums + blockIdx.x * pieces.count;
  const Stats stats =
      merge_in_block<Op>(threadIdx.x < pieces.count ? sums[threadIdx.x] : Stats{}, blockDim.x);
  float total = 0;
  if (threadIdx.x == 0 && op.output) *sums = stats;
  if (threadIdx.x == 0 && !op.output) {
    typename Op::Row row = op.begin(blockIdx.x);
    total = op.finish(row, stats, blockIdx.x, true);
  }
  op.end(total);
}

// The most pieces of each row whose sums have room.
template <class Op>
int64_t most_pieces(RowShape shape) {
  return std::min<int64_t>(kPieceBytes / (shape.rows * sizeof(typename Op::Stats)), kMaxPieces);
}

// `launch_pass(op, pieces)` starts the first or the last launch, and returns its blocks.
template <class Op>
int64_t launch_in_pieces(const Args& args, const Op& op, RowShape shape,
                         Pieces<typename Op::Stats> pieces, auto launch_pass) {
  Op sums_only = op;
  sums_only.output = nullptr;
  launch_pass(sums_only, pieces);
  const int threads = std::max(power_of_two_at_least(pieces.count), kWarp);
  launch(args, merge_pieces<Op>, {shape.rows, threads}, op, shape, pieces);
  pieces.merged = true;
  return op.output ? launch_pass(op, pieces) : shape.rows;
}

}  // namespace kerasops::rows

// The row kernel for a few very long, aligned rows with an `inner` of 1. Many blocks share a row
// (pieces.cuh), and take its packs straight to registers.
#pragma once

#include "kernels/common/pieces.cuh"

namespace kerasops::rows {

// A row's pieces take turns at its stretches, each of which is a round of loads for a block.
template <class Op>
__global__ void __launch_bounds__(kThreads, 4)
    long_rows(Op op, RowShape shape, Pieces<typename Op::Stats> pieces) {
  if (op.idle()) return;
  using T = typename Op::First;
  using U = typename Op::Second;
  constexpr int kDepth = Op::kHasSecond ? 2 : 4;  // 64 bytes in flight for each thread.
  constexpr int N = kPerPack<T>, kStretch = kDepth * kThreads * N,
                kLine = kCacheLineBytes / sizeof(T);
  const int index = blockIdx.x / pieces.count, piece = blockIdx.x % pieces.count;
  const int64_t start = int64_t(index) * shape.length;
  const int head = -start & (kLine - 1), stretches = (shape.length - head) / kStretch;
  typename Op::Row row = op.begin(index);
  op.look(row, [&](int j) { return float(op.first[start + j]); });

  // The last launch goes backwards, since the end may still be cached.
  auto each = [&](auto visit) {
#pragma unroll 1
    for (int turn = piece; turn < stretches; turn += pieces.count) {
      const int at =
          head + (pieces.merged ? stretches - 1 - turn : turn) * kStretch + threadIdx.x * N;
      Pack<T> firsts[kDepth];
      Pack<U, N> seconds[kDepth];
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        const int64_t place = start + at + d * kThreads * N;
        firsts[d] = *reinterpret_cast<const Pack<T>*>(op.first + place);
        if constexpr (Op::kHasSecond)
          seconds[d] = *reinterpret_cast<const Pack<U, N>*>(op.second + place);
      }
#pragma unroll
      for (int d = 0; d < kDepth; ++d) {
        Chunk<N> chunk{at + d * kThreads * N, 1};
        unpack(firsts[d], chunk.x);
        if constexpr (Op::kHasSecond) unpack(seconds[d], chunk.y);
        visit(chunk);
      }
    }
    const int packed = stretches * kStretch;
#pragma unroll 1
    for (int j = piece * kThreads + threadIdx.x; j < shape.length - packed;
         j += pieces.count * kThreads) {
      Chunk<1> edge{j < head ? j : j + packed, 1};
      edge.x[0] = float(op.first[start + edge.first]);
      if constexpr (Op::kHasSecond) edge.y[0] = float(op.second[start + edge.first]);
      visit(edge);
    }
  };

  if (!pieces.merged) {
    typename Op::Stats stats{};
    each([&](const auto& chunk) { op.add(row, stats, chunk); });
    stats = merge_in_block<Op>(stats, kThreads);
    if (threadIdx.x == 0) pieces.sums[blockIdx.x] = stats;
    return;
  }
  const bool leader = piece == 0 && threadIdx.x == 0;
  const float result = op.finish(row, pieces.sums[index * pieces.count], index, leader);
  each([&]<int kCount>(Chunk<kCount>& chunk) {
    op.map(row, chunk);
    if constexpr (kCount == 1) {
      op.output[start + chunk.first] = T(chunk.x[0]);
    } else {
      store_streaming(op.output + start + chunk.first, to_pack<T>(chunk.x));
    }
  });
  op.end(leader ? result : 0);
}

template <class Op>
int64_t launch_long(const Args& args, const Op& op, RowShape shape, void* scratch) {
  using Stats = typename Op::Stats;
  constexpr int kBlocksPerSM = 16;       // Several waves, so that a ragged last one costs little.
  constexpr int kLeastBytes = 64 << 10;  // Repays a block's start and its sums.
  const int count = std::min({kBlocksPerSM * multiprocessors() / shape.rows, most_pieces<Op>(shape),
                              int64_t(shape.length) * kElementBytes<Op> / kLeastBytes});
  auto launch_pass = [&](const Op& op, Pieces<Stats> pieces) {
    launch(args, long_rows<Op>, {shape.rows * count, kThreads}, op, shape, pieces);
    return shape.rows * count;
  };
  return launch_in_pieces(args, op, shape, {.count = count, .sums = static_cast<Stats*>(scratch)},
                          launch_pass);
}

}  // namespace kerasops::rows

// The row kernel for aligned rows with an `inner` of 1, which it takes a pack at a time.
// A team of 1 thread up to a cluster of blocks owns a row.
#pragma once

#include "kernels/common/cluster.cuh"
#include "kernels/common/row_op.cuh"

namespace kerasops::rows {

// Who shares a row in packed_rows.
struct Team {
  int lanes;      // Threads in a block; a power of two.
  int blocks;     // Blocks in a cluster; a power of two.
  int stages;     // 1 or kStages.
  int slots;      // Packs that a thread keeps in shared memory.
  int alignment;  // Packs start at a multiple of this many elements; the rest go one to a thread.
};

// In a row that does not fit, a thread works on one stage of its packs while the others arrive.
constexpr int kStages = 4;

// The packs of one row that a thread has yet to take; its slots hold the first few. `{}` has none.
struct Batch {
  int64_t start;  // Of the row.
  int at, packs;  // The first pack's place in the row, and their number.
};

template <class Op>
__global__ void __launch_bounds__(kThreads, 4) packed_rows(Op op, RowShape shape, Team team) {
  if (op.idle()) return;
  using T = typename Op::First;
  constexpr int N = kPerPack<T>;
  // A thread touches only its own slots, so they need no barrier. They lie a warp apart.
  uint4* const shared = shared_packs();
  const int first_slot = threadIdx.x / kWarp * kWarp * team.slots + threadIdx.x % kWarp;
  auto* firsts = reinterpret_cast<Pack<T>*>(shared) + first_slot;
  auto* seconds =
      reinterpret_cast<Pack<typename Op::Second, N>*>(shared + team.slots * blockDim.x) +
      first_slot;

  const int lane_bits = __ffs(team.lanes) - 1, block_bits = __ffs(team.blocks) - 1;
  const int member =
      (blockIdx.x & (team.blocks - 1)) * team.lanes + (threadIdx.x & (team.lanes - 1));
  const int step = team.lanes * team.blocks * N;
  const int rows_per_block = blockDim.x >> lane_bits, local_row = threadIdx.x >> lane_bits;
  const int64_t row_step = int64_t(gridDim.x >> block_bits) * rows_per_block;

  auto first_batch = [&](int64_t row) -> Batch {
    const int64_t start = row * shape.length;
    const int length = row < shape.rows ? shape.length : 0;
    const int head = min(length, int(-start & (team.alignment - 1)));
    const int packs = uint32_t(length - head) / N - member;
    return {start, head + member * N, -(-packs >> (lane_bits + block_bits))};
  };
  auto moved = [&](Batch batch, int packs) -> Batch {
    return {batch.start, batch.at + packs * step, batch.packs - packs};
  };
  // Hands each pack of `now` to `consume`, and starts to refill each stage from `next`.
  auto sweep = [&](Batch now, auto consume, Batch next) {
#pragma unroll 1
    for (int stage = 1, from = 0; stage <= team.stages; ++stage) {
      const int to = team.stages == 1 ? team.slots : uint32_t(stage * team.slots) / kStages;
      team.stages == 1 ? __pipeline_wait_prior(0) : __pipeline_wait_prior(kStages - 1);
      int at = now.at + from * step;
#pragma unroll 1
      for (int slot = from * kWarp, end = min(to, now.packs) * kWarp; slot < end; slot += kWarp) {
        Chunk<N> chunk{at, 1};
        unpack(firsts[slot], chunk.x);
        if constexpr (Op::kHasSecond) unpack(seconds[slot], chunk.y);
        consume(chunk);
        at += step;
      }
      int64_t source = next.start + next.at + from * step;
#pragma unroll 2
      for (int slot = from * kWarp, end = min(to, next.packs) * kWarp; slot < end; slot += kWarp) {
        start_copy(firsts + slot, op.first + source);
        if constexpr (Op::kHasSecond) start_copy(seconds + slot, op.second + source);
        source += step;
      }
      __pipeline_commit();
      from = to;
    }
  };

  float total = 0;
  int64_t base = int64_t(blockIdx.x >> block_bits) * rows_per_block;
  sweep({}, [](Chunk<N>&) {}, first_batch(base + local_row));
  __shared__ ClusterMail<typename Op::Stats> mail;
  if (team.blocks > 1) mail.open();
  for (int round = 0; base < shape.rows; base += row_step, ++round) {
    const bool real = base + local_row < shape.rows, leader = real && member == 0;
    const int64_t index = real ? base + local_row : base;
    Batch now = first_batch(base + local_row);
    const int head = now.at - member * N;
    Chunk<1> edge{member < head ? member : ((shape.length - head) & -N) + member, 1};
    const bool has_edge = real && edge.first < shape.length;
    if (has_edge) {
      edge.x[0] = float(op.first[now.start + edge.first]);
      if constexpr (Op::kHasSecond) edge.y[0] = float(op.second[now.start + edge.first]);
    }
    typename Op::Row row = op.begin(index);
    op.look(row, [&](int j) { return float(op.first[index * shape.length + j]); });

    typename Op::Stats stats{};
    for (;; now = moved(now, team.slots)) {
      const bool last = now.packs <= team.slots;
      sweep(
          now, [&](Chunk<N>& chunk) { op.add(row, stats, chunk); },
          !last       ? moved(now, team.slots)
          : op.output ? Batch{}
                      : first_batch(base + row_step + local_row));
      if (last) break;
    }
    if (has_edge) op.add(row, stats, edge);
    stats = merge_in_block<Op>(stats, team.lanes);
    if (team.blocks > 1) stats = Op::merge(mail.swap(stats, team.blocks, round), team.blocks);
    const float result = op.finish(row, stats, index, leader);
    if (leader) total += result;
    if (!op.output) continue;

    // Backwards: the last batch is still here, and the one before is likeliest to be cached.
    T* const output = pinned(op.output + now.start);
    for (;; now = moved(now, -team.slots)) {
      const bool last = now.at - head < step;
      sweep(
          now,
          [&](Chunk<N>& chunk) {
            op.map(row, chunk);
            store_streaming(output + chunk.first, to_pack<T>(chunk.x));
          },
          last ? first_batch(base + row_step + local_row) : moved(now, -team.slots));
      if (last) break;
    }
    if (has_edge) {
      op.map(row, edge);
      op.output[now.start + edge.first] = T(edge.x[0]);
    }
  }
  op.end(total);
}

template <class Op>
int64_t launch_packed(const Args& args, const Op& op, RowShape shape, int64_t max_blocks) {
  constexpr int N = kPerPack<typename Op::First>, kSlotBytes = N * kElementBytes<Op>;
  constexpr int kSliceBytes = 64 << 10;  // Three blocks per SM overlap loads with stores.
  // Enough work to outweigh what a thread does once per row.
  constexpr int kThreadBytes = Op::kLightRows ? 128 : 256;
  constexpr int kStreamBytes = 32 << 10;  // For one pass, when nothing has to stay.
  const int packs = ceil_div(shape.length, N);
  const int64_t row_bytes = int64_t(packs) * kSlotBytes;

  Team team{.blocks = 1, .alignment = N};
  // A ragged row needs a thread for each unpacked element. Four lanes fill whole sectors, but
  // stores that start within a cache line need longer runs.
  const bool splits_lines = op.output && packs % kLinePacks;
  const int fewest_lanes =
      shape.length % N ? 2 * N
                       : std::bit_floor(std::clamp<unsigned>(packs / 4, 1, splits_lines ? 16 : 4));
  team.lanes =
      std::clamp(power_of_two_at_least(ceil_div(row_bytes, kThreadBytes)), fewest_lanes, kThreads);
  if (team.lanes >= kCacheLineBytes && shape.length % N)
    team.alignment = kCacheLineBytes / sizeof(*op.first);

  const bool clustered = row_bytes > kStreamBytes && has_clusters(packed_rows<Op>);
  if (clustered) {
    int64_t to_fit = op.output ? ceil_div(row_bytes, kSliceBytes) : 1;
    int64_t to_fill_gpu = std::min(4 * multiprocessors() / shape.rows, row_bytes / kStreamBytes);
    team.blocks = std::min(power_of_two_at_least(std::max(to_fit, to_fill_gpu)), kMaxCluster);
  }
  const int threads = std::max(team.lanes, kThreads / 2);
  int budget = op.output ? max_shared_bytes() / 2 : kStreamBytes;
  // With little of a row on the chip either way, a third block per SM gains more than room does.
  if (!clustered && row_bytes > budget) budget = std::min(budget, kSliceBytes);
  const int max_slots = std::max(budget / (threads * kSlotBytes), 1);
  const int per_thread = std::max(ceil_div(packs, team.lanes * team.blocks), 1);
  team.slots = ceil_div(per_thread, ceil_div(per_thread, max_slots));
  team.stages = per_thread > team.slots ? kStages : 1;

  const int64_t teams = ceil_div(shape.rows, threads / team.lanes);
  const int64_t blocks = std::min(teams, max_blocks / team.blocks) * team.blocks;
  const int shared_bytes = threads * team.slots * kSlotBytes;
  launch(args, packed_rows<Op>, {blocks, threads, shared_bytes, team.blocks}, op, shape, team);
  return blocks;
}

}  // namespace kerasops::rows

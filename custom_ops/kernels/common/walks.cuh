// How a thread takes a row that lies in shared memory through an op, and rewrites it in place.
#pragma once

#include "kernels/common/row_op.cuh"

namespace kerasops::rows {

// Elements in shared memory, `gap` apart. Plain addresses take fewer instructions than pointers.
template <class T>
struct Held {
  __device__ T& operator[](int k) const {
    return *static_cast<T*>(__cvta_shared_to_generic(address + k * gap_bytes));
  }
  __device__ void skip(int count) { address += count * gap_bytes; }

  uint32_t address;
  int gap_bytes;
};

// One thread's share of the held part of a row: `count` elements from `from`, `step` apart.
template <class Op>
struct Walk {
  using T = typename Op::First;
  static constexpr int kChunk = 8;

  __device__ void reduce(const Op& op, const typename Op::Row& row,
                         typename Op::Stats& stats) const {
    Walk(*this).each([&](const auto& chunk, Held<T>) { op.add(row, stats, chunk); });
  }

  __device__ void rewrite(const Op& op, const typename Op::Row& row) const {
    Walk(*this).each([&]<int N>(Chunk<N>& chunk, Held<T> to) {
      op.map(row, chunk);
#pragma unroll
      for (int k = 0; k < N; ++k) to[k] = T(chunk.x[k]);
    });
  }

  // Large chunks share the op's branches; halving covers the rest.
  template <class Visit>
  __device__ void each(Visit visit) {
#pragma unroll 1
    for (int left = count; left >= kChunk; left -= kChunk) take<kChunk>(visit);
    if (count & 4) take<4>(visit);
    if (count & 2) take<2>(visit);
    if (count & 1) take<1>(visit);
  }

  template <int N, class Visit>
  __device__ void take(Visit visit) {
    Chunk<N> chunk{from, step};
#pragma unroll
    for (int k = 0; k < N; ++k) {
      chunk.x[k] = float(firsts[k]);
      if constexpr (Op::kHasSecond) chunk.y[k] = float(seconds[k]);
    }
    visit(chunk, firsts);
    from += N * step, firsts.skip(N), seconds.skip(N);
  }

  Held<T> firsts;
  Held<typename Op::Second> seconds;
  int from, step, count;
};

// A row of whole packs, from pack `turn` round to the one before it.
template <class Op>
struct PackWalk {
  using T = typename Op::First;
  static constexpr int N = kPerPack<T>;

  __device__ explicit PackWalk(const Walk<Op>& walk)
      : firsts{walk.firsts.address, sizeof(Pack<T>)},
        seconds{walk.seconds.address, sizeof(Pack<typename Op::Second, N>)},
        packs(uint32_t(walk.count) / N),
        // Eight threads read at once. Those whose rows start in the same banks start apart.
        turn(threadIdx.x % 8 * min(packs & -packs, 8) / 8) {}

  __device__ void reduce(const Op& op, const typename Op::Row& row,
                         typename Op::Stats& stats) const {
    each([&](const Chunk<N>& chunk, Pack<T>&) { op.add(row, stats, chunk); });
  }

  __device__ void rewrite(const Op& op, const typename Op::Row& row) const {
    each([&](Chunk<N>& chunk, Pack<T>& to) {
      op.map(row, chunk);
      to = to_pack<T>(chunk.x);
    });
  }

  template <class Visit>
  __device__ void each(Visit visit) const {
    int at = turn;
#pragma unroll 1
    do {
      Chunk<N> chunk{at * N, 1};
      unpack(firsts[at], chunk.x);
      if constexpr (Op::kHasSecond) unpack(seconds[at], chunk.y);
      visit(chunk, firsts[at]);
      if (++at == packs) at = 0;
    } while (at != turn);
  }

  Held<Pack<T>> firsts;
  Held<Pack<typename Op::Second, N>> seconds;
  int packs, turn;
};

}  // namespace kerasops::rows

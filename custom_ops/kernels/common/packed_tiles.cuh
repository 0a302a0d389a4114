// Lines that move straight to registers in aligned packs. A thread holds a segment of a few lines.
//
//   Columns  `inner` is a whole number of packs: a thread loads across adjacent lines.
//   Rows     `inner` is 1 and `length` a whole number of segments: it loads along its line.
#pragma once

#include "kernels/common/lines.cuh"

namespace kerasops {

enum class Packed { kColumns, kRows };

template <class T, Packed kPacked>
class PackedTiles {
 public:
  static constexpr bool kStaged = false, kRows = kPacked == Packed::kRows;
  static constexpr int kWidth = kRows ? 1 : kPerPack<T>;
  // Without adjacent lines, a block takes several tiles, for 64 bytes in flight in each thread.
  static constexpr int kTiles = kRows ? 8 / sizeof(T) : 1;
  static constexpr int kLines = kTiles * kWidth;
  static constexpr int kBlocksPerProcessor = 6;
  using Plan = LinePlan;
  using Data = Segment<T, kWidth>;

  static Plan tiled(Plan plan) {
    const int64_t lines = plan.outer * plan.inner / kWidth;
    if (kRows) {
      const int depth = ceil_div(plan.segments, ceil_div(plan.segments, kTileThreads));
      plan.set_tile(depth == plan.segments ? kTileThreads / depth : 1, depth, 1);
    } else {
      constexpr int kNarrowest = 4;                   // 64 bytes of each row, or more.
      constexpr int64_t kThreadsPerProcessor = 1024;  // Few lines go deeper, to fill the GPU.
      const int64_t filling = ceil_div(multiprocessors() * kThreadsPerProcessor, lines);
      const int64_t wanted = std::min(std::max(filling, least_depth(plan)), plan.segments);
      int depth = std::min(power_of_two_at_least(wanted), kTileThreads / kNarrowest);
      // Threads past the end of a line cost as much as the others, so a fifth at most may be.
      while (depth / 2 >= filling && 4 * (-plan.segments & (depth - 1)) > plan.segments) depth /= 2;
      plan.set_tile(1, depth, kTileThreads / depth);
    }
    plan.threads = ceil_div(plan.slabs * plan.depth * plan.width, kWarp) * kWarp;
    plan.blocks = ceil_div(lines, plan.slabs * plan.width * kTiles);
    return plan;
  }

  static __device__ Range slabs_of(const Plan& plan, int block) {
    const int64_t lines = lines_per_block(plan);
    return {divide(block * lines, plan.inner),
            min(divide((block + 1) * lines - 1, plan.inner) + 1, plan.outer)};
  }

  static __device__ Range blocks_of(const Plan& plan, Range slabs) {
    const int64_t lines = lines_per_block(plan);
    return {divide(slabs.begin * plan.inner, lines), divide(slabs.end * plan.inner - 1, lines) + 1};
  }

  __device__ PackedTiles(const Plan& plan, int block) : thread(plan), plan_(plan) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      const int64_t tile = int64_t(block) * kTiles + t;
      if constexpr (kRows) {
        slab_[t] = tile * plan.slabs + thread.slab;
      } else {
        const int64_t line = (tile * plan.width + thread.column) * kWidth;
        slab_[t] = divide(line, plan.inner), column_ = line - slab_[t] * plan.inner;
      }
    }
  }

  // `turn` counts chunks in the order of the walk.
  __device__ void seek(int turn) {
    const int chunk = plan_.reverse ? plan_.chunks - 1 - turn : turn;
    segment_ = int64_t(chunk) * plan_.depth +
               (plan_.reverse ? plan_.depth - 1 - thread.rank : thread.rank);
    const int64_t left = plan_.length - segment_ * kSegment;
    steps = live_steps(max(min(left, int64_t(kSegment)), int64_t(0)), plan_.reverse);
  }

  __device__ bool exists(int t) const {
    return thread.slab < plan_.slabs && slab_[t] < plan_.outer;
  }
  __device__ unsigned live(int t) const { return exists(t) ? steps : 0; }
  __device__ int64_t slab(int t) const { return slab_[t]; }
  __device__ int64_t segment() const { return segment_; }
  __device__ bool opens() const { return segment_ == (plan_.reverse ? plan_.segments - 1 : 0); }

  // Where step `index` of tile `t`'s first line lies in an (outer, length, inner) array.
  __device__ int64_t place(int t, int64_t length = 1, int64_t index = 0) const {
    return offset(slab_[t] * length + index);
  }

  // The current segment, from any slab of an array whose lines are as long as these.
  template <bool kLastUse = false>
  __device__ void fetch(const T* input, int t, int64_t from_slab, Data& data, T blank) const {
    const T* start = input + offset(from_slab * plan_.length + segment_ * kSegment);
    if constexpr (kRows) {
      data.template load_row<kLastUse>(start, plan_.reverse, live(t), blank);
    } else {
      data.template load<kLastUse>(start, plan_.inner, plan_.reverse, live(t), blank);
    }
  }

  template <bool kLastUse = false>
  __device__ void load(const T* input, Data (&data)[kTiles], T blank) const {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) fetch<kLastUse>(input, t, slab_[t], data[t], blank);
  }

  template <bool kLastUse = false>
  __device__ void store(T* output, const Data (&data)[kTiles]) const {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      T* start = output + place(t, plan_.length, segment_ * kSegment);
      if constexpr (kRows) {
        data[t].template store_row<kLastUse>(start, plan_.reverse, live(t));
      } else {
        data[t].template store<kLastUse>(start, plan_.inner, plan_.reverse, live(t));
      }
    }
  }

  __device__ void add_to(T* output, Data (&data)[kTiles]) const {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
      Data addend;
      fetch(output, t, slab_[t], addend, T());
      data[t].add(addend);
    }
    store<true>(output, data);
  }

  const TileThread thread;
  unsigned steps;

 private:
  // Short walks come nearest a copy. But paired 16-bit sums are bound by instructions: they join
  // fewer segments, and none where a line is short enough for the cache to hold a whole walk.
  static int64_t least_depth(const Plan& plan) {
    if (!plan.paired || !plan.sums || sizeof(T) > 2) return 8;
    return plan.segments > 4 ? 4 : 1;
  }

  static __device__ int lines_per_block(const Plan& plan) {
    return plan.slabs * plan.width * kLines;
  }

  __device__ int64_t offset(int64_t row) const { return kRows ? row : row * plan_.inner + column_; }

  const Plan& plan_;
  int64_t slab_[kTiles], column_, segment_;
};

}  // namespace kerasops

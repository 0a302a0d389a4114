// A region of an (outer, length, inner) array in shared memory, moved as a `Box`.
//
// The box's lines are the whole region, its slabs or its rows. Regions side by side may overlap by
// `kHalo` columns: they then part each row at an aligned place in the overlap, and store no single
// elements there.
#pragma once

#include "kernels/common/box.cuh"
#include "kernels/common/lines.cuh"

namespace kerasops {

constexpr int kHalo = 16;  // A pack of bytes, and whole sectors of anything wider.

struct Region {
  int64_t slab, row, column;
  int slabs, rows, columns;
};

// Where the elements of a region lie in shared memory.
struct StageLayout {
  enum class Lines { kOne, kPerSlab, kPerRow };

  // For up to `rows` of the plan's tiles, in an array whose lines have this `length`.
  template <class T>
  static StageLayout of(const LinePlan& plan, int64_t length, int rows, bool overlap) {
    constexpr int N = kPerPack<T>;
    // Slabs of a multiple of this would start in the same few banks.
    constexpr int kConflicting = 64 / sizeof(T);
    const int slabs = plan.slabs, columns = plan.width, slab = rows * columns;
    StageLayout layout{
        plan.outer * length * plan.inner, length, plan.inner, overlap, slab, columns};
    int lines = 1;
    if (columns < plan.inner) {
      layout.lines = Lines::kPerRow, lines = rows;
      layout.box = BoxLayout::of<T>(columns, plan.inner, true, kHalo / N, kTileThreads);
      layout.row_pitch = layout.box.pitch;
      // Ragged rows move faster on twice the lanes, if they keep most of those busy. Paired passes
      // have no instructions to spare for it.
      const bool widens = overlap && !plan.paired && columns / N > 3 * kLinePacks / 2;
      if (widens && sizeof(T) > 1 && 1 << layout.box.lane_bits == kLinePacks) {
        ++layout.box.lane_bits;
      }
    } else if (slabs > 1 && columns < kWarp && slab % kConflicting == 0) {
      layout.lines = Lines::kPerSlab, lines = slabs;
      layout.box = BoxLayout::of<T>(slab, slab, true, 1, kTileThreads);
      layout.box.pitch = layout.slab_pitch += ceil_div(columns, N) * N;
      // Narrow types are bound by instructions, so each lane takes at least two packs of a slab.
      if (sizeof(T) <= 2 && slab / N < 2 * kLinePacks) --layout.box.lane_bits;
    } else {
      layout.lines = Lines::kOne;
      layout.box = BoxLayout::of_one_line<T>(slabs * slab, kTileThreads);
    }
    layout.words = layout.box.template capacity<T>(lines) * sizeof(T) / sizeof(uint32_t);
    return layout;
  }

  // With room for an input that lags its anchor.
  int bytes() const { return words * sizeof(uint32_t) + kCacheLineBytes; }

  int64_t count, length, inner;  // Of the array.
  bool overlap;
  int slab_pitch, row_pitch;
  Lines lines;
  BoxLayout box;
  int words, offset;  // Its size, and the byte at which it starts in shared memory.
};

template <class T>
__device__ T& in_shared(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// In assembly, since the compiler breaks packs in shared memory up into their elements.
__device__ inline uint4 read_shared_pack(const void* from) {
  uint4 pack;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "r"(shared_address(from))
               : "memory");
  return pack;
}

__device__ inline void write_shared_pack(void* to, uint4 pack) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)), "r"(pack.x),
               "r"(pack.y), "r"(pack.z), "r"(pack.w)
               : "memory");
}

// The whole block must call the methods that move the region, and put barriers around them.
template <class T>
class Stage {
 public:
  // The region takes its alignment from `anchor`, the only array that it may be stored to.
  __device__ Stage(const StageLayout& layout, const Region& region, const T* anchor)
      : layout_(layout),
        box_(box_of(layout, region)),
        shift_(box_.shift(anchor)),
        first_(pinned(shared_address(held() + shift_))),
        left_halo_(layout.overlap && region.column > 0),
        right_halo_(layout.overlap && region.column + region.columns < layout.inner) {}

  __device__ uint32_t line(int slab, int column) const {
    return first_ + (slab * layout_.slab_pitch + column) * int(sizeof(T));
  }

  // An input that is aligned unlike the anchor lands up to a pack late.
  template <bool kLastUse = false>
  __device__ void start_load(const T* input) const {
    box_.fetch<kLastUse>(held() + shift_ + lag(input) - box_.shift(input), input, layout_.count);
  }

  // Waits for every load that the block has started, and moves this one into place.
  __device__ void finish_load(const T* input) const {
    await_copies();
    __syncthreads();
    if (const int late = lag(input)) slide_back(late * sizeof(T));
  }

  template <bool kLastUse = true>
  __device__ void store(T* output) const {
    each_own_line(output, [&](T* to, int begin, int end) {
      box_.share_out(
          held(), to, begin, end - begin,
          [](Pack<T>* pack, T* place) { write_words<kLastUse>(place, read_shared_pack(pack)); },
          [&](int at) { to[at] = held()[at]; });
    });
  }

  __device__ void add_to(T* output) const {
    constexpr int N = kPerPack<T>;
    constexpr int kInFlight = 5;  // All that a lane has of a window's row.
    const int step = box_.lanes() * N;
    each_own_line(output, [&](T* to, int begin, int end) {
#pragma unroll 1
      for (int slot = box_.first_whole_pack<T>(begin); slot + N <= end; slot += kInFlight * step) {
        uint4 addends[kInFlight];
#pragma unroll
        for (int i = 0, at = slot; i < kInFlight; ++i, at += step) {
          if (at + N <= end) addends[i] = *reinterpret_cast<const uint4*>(to + at);
        }
#pragma unroll
        for (int i = 0, at = slot; i < kInFlight; ++i, at += step) {
          if (at + N > end) continue;
          auto sum = reinterpret<Pack<T>>(addends[i]);
          const auto own = reinterpret<Pack<T>>(read_shared_pack(held() + at));
#pragma unroll
          for (int k = 0; k < N; ++k) sum.at[k] += own.at[k];
          store_streaming(to + at, sum);
        }
      }
      box_.each_single<T>(begin, end - begin, [&](int at) { to[at] += held()[at]; });
    });
  }

 private:
  static __device__ Box box_of(const StageLayout& layout, const Region& region) {
    using enum StageLayout::Lines;
    const int64_t start = (region.slab * layout.length + region.row) * layout.inner + region.column;
    const int rows = layout.lines == kPerRow ? 1 : region.rows;
    return {layout.box, start,
            layout.lines == kPerRow    ? region.rows
            : layout.lines == kPerSlab ? region.slabs
                                       : 1,
            pinned((layout.lines == kOne ? region.slabs : 1) * rows * region.columns)};
  }

  __device__ T* held() const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(shared_packs()) + layout_.offset);
  }

  // How many elements further into a pack the input starts than the anchor does.
  __device__ int lag(const T* input) const {
    return (box_.shift(input) - shift_) & (kPerPack<T> - 1);
  }

  // A round reads ahead of what earlier rounds wrote, so it needs only one barrier.
  __device__ void slide_back(int bytes) const {
    constexpr int kAtOnce = 8;
    auto* const to = reinterpret_cast<uint32_t*>(held()) + threadIdx.x;
    const uint32_t* const from = to + bytes / sizeof(uint32_t);
    const int end = layout_.words - threadIdx.x;
#pragma unroll 1
    for (int round = 0; round < layout_.words; round += kAtOnce * kTileThreads) {
      uint32_t words[kAtOnce];
#pragma unroll
      for (int i = 0, at = round; i < kAtOnce; ++i, at += kTileThreads) {
        if (at < end)
          words[i] = sizeof(T) > 2 ? from[at] : __funnelshift_r(from[at], from[at + 1], 8 * bytes);
      }
      __syncthreads();
#pragma unroll
      for (int i = 0, at = round; i < kAtOnce; ++i, at += kTileThreads) {
        if (at < end) to[at] = words[i];
      }
    }
    __syncthreads();
  }

  // `visit` gets the output's address for place 0, and the places between which the line is this
  // region's to store.
  __device__ void each_own_line(T* output, auto visit) const {
    box_.each_line(shift_, [&](int begin, int64_t origin) {
      visit(output + origin, left_halo_ ? (begin + kHalo) & -kHalo : begin,
            (begin + box_.span) & (right_halo_ ? -kHalo : -1));
    });
  }

  const StageLayout& layout_;
  Box box_;
  int shift_;
  uint32_t first_;
  bool left_halo_, right_halo_;
};

}  // namespace kerasops

// Moves equally spaced lines of a tensor to and from shared memory, in packs wherever they start.
//
// A line keeps its offset within a pack, so the distance between lines in shared memory must equal
// that in the tensor, modulo `alignment` packs.
#pragma once

#include "kernels/common/device.cuh"

namespace kerasops {

struct BoxLayout {
  // For lines of up to `span` elements. They are `ragged` unless all start and end on a pack.
  template <class T>
  static BoxLayout of(int span, int64_t stride, bool ragged, int alignment, int threads) {
    constexpr int N = kPerPack<T>;
    constexpr int kPacksPerLane = 4;  // Repays what a lane does once per line.
    const int packs = std::bit_floor(unsigned(ceil_div(std::max(span, 1), N)));
    // Fewer neighbouring lanes would split cache lines.
    const int lanes = std::clamp(packs / kPacksPerLane, std::min(packs, kLinePacks), threads);
    alignment = std::min(alignment, lanes);
    const int least = span + (ragged ? N - 1 : 0);  // No two lines may share a pack.
    return {stride, least + int((stride - least) & (alignment * N - 1)),
            std::countr_zero(unsigned(lanes)), alignment};
  }

  // For a single line, which all the threads share.
  template <class T>
  static BoxLayout of_one_line(int span, int threads) {
    BoxLayout layout = of<T>(span, 0, false, kLinePacks, threads);
    layout.lane_bits = std::countr_zero(unsigned(threads));
    return layout;
  }

  // The elements that this many lines take, in whole cache lines.
  template <class T>
  int64_t capacity(int64_t lines) const {
    constexpr int kLine = kCacheLineBytes / sizeof(T);
    return ceil_div(lines * pitch + alignment * kPerPack<T>, kLine) * kLine;
  }

  int64_t stride;  // Between lines in the tensor.
  int pitch;       // Between lines in shared memory.
  int lane_bits;   // The logarithm of the threads that share a line.
  int alignment;   // A power of two, and at most those threads.
};

// As `start_copy`. `kLastUse` lets the source leave the cache first, where the GPU can.
template <bool kLastUse, class T>
__device__ void start_pack(Pack<T>* to, const T* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kLastUse) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile(
        "cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
        "l"(from), "l"(policy)
        : "memory");
    return;
  }
#endif
  start_copy(to, from);
}

// The whole block must call the methods that move data.
struct Box {
  // Where the box's first element lies in shared memory.
  template <class T>
  __device__ int shift(const T* tensor) const {
    return reinterpret_cast<uintptr_t>(tensor + start) / sizeof(T) & mask<T>();
  }

  // Starts the copy, for `await_copies` and a barrier to finish. It takes a line's neighbours
  // along, but nothing from outside the tensor's `count` elements. Returns the first one's place.
  template <bool kLastUse = false, class T>
  __device__ T* fetch(T* held, const T* tensor, int64_t count) const {
    constexpr int N = kPerPack<T>;
    const bool inside = start >= N && start + (lines - 1) * layout.stride + span + N <= count;
    each_line(shift(tensor), [&](int begin, int64_t origin) {
      int slot = (begin & ~mask<T>()) + lane() * N;
      if (slot + N <= begin) slot += lanes() * N;
      if (inside) [[likely]] {
        each_pack(held + slot, tensor + origin + slot, begin + span - slot,
                  [](Pack<T>* pack, const T* from) { start_pack<kLastUse>(pack, from); });
        return;
      }
#pragma unroll 1
      for (const T* from = tensor + origin; slot < begin + span; slot += lanes() * N) {
        if (origin + slot >= 0 && origin + slot + N <= count) {
          start_copy(reinterpret_cast<Pack<T>*>(held + slot), from + slot);
          continue;
        }
#pragma unroll 1
        for (int at = max(slot, begin); at < min(slot + N, begin + span); ++at) held[at] = from[at];
      }
    });
    return held + shift(tensor);
  }

  // Writes what lies where `source` was fetched to.
  template <class T>
  __device__ void store(const T* held, const T* source, T* tensor) const {
    constexpr int N = kPerPack<T>;
    const bool in_packs = (shift(source) - shift(tensor)) % N == 0;
    each_line(shift(source), [&](int begin, int64_t origin) {
      T* const to = tensor + origin;
      if (!in_packs) {
#pragma unroll 4
        for (int at = begin + lane(); at < begin + span; at += lanes()) to[at] = held[at];
        return;
      }
      share_out(
          held, to, begin, span,
          [](Pack<T>* pack, T* place) { store_streaming(place, Pack<T>(*pack)); },
          [&](int at) { to[at] = held[at]; });
    });
  }

  // `visit` gets the line's place in shared memory, and the tensor's index for place 0.
  template <class Visit>
  __device__ void each_line(int shift, Visit visit) const {
#pragma unroll 1
    for (int line = threadIdx.x >> layout.lane_bits; line < lines;
         line += blockDim.x >> layout.lane_bits) {
      const int begin = shift + line * layout.pitch;
      visit(begin, start + line * layout.stride - begin);
    }
  }

  // Shares `count` elements from place `begin` out among a line's lanes. `whole` gets both
  // addresses of each pack within them, and `single` the place of each element at their two ends.
  template <class T>
  __device__ void share_out(const T* held, T* global, int begin, int count, auto whole,
                            auto single) const {
    const int slot = first_whole_pack<T>(begin);
    each_pack(held + slot, global + slot, begin + count - slot - (kPerPack<T> - 1), whole);
    each_single<T>(begin, count, single);
  }

  // The place of this lane's first pack that starts at `begin` or later.
  template <class T>
  __device__ int first_whole_pack(int begin) const {
    int slot = (begin & ~mask<T>()) + lane() * kPerPack<T>;
    if (slot < begin) slot += lanes() * kPerPack<T>;
    return slot;
  }

  template <class T>
  __device__ void each_single(int begin, int count, auto visit) const {
    constexpr int N = kPerPack<T>;
    const int head = min(-begin & (N - 1), count), packed = (count - head) & -N;
#pragma unroll 1
    for (int edge = lane(); edge < count - packed; edge += lanes()) {
      visit(begin + edge + (edge < head ? 0 : packed));
    }
  }

  const BoxLayout& layout;
  int64_t start;
  int lines, span;

  template <class T>
  __device__ int mask() const {
    return layout.alignment * kPerPack<T> - 1;
  }
  __device__ int lanes() const { return 1 << layout.lane_bits; }
  __device__ int lane() const { return threadIdx.x & (lanes() - 1); }

  // This lane's packs that start within `room` elements of its first. Stepping both addresses
  // takes a quarter of the instructions that the compiler's own indexing does.
  template <class T, class Global, class Visit>
  __device__ void each_pack(const T* held, Global* global, int room, Visit visit) const {
    uint32_t address = pinned(shared_address(held));
    const int end = address + room * int(sizeof(T)), step = pinned(lanes() * kPackBytes);
    uintptr_t place = pinned(reinterpret_cast<uintptr_t>(global));
#pragma unroll 1
    for (; int(address) < end; address += step, place += uint32_t(step)) {
      auto* pointer = reinterpret_cast<Global*>(place);
      __builtin_assume(__isGlobal(pointer));
      visit(static_cast<Pack<T>*>(__cvta_shared_to_generic(address)), pointer);
    }
  }
};

}  // namespace kerasops

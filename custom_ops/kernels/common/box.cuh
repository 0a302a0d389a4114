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
    constexpr int kLinePacks = 8;     // Fewer neighbouring lanes would split cache lines.
    const int packs = std::bit_floor(unsigned(ceil_div(std::max(span, 1), N)));
    const int lanes = std::clamp(packs / kPacksPerLane, std::min(packs, kLinePacks), threads);
    alignment = std::min(alignment, lanes);
    const int least = span + (ragged ? N - 1 : 0);  // No two lines may share a pack.
    return {stride, least + int((stride - least) & (alignment * N - 1)),
            std::countr_zero(unsigned(lanes)), alignment};
  }

  // The elements that this many lines take, in whole cache lines.
  template <class T>
  int64_t capacity(int64_t lines) const {
    constexpr int kLine = 128 / sizeof(T);
    return ceil_div(lines * pitch + alignment * kPerPack<T>, kLine) * kLine;
  }

  int64_t stride;  // Between lines in the tensor.
  int pitch;       // Between lines in shared memory.
  int lane_bits;   // The logarithm of the threads that share a line.
  int alignment;   // A power of two, and at most those threads.
};

// The whole block must call the methods that move data.
struct Box {
  // Where the box's first element lies in shared memory.
  template <class T>
  __device__ int shift(const T* tensor) const {
    return reinterpret_cast<uintptr_t>(tensor + start) / sizeof(T) & mask<T>();
  }

  // Starts the copy, for `await_copies` and a barrier to finish. It takes a line's neighbours
  // along, but nothing from outside the tensor's `count` elements. Returns the first one's place.
  template <class T>
  __device__ T* fetch(T* held, const T* tensor, int64_t count) const {
    constexpr int N = kPerPack<T>;
    const bool inside = start >= N && start + (lines - 1) * layout.stride + span + N <= count;
    each_line(shift(tensor), [&](int begin, int64_t origin) {
      int slot = (begin & ~mask<T>()) + lane() * N;
      if (slot + N <= begin) slot += lanes() * N;
      if (inside) [[likely]] {
        each_pack(held + slot, tensor + origin + slot, begin + span - slot,
                  [](Pack<T>* pack, const T* from) { start_copy(pack, from); });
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
      int slot = (begin & ~mask<T>()) + lane() * N;
      if (slot < begin) slot += lanes() * N;
      each_pack(held + slot, to + slot, begin + span - slot - (N - 1),
                [](Pack<T>* pack, T* place) { store_streaming(place, Pack<T>(*pack)); });
      const int head = min(-begin & (N - 1), span), packed = (span - head) & -N;
#pragma unroll 1
      for (int edge = lane(); edge < span - packed; edge += lanes()) {
        const int at = begin + edge + (edge < head ? 0 : packed);
        to[at] = held[at];
      }
    });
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
};

}  // namespace kerasops

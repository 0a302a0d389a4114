// Moves elements as whole words, and tells the cache which will not be needed again.
#pragma once

#include "kernels/common/device.cuh"

namespace kerasops {

// `std::bit_cast` refuses the 16-bit float types.
template <class To, class From>
__device__ To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Elements that move as whole words. Element by element, each load would wait to be unpacked.
template <class T, int N>
struct alignas(N * sizeof(T) < kPackBytes ? N * sizeof(T) : kPackBytes) Adjacent {
  using Word = std::conditional_t<N * sizeof(T) % sizeof(uint32_t) == 0, uint32_t, T>;
  using Words = Adjacent<Word, N * sizeof(T) / sizeof(Word)>;

  static __device__ Adjacent filled(T value) {
    Adjacent result;
#pragma unroll
    for (T& element : result.at) element = value;
    return result;
  }

  __device__ void store(T* to) const { *reinterpret_cast<Words*>(to) = reinterpret<Words>(*this); }

  T at[N];
};

// `kLastUse` lets global memory leave the cache first, to make room for what will be read again.
template <bool kLastUse, class Words>
__device__ Words read_words(const void* from) {
  if constexpr (kLastUse && sizeof(Words) % kPackBytes == 0) {
    uint4 packs[sizeof(Words) / kPackBytes];
#pragma unroll
    for (int i = 0; i < sizeof(Words) / kPackBytes; ++i) {
      packs[i] = __ldcs(static_cast<const uint4*>(from) + i);
    }
    return reinterpret<Words>(packs);
  } else {
    return *static_cast<const Words*>(from);
  }
}

template <bool kLastUse, class Words>
__device__ void write_words(void* to, const Words& words) {
  if constexpr (kLastUse && sizeof(Words) % kPackBytes == 0) {
    const auto packs = reinterpret<Adjacent<uint4, sizeof(Words) / kPackBytes>>(words);
#pragma unroll
    for (int i = 0; i < sizeof(Words) / kPackBytes; ++i) {
      __stcs(static_cast<uint4*>(to) + i, packs.at[i]);
    }
  } else {
    *static_cast<Words*>(to) = words;
  }
}

}  // namespace kerasops

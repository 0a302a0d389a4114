// A thread's few neighbouring elements, which move in one instruction where alignment allows.
#pragma once

#include "kernels/common/device.cuh"

namespace kerasops {

struct Span {
  template <class T, int N>
  struct alignas(sizeof(T) * N < kPackBytes ? sizeof(T) * N : kPackBytes) Vector {
    T at[N];
  };

  // The span of up to `width` elements from `first`, in a tensor of `size`.
  static __device__ Span clipped(int64_t first, int width, int64_t size) {
    return {first, int(min(size - first, int64_t(width))), false};
  }

  // The same stretch in a tensor with `factor` elements for each of these.
  __device__ Span times(int factor) const { return {first * factor, count * factor, packed}; }

  // Whether this tensor's part is whole and aligned, even if another's is not.
  template <int N, class T>
  __device__ bool in_one(const T* tensor) const {
    return packed ||
           (count == N && reinterpret_cast<uintptr_t>(tensor + first) % alignof(Vector<T, N>) == 0);
  }

  // A short span repeats its last element.
  template <int N, class T>
  __device__ Vector<T, N> read(const T* from) const {
    if (in_one<N>(from)) return *reinterpret_cast<const Vector<T, N>*>(from + first);
    Vector<T, N> vector;
#pragma unroll
    for (int k = 0; k < N; ++k) vector.at[k] = from[first + min(k, count - 1)];
    return vector;
  }

  template <class T, int N>
  __device__ void load(const T* from, float (&values)[N]) const {
    const Vector<T, N> vector = read<N>(from);
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = float(vector.at[k]);
  }

  // Does nothing if `to` is null.
  template <class T, int N>
  __device__ void store(T* to, const float (&values)[N], float factor = 1) const {
    if (!to) return;
    if constexpr (N % kPerPack<T> == 0) {
      if (in_one<N>(to)) {
#pragma unroll
        for (int at = 0; at < N; at += kPerPack<T>) {
          float part[kPerPack<T>];
#pragma unroll
          for (int k = 0; k < kPerPack<T>; ++k) part[k] = factor * values[at + k];
          store_streaming(to + first + at, to_pack<T>(part));
        }
        return;
      }
    }
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (k < count) to[first + k] = T(factor * values[k]);
    }
  }

  int64_t first;
  int count;
  bool packed;  // Known to be whole, and aligned in every tensor.
};

}  // namespace kerasops

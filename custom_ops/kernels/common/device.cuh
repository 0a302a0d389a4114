// Device-side building blocks: wide loads and stores, and reductions in a fixed order.
#pragma once

#include <cuda_pipeline.h>

#include "kernels/common/launch.cuh"

namespace kerasops {

constexpr int kPackBytes = 16;
constexpr int kCacheLineBytes = 128;
constexpr int kLinePacks = kCacheLineBytes / kPackBytes;
constexpr unsigned kAllLanes = 0xffffffff;

template <class T>
constexpr int kPerPack = kPackBytes / sizeof(T);

// Elements that move in 16-byte instructions.
template <class T, int N = kPerPack<T>>
struct alignas(kPackBytes) Pack {
  T at[N];
};

template <class... T>
bool pack_aligned(const T*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % kPackBytes == 0) && ...);
}

// A block's dynamic shared memory. Copies into it are split unless it starts on a cache line.
__device__ inline uint4* shared_packs() {
  extern __shared__ __align__(128) uint4 line_aligned[];
  return line_aligned;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Hides how a value was computed, so that a loop keeps it in a register and does not redo the work.
template <class T>
__device__ T pinned(T value) {
  if constexpr (sizeof(T) == 8) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

// Starts a copy from global to shared memory; `await_copies` waits for this thread's.
template <class T, int N>
__device__ void start_copy(Pack<T, N>* to, const T* from) {
#pragma unroll
  for (int k = 0; k < N; k += kPerPack<T>)
    __pipeline_memcpy_async(to->at + k, from + k, kPackBytes);
}

__device__ inline void await_copies() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
}

__device__ inline void prefetch(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// Outputs are not read again by the kernel, so they should leave the cache first.
template <class T>
__device__ void store_streaming(T* to, const Pack<T>& pack) {
  __stcs(reinterpret_cast<uint4*>(to), *reinterpret_cast<const uint4*>(&pack));
}

template <class T, int N>
__device__ void unpack(Pack<T, N> pack, float (&values)[N]) {
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      // One instruction each, where the conversion takes two for the upper half of a word.
      const uint32_t word = reinterpret_cast<const uint32_t*>(pack.at)[k / 2];
      values[k] = __uint_as_float(k % 2 ? word & 0xffff0000 : word << 16);
    } else {
      values[k] = float(pack.at[k]);
    }
  }
}

template <class T>
__device__ Pack<T> to_pack(const float (&values)[kPerPack<T>]) {
  Pack<T> pack;
#pragma unroll
  for (int k = 0; k < kPerPack<T>; k += 2) {
    // Rounding in pairs takes half the instructions.
    float2 pair{values[k], values[k + 1]};
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      *reinterpret_cast<__nv_bfloat162*>(pack.at + k) = __float22bfloat162_rn(pair);
    } else if constexpr (std::is_same_v<T, __half>) {
      *reinterpret_cast<__half2*>(pack.at + k) = __float22half2_rn(pair);
    } else {
      pack.at[k] = pair.x, pack.at[k + 1] = pair.y;
    }
  }
  return pack;
}

constexpr float kLog2E = 1.44269504f;

// Within about 2^-22; results under 2^-126 become 0.
__device__ inline float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The same for exp(x) with x <= 0.
__device__ inline float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// Over aligned runs of `width` lanes, a power of two. The whole warp must call these.
template <class T>
__device__ T lane_sum(T value, int width = kWarp) {
  for (int offset = width / 2; offset; offset /= 2)
    value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

__device__ inline float lane_max(float value, int width = kWarp) {
  for (int offset = width / 2; offset; offset /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

// Thread 0 gets the sum. The whole block must call this, once per kernel.
template <class T>
__device__ T block_sum(T value) {
  __shared__ T warp_sums[kWarp];
  value = lane_sum(value);
  if (threadIdx.x % kWarp == 0) warp_sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  if (threadIdx.x >= kWarp) return value;
  return lane_sum(threadIdx.x < blockDim.x / kWarp ? warp_sums[threadIdx.x] : T(0));
}

// 64-bit division is several times slower than 32-bit, and seldom needed.
__device__ inline int64_t divide(int64_t value, int64_t divisor) {
  return (value | divisor) >> 32 ? value / divisor : uint32_t(value) / uint32_t(divisor);
}

}  // namespace kerasops

// The running maximum and its gradient, as scans over the segments of `kLines` lines at once.
//
// A record is an element that beats all before it. One bit for each element says whether it is one,
// and that is all the gradient needs. A byte holds a segment's bits, in the forward scan's order.
#pragma once

#include <cuda/std/limits>
#include <tuple>

#include "kernels/common/lines.cuh"

namespace kerasops {

// A byte for each of `kWidth` adjacent lines. One integer, so that a load need not be unpacked.
template <int kWidth>
struct RecordBytes {
  using Bits = std::tuple_element_t<std::countr_zero(unsigned(kWidth)),
                                    std::tuple<uint8_t, uint16_t, uint32_t, uint64_t>>;

  __device__ unsigned get(int w) const { return bits >> 8 * w & 0xff; }
  __device__ void include(int w, uint8_t records) { bits |= Bits(records) << 8 * w; }

  Bits bits;
};

// A tie keeps the earlier element, and the first NaN beats everything.
template <class T>
__device__ bool beats(T later, T earlier) {
  return !(later <= earlier) && earlier == earlier;
}

// What one register holds of a running maximum: one line's, or two for the 16-bit types.
template <class T>
struct Lanes {
  static constexpr int kCount = 1;

  static __device__ Lanes of(T first, T) { return {first}; }
  __device__ T operator[](int) const { return value; }
  // Lane `i` answers in bits 16 * i and up.
  __device__ unsigned beaten_by(Lanes later) const { return beats(later.value, value) ? ~0u : 0; }
  __device__ void take(Lanes later) { value = beats(later.value, value) ? later.value : value; }

  T value;
};

template <class T>
  requires(sizeof(T) == 2)
struct Lanes<T> {
  static constexpr int kCount = 2;

  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;

  static __device__ Lanes of(T first, T second) { return reinterpret<Lanes>(Pair{first, second}); }
  __device__ Pair pair() const { return reinterpret<Pair>(bits); }
  __device__ T operator[](int lane) const { return lane ? pair().y : pair().x; }
  __device__ unsigned beaten_by(Lanes later) const {
    return __hgtu2_mask(later.pair(), pair()) & __heq2_mask(pair(), pair());
  }
  __device__ void take(Lanes later) {
    *this = reinterpret<Lanes>(__hmax2_nan(pair(), later.pair()));
  }

  uint32_t bits;  // A `Pair` member would send every copy of a state through local memory.
};

// In both scans, `advance` runs over a thread's segments, and `kKeep` replaces them by the results.
template <class T, int kLines>
struct RunningMax {
  static constexpr bool kWritesRecords = true;
  static constexpr int kLanes = std::min(Lanes<T>::kCount, kLines);

  // The element that changes nothing.
  static __device__ T blank() {
    if constexpr (std::is_integral_v<T>) {
      return cuda::std::numeric_limits<T>::lowest();
    } else {
      return T(-INFINITY);
    }
  }

  static __device__ RunningMax start() {
    RunningMax state;
#pragma unroll
    for (auto& lanes : state.max) lanes = Lanes<T>::of(blank(), blank());
    return state;
  }

  template <bool kKeep, int kWidth, int kSteps, int kTiles>
  __device__ void advance(Segment<T, kWidth, kSteps> (&data)[kTiles],
                          RecordBytes<kWidth> (&records)[kTiles]) {
#pragma unroll
    for (int first = 0; first < kLines; first += kLanes) {
      Lanes<T>& lanes = max[first / kLanes];
      const int last = first + kLanes - 1;
      unsigned bits = 0;
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        T &low = element(data, first, k), &high = element(data, last, k);
        const auto later = Lanes<T>::of(low, high);
        bits |= lanes.beaten_by(later) & (kLanes == 1 ? 1 : 0x10001) << k;
        lanes.take(later);
        if (kKeep) low = lanes[0], high = lanes[kLanes - 1];
      }
#pragma unroll
      for (int line = first; kKeep && line <= last; ++line) {
        records[line / kWidth].include(line % kWidth, bits >> 16 * (line - first));
      }
    }
  }

  __device__ void prepend(RunningMax earlier) {
#pragma unroll
    for (int i = 0; i < kLines / kLanes; ++i) earlier.max[i].take(max[i]);
    *this = earlier;
  }

  Lanes<T> max[kLines / kLanes];
};

// Runs against the forward scan. Each record collects the upstream gradients since the last one.
template <class T, int kLines>
struct RecordSums {
  static constexpr bool kWritesRecords = false;

  static __device__ T blank() { return T(0.f); }
  static __device__ RecordSums start() { return {}; }

  template <bool kKeep, int kWidth, int kSteps, int kTiles>
  __device__ void advance(Segment<T, kWidth, kSteps> (&data)[kTiles],
                          const RecordBytes<kWidth> (&records)[kTiles]) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const unsigned bits = records[line / kWidth].get(line % kWidth);
      if (bits) met_record |= 1 << line;
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        const bool record = bits >> (kSegment - 1 - k) & 1;
        const float total = sum[line] + float(element(data, line, k));
        sum[line] = record ? 0 : total;
        if (kKeep) element(data, line, k) = T(record ? total : 0);
      }
    }
  }

  __device__ void prepend(const RecordSums& earlier) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      if (!(met_record >> line & 1)) sum[line] += earlier.sum[line];
    }
    met_record |= earlier.met_record;
  }

  float sum[kLines];
  unsigned met_record;
};

}  // namespace kerasops

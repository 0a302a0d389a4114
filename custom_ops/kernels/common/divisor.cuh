// Division by a number that the host knows, in a third of the instructions and with no branch.
#pragma once

#include "kernels/common/launch.cuh"

namespace kerasops {

class Divisor {
 public:
  // Dividing by 0 gives 0.
  Divisor(int64_t value = 0) : value_(value) {
    if (value == 0) return;
    shift_ = std::bit_width(uint64_t(value - 1));
    inverse_ = (static_cast<unsigned __int128>(1) << (63 + shift_)) / value + 1;
  }

  __host__ __device__ operator int64_t() const { return value_; }

  // Exact for any dividend from 0 up.
  __device__ int64_t quotient(int64_t dividend) const {
    return __umul64hi(uint64_t(dividend) << 1, inverse_) >> shift_;
  }

 private:
  int64_t value_;
  uint64_t inverse_ = 0;  // 2^(63 + shift_) / value_, rounded up.
  int shift_ = 0;
};

// The same in two instructions, for where the product of dividend and divisor is under 2^31.
class SmallDivisor {
 public:
  SmallDivisor() = default;
  explicit SmallDivisor(int value) : inverse_(ceil_div(1u << 31, value)) {}

  __device__ int quotient(int dividend) const { return __umulhi(2 * dividend, inverse_); }

 private:
  uint32_t inverse_;
};

// N indices, each of which is the one before it or the next.
template <int N>
struct Run {
  // `count` neighbours; the last of them repeats.
  static __device__ Run from(int64_t first, int count = N) {
    Run run{first};
#pragma unroll
    for (int k = 1; k < N; ++k) run.offsets[k] = min(k, count - 1);
    return run;
  }

  // Each divided by `size`, with one division in all.
  __device__ Run in_groups_of(const Divisor& size) const {
    if (size == 1) return *this;
    Run groups{size.quotient(first)};
    const int period = min(int64_t(size), int64_t(N));
    int next = size == 0 ? N : min((groups.first + 1) * size - first, int64_t(N));
#pragma unroll
    for (int k = 1; k < N; ++k) {
      const bool starts = offsets[k] == next;
      groups.offsets[k] = groups.offsets[k - 1] + starts;
      if (starts) next += period;
    }
    return groups;
  }

  int64_t first;
  int offsets[N];  // From `first`.
};

}  // namespace kerasops

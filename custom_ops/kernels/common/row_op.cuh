// What the row kernels ask of an op.
//
// A tensor is seen as (outer, length, inner); a row is the `length` elements at one (outer, inner).
// An op derives from RowOp and adds:
//
//   struct Row, struct Stats      What it knows of a row; what it sums over a row (`{}` is empty).
//   Row begin(row)                Called by each thread that shares the row.
//   void add(Row, Stats&, Chunk)  Takes in some elements.
//   Stats merge(Stats, width)     Static. Combines the Stats of `width` neighbouring lanes.
//   float finish(Row&, Stats, row, leader)
//                                 One thread per row is the leader; `end` gets what it returns.
//   void map(Row, Chunk&)         Turns `x` into output values.
//
// Each element is read before it is written, so `output` may be `first`.
#pragma once

#include "kernels/common/device.cuh"

namespace kerasops {

struct RowShape {
  // From a signature's `[*O,c,*I]`.
  explicit RowShape(const Args& args) : RowShape(args.size("O"), args.size("c"), args.size("I")) {}

  RowShape(int64_t outer, int64_t length, int64_t inner)
      : rows(outer * inner), inner(inner), length(length) {
    // Leaves room to step past a row's end in 32 bits.
    if (length > 1 << 30) {
      throw std::invalid_argument(
          "An axis may hold at most 2^30 elements. Received: " + std::to_string(length) +
          ". Use `kerasops.kernel_mode(\"off\")` for this call.");
    }
  }

  __device__ int64_t elements() const { return rows * length; }

  int64_t rows, inner;
  int length;
};

// N elements of one row: `x` from the first input, `y` from the second.
template <int N>
struct Chunk {
  __device__ int index(int k) const { return first + k * step; }
  // Whether element j of the row is among these, given that `step` is a power of two.
  __device__ bool has(int j) const { return ((j - first) & ~((N - 1) * step)) == 0; }
  // As `index(k) == j`, in one instruction for each k.
  __device__ bool holds(int k, int j) const { return j - first == k * step; }

  int first, step;
  float x[N], y[N];
};

struct NoSecond {};

template <class T, class U = NoSecond>
struct RowOp {
  using First = T;
  using Second = U;
  static constexpr bool kHasSecond = !std::is_same_v<U, NoSecond>;

  static constexpr bool kHasSides = false;
  // Whether `begin` and `finish` are so short that more threads can afford to share a row.
  static constexpr bool kLightRows = false;

  // Whether it reads another tensor along the row, for which neighbouring threads must share one.
  bool reads_along() const { return false; }
  // True if the whole launch has nothing to do.
  __device__ bool idle() const { return false; }
  // The bytes that `begin` reads for each row, from up to `kMaxSides` tensors indexed by row.
  // With `kHasSides`, `localize(stage)` is called on a copy of the op for each tile of rows.
  // `stage(tensor, bytes)` returns a stand-in for such a tensor, with those rows in shared memory.
  int side_bytes() const { return 0; }
  // Follows `begin`, before any of the row is overwritten. `element(j)` reads any of its elements.
  // `finish` may not depend on what this finds.
  __device__ void look(auto& row, auto element) const {}
  // Called by all threads at last, each with the sum of what `finish` returned to it as leader.
  __device__ void end(float) const {}

  const T* first = nullptr;
  const U* second = nullptr;
  T* output = nullptr;  // Null skips `map`.
};

namespace rows {

constexpr int kThreads = 256;
constexpr int kMaxSides = 4;
constexpr int64_t kMaxBlocks = 1 << 30;

template <class Op>
constexpr int kElementBytes =
    sizeof(typename Op::First) + (Op::kHasSecond ? sizeof(typename Op::Second) : 0);

// Gives each of `lanes` neighbouring threads their merged Stats. The whole block must call this.
template <class Op, class Stats>
__device__ Stats merge_in_block(Stats stats, int lanes) {
  stats = Op::merge(stats, min(lanes, kWarp));
  if (lanes <= kWarp) return stats;
  __shared__ alignas(Stats) char storage[kWarp * sizeof(Stats)];
  auto* of_warp = reinterpret_cast<Stats*>(storage);
  int warps = lanes / kWarp, warp = threadIdx.x / kWarp;
  __syncthreads();  // The previous row's may still be in use.
  if (threadIdx.x % kWarp == 0) of_warp[warp] = stats;
  __syncthreads();
  return Op::merge(of_warp[(warp & -warps) + (threadIdx.x & (warps - 1))], warps);
}

}  // namespace rows
}  // namespace kerasops

// Softmax and log-softmax. Forward: one read, one write. Backward: two reads, one write.
// The size regimes are those of common/rows.cuh. A mask is read in place, however it broadcasts.
#include "kernels/common/divisor.cuh"
#include "kernels/common/rows.cuh"
#include "kernels/common/softmax_sums.cuh"

namespace kerasops {
namespace {

// A mask of the input's rank, each of whose sizes is the input's or 1.
class Mask {
 public:
  explicit Mask(const Args& args) : data_(args.optional<uint8_t>("mask")) {
    if (!args.has("mask")) return;
    const auto &shape = args.array("x").shape, &own = args.array("mask").shape;
    if (shape.size() > kMaxAxes + 1) {
      throw std::invalid_argument("With a `mask`, `x` may have at most 8 axes.");
    }
    int64_t stride = 1;
    for (int axis = shape.size() - 1; axis >= 0; stride *= own[axis--]) {
      const int64_t step = own[axis] == 1 ? 0 : stride;
      if (axis == args.option("axis")) {
        step_ = step;
      } else if (axes_ && step == steps_[axes_ - 1] * sizes_[axes_ - 1]) {
        sizes_[axes_ - 1] =
            sizes_[axes_ - 1] * shape[axis];  // Fewer axes mean fewer divisions per row.
      } else {
        sizes_[axes_] = shape[axis], steps_[axes_++] = step;
      }
    }
  }

  __host__ __device__ bool given() const { return data_; }

  __device__ const uint8_t* row(int64_t index) const {
    const uint8_t* start = data_;
#pragma unroll 1
    for (int axis = 0; axis < axes_; ++axis) {
      const int64_t rest = sizes_[axis].quotient(index);
      start += (index - rest * sizes_[axis]) * steps_[axis];
      index = rest;
    }
    return start;
  }

  // Calls `visit(k)` for each element of the chunk that is masked out.
  template <int N, class Visit>
  __device__ void for_masked(const uint8_t* row, const Chunk<N>& chunk, Visit visit) const {
    if (!data_) return;
    struct alignas(N) Flags {
      uint8_t at[N];
    } kept;
    const uint8_t* first = row + chunk.first * step_;
    if (chunk.step * step_ == 1 && reinterpret_cast<uintptr_t>(first) % N == 0) {
      kept = *reinterpret_cast<const Flags*>(first);
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) kept.at[k] = first[k * chunk.step * step_];
    }
#pragma unroll
    for (int k = 0; k < N; ++k) {
      if (!kept.at[k]) visit(k);
    }
  }

 private:
  static constexpr int kMaxAxes = 7;

  const uint8_t* data_;
  int64_t step_ = 0;  // Along the softmax's axis. The other axes follow, innermost first.
  int axes_ = 0;
  Divisor sizes_[kMaxAxes];
  int64_t steps_[kMaxAxes];
};

// With a mask, a row with nothing left gives zeros and not NaN.
__device__ float usable_sum(const SoftmaxSums& sums, const Mask& mask) {
  return sums.sum == 0 && mask.given() ? 1 : sums.sum;
}

template <class T>
struct Forward : RowOp<T> {
  using Stats = SoftmaxSums;
  struct Row {
    const uint8_t* mask;
    float max, normaliser;  // log(sum) for the logarithm, else 1 / sum.
  };

  static constexpr bool kLightRows = true;
  bool reads_along() const { return mask.given(); }
  __device__ Row begin(int64_t row) const { return {mask.row(row)}; }

  template <int N>
  __device__ void add(const Row& row, Stats& stats, Chunk<N> chunk) const {
    mask.for_masked(row.mask, chunk, [&](int k) { chunk.x[k] = -INFINITY; });
    stats.add(chunk.x);
  }

  static __device__ Stats merge(Stats stats, int width) {
    if (width > 1) stats.merge_lanes(width);
    return stats;
  }

  __device__ float finish(Row& row, Stats stats, int64_t, bool) const {
    const float sum = usable_sum(stats, mask);
    row.max = stats.max;
    row.normaliser = logarithm ? logf(sum) : 1 / sum;
    return 0;
  }

  template <int N>
  __device__ void map(const Row& row, Chunk<N>& chunk) const {
    if (logarithm) {
#pragma unroll
      for (float& x : chunk.x) x = (x - row.max) - row.normaliser;
    } else {
#pragma unroll
      for (float& x : chunk.x) x = fast_exp(x - row.max) * row.normaliser;
    }
    mask.for_masked(row.mask, chunk, [&](int k) { chunk.x[k] = logarithm ? -INFINITY : 0; });
  }

  Mask mask;
  bool logarithm;
};

// In both backward passes `y` is the upstream gradient. Here `x` is a softmax's output.
template <class T>
struct FromOutput : RowOp<T, T> {
  struct Stats {
    float pull = 0;  // The upstream gradient's sum, weighted by the output.
  };
  struct Row {
    const uint8_t* mask;
    float pull;
  };

  static constexpr bool kLightRows = true;
  __device__ Row begin(int64_t row) const { return {mask.row(row)}; }

  template <int N>
  __device__ void add(const Row& row, Stats& stats, Chunk<N> chunk) const {
#pragma unroll
    for (int k = 0; k < N; ++k) chunk.x[k] *= chunk.y[k];
    clear_masked(row, chunk);
#pragma unroll
    for (float x : chunk.x) stats.pull += x;
  }

  // The output is 0 where it is masked, and so is a product with it, unless that is NaN.
  template <int N>
  __device__ void clear_masked(const Row& row, Chunk<N>& chunk) const {
    if (!mask.given()) return;
    float sum = 0;
#pragma unroll
    for (float x : chunk.x) sum += x;
    if (isnan(sum)) mask.for_masked(row.mask, chunk, [&](int k) { chunk.x[k] = 0; });
  }

  static __device__ Stats merge(Stats stats, int width) { return {lane_sum(stats.pull, width)}; }

  __device__ float finish(Row& row, Stats stats, int64_t, bool) const {
    row.pull = stats.pull;
    return 0;
  }

  template <int N>
  __device__ void map(const Row& row, Chunk<N>& chunk) const {
#pragma unroll
    for (int k = 0; k < N; ++k) chunk.x[k] *= chunk.y[k] - row.pull;
    clear_masked(row, chunk);
  }

  Mask mask;
};

// Here `x` is the input.
template <class T>
struct FromInput : RowOp<T, T> {
  struct Stats {
    SoftmaxSums softmax;
    // The upstream gradient's sum for the logarithm, and else its sum weighted by exp(x - max).
    float plain = 0, weighted = 0;
  };
  struct Row {
    const uint8_t* mask;
    float max, inverse_sum, pull;
  };

  static constexpr bool kLightRows = true;
  bool reads_along() const { return mask.given(); }
  __device__ Row begin(int64_t row) const { return {mask.row(row)}; }

  template <int N>
  __device__ void add(const Row& row, Stats& stats, Chunk<N> chunk) const {
    mask.for_masked(row.mask, chunk, [&](int k) { chunk.x[k] = -INFINITY, chunk.y[k] = 0; });
    const float rise = stats.softmax.add(chunk.x);
    if (logarithm) {
#pragma unroll
      for (float y : chunk.y) stats.plain += y;
      return;
    }
    stats.weighted *= fast_exp(-rise);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      stats.weighted += chunk.y[k] * fast_exp(chunk.x[k] - stats.softmax.max);
    }
  }

  static __device__ Stats merge(Stats stats, int width) {
    if (width == 1) return stats;
    const float rise = stats.softmax.merge_lanes(width);
    return {stats.softmax, lane_sum(stats.plain, width),
            lane_sum(stats.weighted * fast_exp(-rise), width)};
  }

  __device__ float finish(Row& row, Stats stats, int64_t, bool) const {
    row.max = stats.softmax.max;
    row.inverse_sum = 1 / usable_sum(stats.softmax, mask);
    row.pull = (logarithm ? stats.plain : stats.weighted) * row.inverse_sum;
    return 0;
  }

  template <int N>
  __device__ void map(const Row& row, Chunk<N>& chunk) const {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      const float y = chunk.y[k], power = fast_exp(chunk.x[k] - row.max);
      chunk.x[k] = logarithm ? y - row.pull * power : (y - row.pull) * row.inverse_sum * power;
    }
    mask.for_masked(row.mask, chunk, [&](int k) { chunk.x[k] = 0; });
  }

  Mask mask;
  bool logarithm;
};

void forward(const Args& args) {
  dispatch_float(args, "x", [&]<class T>() {
    const Forward<T> op{{args.data<T>("x"), nullptr, args.data<T>("y")},
                        Mask(args),
                        bool(args.option("logarithm"))};
    launch_rows(args, op, RowShape(args), rows::kMaxBlocks, args.workspace());
  });
}

void backward(const Args& args) {
  dispatch_float(args, "x", [&]<class T>() {
    const RowOp<T, T> tensors{args.data<T>("x"), args.data<T>("upstream"),
                              args.data<T>("gradient")};
    auto run = [&](const auto& op) {
      launch_rows(args, op, RowShape(args), rows::kMaxBlocks, args.workspace());
    };
    args.option("from_input")
        ? run(FromInput<T>{tensors, Mask(args), bool(args.option("logarithm"))})
        : run(FromOutput<T>{tensors, Mask(args)});
  });
}

constexpr Traits kTraits{.workspace_bytes = rows::kPieceBytes};

const Registration forward_kernel(
    "softmax", "x:T[*O,c,*I] mask:bool[*O,c,*I]^? -> y:T[*O,c,*I] | axis:int logarithm:int",
    forward, kTraits);
const Registration backward_kernel("softmax_gradient",
                                   "x:T[*O,c,*I] upstream:T[*O,c,*I] mask:bool[*O,c,*I]^? -> "
                                   "gradient:T[*O,c,*I] | axis:int logarithm:int from_input:int",
                                   backward, kTraits);

}  // namespace
}  // namespace kerasops

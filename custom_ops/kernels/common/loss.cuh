// What every loss shares: row weights, masks, the reduction, and the one-pass gradient.
//
// A loss is one table entry, and the outputs that the caller wants choose its job:
//
//   count             The denominator of a mean, when it depends on the data.
//   total or losses   The forward pass. With `gradient` too, that for an upstream gradient of 1,
//                     or with `expectation` too, for the one stated there (expectation.cuh).
//   gradient          The backward pass. It does nothing if `reuse` holds the forward pass's
//                     gradient and `upstream` is what that pass expected, as `reuse_expected` says.
//   <input>_gradient  The backward pass for another input, where the loss declares one.
#pragma once

#include "kernels/common/device.cuh"
#include "kernels/common/divisor.cuh"
#include "kernels/common/expectation.cuh"
#include "kernels/common/labels.cuh"

namespace kerasops {

// Blocks leave partial sums in the workspace. Adding them in order gives the same bits each run.
constexpr int64_t kMaxPartials = 1 << 16;
constexpr Traits kLossTraits{.workspace_bytes = kMaxPartials * sizeof(float)};

// `rows` and `gradient` are the shapes of the per-sample losses and of the gradient, whose type
// is T. The other arguments are what the loss adds.
inline std::string loss_signature(const std::string& inputs, const std::string& rows,
                                  const std::string& gradient, const std::string& options,
                                  const std::string& outputs = "") {
  return inputs + " weights:float32" + rows + "~? mask:bool" + rows + "~? upstream:float32" + rows +
         "~? denominator:float32[]? reuse_expected:" + Expectation::type() + "? reuse:T" +
         gradient + "? -> count:float32[] total:float32[] losses:float32" + rows + " gradient:T" +
         gradient + "=reuse expectation:" + Expectation::type() + " " + outputs +
         " | scale:float divisor:int count_weights:int " + options;
}

// An optional tensor over the leading axes of the rows, read by row.
template <class T>
class PerRow {
 public:
  PerRow() = default;
  explicit PerRow(const T* common) : data_(common) {}
  PerRow(const Array& array, int64_t rows)
      : data_(static_cast<const T*>(array.data)),
        repeat_(!array.present || array.count() == 1 ? 0
                                                     : rows / std::max<int64_t>(array.count(), 1)) {
  }

  __device__ T get(int64_t row, T if_absent) const {
    if (!data_) return if_absent;
    return data_[index(row)];
  }

  // The values at these offsets from a row, or 1 if the tensor is absent. No load waits for
  // another.
  template <int N>
  __device__ void gather(int64_t row, const int (&offsets)[N], T (&values)[N]) const {
    if (uniform()) {
      const T common = data_ ? *data_ : T(1);
#pragma unroll
      for (T& value : values) value = common;
    } else if (repeat_ == 1) {
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] = (data_ + row)[offsets[k]];
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) values[k] = data_[repeat_.quotient(row + offsets[k])];
    }
  }

  // The same for a run of rows, in fewer instructions. The tensor must be present.
  template <int N>
  __device__ void gather_run(const Run<N>& rows, T (&values)[N]) const {
    const Run<N> own = rows.in_groups_of(repeat_);
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = (data_ + own.first)[own.offsets[k]];
  }

  int side_bytes() const { return data_ && repeat_ == 1 ? sizeof(T) : 0; }
  __device__ void localize(auto stage) {
    if (data_ && repeat_ == 1) data_ = static_cast<const T*>(stage(data_, sizeof(T)));
  }

  __host__ __device__ bool present() const { return data_ != nullptr; }
  __host__ __device__ bool uniform() const { return repeat_ == 0; }

  // How many neighbouring rows share each value, out of so many.
  int64_t run(int64_t rows) const { return uniform() ? rows : int64_t(repeat_); }

  // Whether the rows from `first` to `last` share one value.
  __device__ bool alike(int64_t first, int64_t last) const {
    return uniform() || index(first) == index(last);
  }

 private:
  __device__ int64_t index(int64_t row) const { return repeat_ == 1 ? row : repeat_.quotient(row); }

  const T* data_ = nullptr;
  Divisor repeat_;  // Rows per value, or 0 if all share one.
};

// How a row takes part in the loss.
struct RowWeight {
  __device__ bool live() const { return loss != 0; }

  float loss;      // Its sample weight, or 0 if it is excluded.
  float gradient;  // The same, times the upstream gradient and the reduction's factor.
};

struct Reduction {
  Reduction(const Args& args, int64_t rows)
      : rows(rows),
        weights(args.array("weights"), rows),
        upstream(args.has("expectation")
                     ? PerRow<float>(&args.data<Expected>("expectation")->upstream)
                     : PerRow<float>(args.array("upstream"), rows)),
        mask(args.array("mask"), rows),
        denominator(args.optional<float>("denominator")),
        losses(args.optional<float>("losses")),
        partials(args.has("total") || args.has("count") ? static_cast<float*>(args.workspace())
                                                        : nullptr),
        scale(args.option("divisor") ? args.option("scale") / args.option("divisor") : 0),
        count_weights(args.option("count_weights")),
        reusable(args.has("reuse") && args.array("upstream").count() == 1 && !losses && !partials &&
                 args.array("reuse").data == args.array("gradient").data),
        expectation(args) {}

  // As Keras's `divide_no_nan`.
  __device__ float factor() const {
    if (!denominator) return scale;
    const float count = *denominator < least_count ? least_count : *denominator;
    return count == 0 ? 0 : scale / count;
  }

  // The whole block must call this.
  __device__ bool idle() const { return reusable && expectation.confirm(upstream.get(0, 1)); }

  // Works out once what `weigh` would for each row.
  __device__ void settle() {
    scale = factor(), denominator = nullptr;
    if (uniform()) common = weigh(0), settled = true;
  }

  // As in row_op.cuh.
  int side_bytes() const {
    return weights.side_bytes() + upstream.side_bytes() + mask.side_bytes();
  }
  __device__ void localize(auto stage) {
    settle();
    if (!settled) weights.localize(stage), upstream.localize(stage), mask.localize(stage);
  }

  __device__ RowWeight weigh(int64_t row, bool ignored = false) const {
    if (settled) return ignored ? RowWeight{0, 0} : common;
    const float weight = weights.get(row, 1), slope = upstream.get(row, 1) * factor();
    const bool kept = mask.get(row, true);
    return kept && !ignored && weight != 0 ? RowWeight{weight, weight * slope} : RowWeight{0, 0};
  }

  // Whether all rows weigh the same, or those from `first` to `last`.
  __host__ __device__ bool uniform() const {
    return weights.uniform() && upstream.uniform() && mask.uniform();
  }
  __device__ bool alike(int64_t first, int64_t last) const {
    return first == last ||
           (weights.alike(first, last) && upstream.alike(first, last) && mask.alike(first, last));
  }

  // The rows come in runs of this many that weigh the same.
  int64_t run() const { return std::min({weights.run(rows), upstream.run(rows), mask.run(rows)}); }

  // What a row that is not ignored adds to the denominator.
  __device__ float share(int64_t row, float class_weight = 1) const {
    if (!mask.get(row, true)) return 0;
    return count_weights ? weights.get(row, 1) * class_weight : 1;
  }

  // Returns the weighted loss, which the row's leader also stores if `losses` is wanted.
  __device__ float report(int64_t row, RowWeight weight, float loss, bool leader = true) const {
    loss = weight.live() ? weight.loss * loss : 0;
    if (losses && leader) losses[row] = loss;
    return loss;
  }

  // The whole block must call this, each thread with the sum of its rows.
  __device__ void leave_partial(float sum) const {
    if (!partials) return;
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.x] = sum;
  }

  // A backward pass that is likely idle should not have to start a large grid to find out.
  int64_t max_blocks() const { return reusable ? 6 * multiprocessors() : kMaxPartials; }

  int64_t rows;
  PerRow<float> weights, upstream;
  PerRow<bool> mask;
  const float* denominator;
  float *losses, *partials;
  float scale;
  float least_count = -INFINITY;  // The least that a mean divides by.
  bool count_weights, reusable;
  Expectation expectation;
  bool settled = false;  // Whether every row that is not ignored has the weight `common`.
  RowWeight common{};
};

namespace loss {

constexpr int kSumThreads = 1024;

static __global__ void __launch_bounds__(kSumThreads)
    sum_partials(Reduction reduction, int count, bool apply_factor, float* result) {
  const int packs = count / kPerPack<float>, rest = packs * kPerPack<float> + threadIdx.x;
  double sum = rest < count ? reduction.partials[rest] : 0;
#pragma unroll 8
  for (int i = threadIdx.x; i < packs; i += kSumThreads) {
    float4 pack = reinterpret_cast<const float4*>(reduction.partials)[i];
    sum += (pack.x + pack.y) + (pack.z + pack.w);
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) *result = apply_factor ? sum * reduction.factor() : sum;
}

template <class Counter>
__global__ void __launch_bounds__(kSumThreads)
    count_rows(Reduction reduction, Counter counter, float* result) {
  float sum = 0;
#pragma unroll 4
  for (int64_t row = int64_t(blockIdx.x) * kSumThreads + threadIdx.x; row < reduction.rows;
       row += int64_t(gridDim.x) * kSumThreads) {
    sum += counter.share(reduction, row);
  }
  if (gridDim.x == 1) reduction.partials = result;
  reduction.leave_partial(sum);
}

}  // namespace loss

// A counter says what each row adds to the denominator. This one ignores no row.
struct EveryRow {
  __device__ float share(const Reduction& reduction, int64_t row) const {
    return reduction.share(row);
  }
  int side_bytes() const { return 0; }
  __device__ void localize(auto) {}
};

// Does the job that the caller wants. `launch_rows()` starts the loss's own kernel, in at most
// `reduction.max_blocks()` blocks that each call `leave_partial`, and returns their number.
template <class Counter, class LaunchRows>
void launch_loss(const Args& args, const Reduction& reduction, const Counter& counter,
                 LaunchRows launch_rows) {
  if (args.has("expectation")) reduction.expectation.recall(args);
  if (args.has("count")) {
    constexpr int kRowsPerBlock = 8 * loss::kSumThreads;
    int64_t blocks = std::clamp<int64_t>(ceil_div(reduction.rows, kRowsPerBlock), 1, kMaxPartials);
    float* count = args.data<float>("count");
    launch(args, loss::count_rows<Counter>, {blocks, loss::kSumThreads}, reduction, counter, count);
    if (blocks > 1) {
      launch(args, loss::sum_partials, {1, loss::kSumThreads}, reduction, blocks, false, count);
    }
    if (!args.has("total") && !args.has("losses") && !args.has("gradient")) return;
  }
  int64_t blocks = launch_rows();
  if (args.has("total")) {
    launch(args, loss::sum_partials, {1, loss::kSumThreads}, reduction, blocks, true,
           args.data<float>("total"));
  }
}

// Class ids with `ignore_class` and `class_weight`. It is a counter too.
class ClassLabels {
 public:
  static constexpr const char* kInputs = " labels:L[*O,*I] class_weight:float32[c]?";
  static constexpr const char* kOptions = " axis:int has_ignore_class:int ignore_class:int";

  struct Label {
    __device__ bool bad() const { return id < 0; }

    int id;  // -1 if it names no class.
    bool ignored;
    float weight;
  };

  ClassLabels(const Args& args, int64_t classes)
      : labels_(args.array("labels")),
        class_weight_(args.optional<float>("class_weight")),
        classes_(classes),
        ignore_class_(args.option("ignore_class")),
        has_ignore_class_(args.option("has_ignore_class")) {}

  __device__ Label operator[](int64_t row) const {
    const int64_t label = labels_[row];
    const bool valid = label >= 0 && label < classes_;
    return {valid ? int(label) : -1, has_ignore_class_ && label == ignore_class_,
            valid && class_weight_ ? class_weight_[label] : 1};
  }

  int side_bytes() const { return labels_.side_bytes(); }
  __device__ void localize(auto stage) { labels_.localize(stage); }

  __device__ float share(const Reduction& reduction, int64_t row) const {
    const Label label = (*this)[row];
    return label.ignored ? 0 : reduction.share(row, label.weight);
  }

 private:
  Labels labels_;
  const float* class_weight_;
  int64_t classes_, ignore_class_;
  bool has_ignore_class_;
};

}  // namespace kerasops

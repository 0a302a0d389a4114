// The arithmetic of softmax cross-entropy, as an op of common/rows.cuh.
//
// With t the target times the class weight, m the row's maximum and s = sum(exp(z - m)):
//
//   loss = sum(t * (m - z)) + sum(t) * log(s)
//
// Measuring from m keeps large logits from cancelling.
#pragma once

#include "kernels/common/fast_math.cuh"
#include "kernels/common/loss.cuh"
#include "kernels/common/rows.cuh"
#include "kernels/common/softmax_sums.cuh"

namespace kerasops {

struct CrossEntropyOptions {
  static constexpr const char* kOptions = "label_smoothing:float softcap:float z_loss:float";

  CrossEntropyOptions(const Args& args, int64_t classes)
      : class_weight(args.optional<float>("class_weight")),
        target_share(1 - args.option("label_smoothing")),
        uniform_share(args.option("label_smoothing") / std::max<int64_t>(classes, 1)),
        softcap(args.option("softcap")),
        z_loss(args.option("z_loss")) {}

  const float* class_weight;
  float target_share, uniform_share, softcap, z_loss;
};

// Targets are the second input if there is one, and else class ids. `kUsual` promises that there is
// no cap and that `uneven()` is false, which spares short rows many branches and registers.
template <class T, class U, class Targets, bool kUsual = false>
struct CrossEntropy : RowOp<T, U> {
  static constexpr bool kProbabilities = RowOp<T, U>::kHasSecond;
  // With 16-bit logits instructions bound the speed, and their own error hides a little more.
  static constexpr bool kNarrow = sizeof(T) == 2;

  struct Row {
    RowWeight weight;
    int label;
    float label_target;
    float max, gain;  // The gradient is gain * exp(z - max) - weight.gradient * t.
    float even;       // The part of that last term which all classes share.
  };

  struct Stats {
    __device__ void add_target(float target, float logit) {
      if (target != 0) distance += target * (softmax.max - logit);  // 0 * inf counts as 0.
      mass += target;
    }

    SoftmaxSums softmax;
    float distance = 0;  // sum(t * (max - z))
    float mass = 0;      // sum(t)
  };

  __device__ bool idle() const { return reduction.idle(); }
  static constexpr bool kHasSides = true;
  int side_bytes() const { return reduction.side_bytes() + targets.side_bytes(); }
  __device__ void localize(auto stage) { reduction.localize(stage), targets.localize(stage); }
  __device__ void end(float sum) const { reduction.leave_partial(sum); }

  __device__ Row begin(int64_t row) const {
    if constexpr (kProbabilities) {
      return {reduction.weigh(row)};
    } else {
      const auto label = targets[row];
      return {reduction.weigh(row, label.ignored), label.id, options.target_share * label.weight};
    }
  }

  // Whether the part of t that is not tied to a class id differs from class to class.
  __device__ bool uneven() const {
    return kProbabilities || (!kUsual && smooth() && options.class_weight);
  }
  __device__ bool capped() const { return !kUsual && options.softcap != 0; }
  __device__ bool smooth() const { return options.uniform_share != 0; }

  template <int N>
  __device__ void spread_targets(const Chunk<N>& chunk, float (&t)[N]) const {
#pragma unroll
    for (int k = 0; k < N; ++k) {
      t[k] = options.uniform_share;
      if constexpr (kProbabilities) t[k] += options.target_share * chunk.y[k];
    }
    if (!options.class_weight) return;
    const float* weights = options.class_weight + chunk.first;
    if constexpr (N % kPerPack<float> == 0) {
      if (chunk.step == 1 && reinterpret_cast<uintptr_t>(weights) % kPackBytes == 0) {
        const auto pack = *reinterpret_cast<const Pack<float, N>*>(weights);
#pragma unroll
        for (int k = 0; k < N; ++k) t[k] *= pack.at[k];
        return;
      }
    }
#pragma unroll
    for (int k = 0; k < N; ++k) t[k] *= __ldg(weights + k * chunk.step);
  }

  template <int N>
  __device__ void cap(Chunk<N>& chunk) const {
    if (!capped()) [[likely]]
      return;
    // Under half of `tanhf`'s instructions, for an error of 2e-7 times the cap.
    constexpr float kLargestCap = 64;
    if (kNarrow && N % 2 == 0 && options.softcap <= kLargestCap) {
      // |tanh(u)| = 2 / (1 + exp(-2|u|)) - 1. Two elements share a reciprocal, which is slow.
      const float rate = -2 * kLog2E * inverse_softcap, top = options.softcap;
#pragma unroll
      for (int k = 1; k < N; k += 2) {
        float &x = chunk.x[k - 1], &y = chunk.x[k];
        const float a = 1 + fast_exp2(fabsf(x) * rate), b = 1 + fast_exp2(fabsf(y) * rate);
        const float shared = 2 * top * fast_reciprocal(a * b);
        x = copysignf(shared * b - top, x), y = copysignf(shared * a - top, y);
      }
    } else {
#pragma unroll
      for (float& x : chunk.x) x = options.softcap * tanhf(x * inverse_softcap);
    }
  }

  template <int N>
  __device__ void add(const Row& row, Stats& stats, Chunk<N> chunk) const {
    cap(chunk);
    stats.distance += stats.mass * stats.softmax.add(chunk.x);
    if (uneven()) {
      float t[N];
      spread_targets(chunk, t);
#pragma unroll
      for (int k = 0; k < N; ++k) stats.add_target(t[k], chunk.x[k]);
    } else if (smooth()) {
#pragma unroll
      for (float x : chunk.x) stats.distance -= options.uniform_share * (x - stats.softmax.max);
      stats.mass += N * options.uniform_share;
    }
    if (!kProbabilities && chunk.has(row.label)) [[unlikely]] {
      float logit = chunk.x[0];
#pragma unroll
      for (int k = 1; k < N; ++k) logit = chunk.holds(k, row.label) ? chunk.x[k] : logit;
      stats.add_target(row.label_target, logit);
    }
  }

  static __device__ Stats merge(Stats stats, int width) {
    if (width == 1) return stats;
    const float rise = stats.softmax.merge_lanes(width);
    stats.distance = lane_sum(stats.distance + stats.mass * rise, width);
    stats.mass = lane_sum(stats.mass, width);
    return stats;
  }

  __device__ float finish(Row& row, Stats stats, int64_t index, bool leader) const {
    // A row of -inf that no target weighs on has loss 0.
    const float sum = stats.softmax.sum == 0 && stats.mass == 0 ? 1 : stats.softmax.sum;
    const float log_sum = kNarrow ? fast_log(sum) : logf(sum);
    float loss = stats.distance + stats.mass * log_sum, pull = stats.mass;
    if (options.z_loss != 0) {
      const float log_partition = stats.softmax.max + log_sum;
      loss += options.z_loss * log_partition * log_partition;
      pull += 2 * options.z_loss * log_partition;
    }
    const bool bad = !kProbabilities && row.label < 0;
    loss = reduction.report(index, row.weight, bad ? NAN : loss, leader);
    if (bad) row.weight = {};
    row.max = stats.softmax.max;
    row.even = uneven() ? 0 : row.weight.gradient * options.uniform_share;
    row.gain = row.weight.gradient * pull * fast_reciprocal(sum);
    return loss;
  }

  template <int N>
  __device__ void map(const Row& row, Chunk<N>& chunk) const {
    cap(chunk);
    float gradient[N];
#pragma unroll
    for (int k = 0; k < N; ++k) gradient[k] = row.gain * fast_exp(chunk.x[k] - row.max) - row.even;
    if (uneven()) {
      float t[N];
      spread_targets(chunk, t);
#pragma unroll
      for (int k = 0; k < N; ++k) gradient[k] -= row.weight.gradient * t[k];
    }
    // One branch for all that is rare keeps the usual path short.
    const bool labelled = !kProbabilities && chunk.has(row.label);
    if (labelled | capped() | !row.weight.live()) [[unlikely]] {
      if (labelled) {
        const float pull = row.weight.gradient * row.label_target;
#pragma unroll
        for (int k = 0; k < N; ++k) {
          if (chunk.holds(k, row.label)) gradient[k] -= pull;
        }
      }
      if (capped()) {
#pragma unroll
        for (int k = 0; k < N; ++k) {
          const float tanh = chunk.x[k] * inverse_softcap;
          gradient[k] *= 1 - tanh * tanh;
        }
      }
      if (!row.weight.live()) {
#pragma unroll
        for (float& each : gradient) each = 0;
      }
    }
#pragma unroll
    for (int k = 0; k < N; ++k) chunk.x[k] = gradient[k];
  }

  Reduction reduction;
  Targets targets;
  CrossEntropyOptions options;
  float inverse_softcap;
};

}  // namespace kerasops

// Multi-class hinge loss: loss and gradient from one read of the scores and one write.
// The size regimes are those of common/rows.cuh.
#include "kernels/common/row_loss.cuh"

namespace kerasops {
namespace {

template <class T>
struct MultiMargin : RowOp<T> {
  struct Row {
    RowWeight weight;
    int label;
    float bar;   // A class's hinge is bar + its score.
    float gain;  // From the sum of the terms to the loss; after `finish`, to the gradient.
    float label_gradient;  // Set by `finish`.
  };

  // Over the hinges. The slope of a term, less the factor p, is 1 or the hinge itself.
  struct Stats {
    float terms = 0, slopes = 0;
  };

  __device__ bool idle() const { return reduction.idle(); }
  static constexpr bool kHasSides = true;
  int side_bytes() const { return reduction.side_bytes() + labels.side_bytes(); }
  __device__ void localize(auto stage) { reduction.localize(stage), labels.localize(stage); }
  __device__ void end(float sum) const { reduction.leave_partial(sum); }

  __device__ Row begin(int64_t row) const {
    const auto label = labels[row];
    return {reduction.weigh(row, label.ignored), label.id, 0, label.weight * inverse_classes};
  }

  __device__ void look(Row& row, auto element) const {
    row.bar = margin - element(max(row.label, 0));
  }

  // The test is written so that NaN passes.
  static __device__ float hinge(const Row& row, float score) {
    const float excess = row.bar + score;
    return excess <= 0 ? 0 : excess;
  }

  __device__ float slope(float hinge) const { return squared ? hinge : hinge != 0; }

  // Few chunks hold the label, so the others are spared the search for it.
  template <int N>
  static __device__ void set_at_label(const Row& row, const Chunk<N>& chunk, float (&values)[N],
                                      float value) {
    if (!chunk.has(row.label)) return;
#pragma unroll
    for (int k = 0; k < N; ++k) values[k] = chunk.holds(k, row.label) ? value : values[k];
  }

  template <int N>
  __device__ void add(const Row& row, Stats& stats, const Chunk<N>& chunk) const {
    float hinges[N];
#pragma unroll
    for (int k = 0; k < N; ++k) hinges[k] = hinge(row, chunk.x[k]);
    set_at_label(row, chunk, hinges, 0);
#pragma unroll
    for (float each : hinges) {
      stats.terms += slope(each) * each;
      stats.slopes += slope(each);
    }
  }

  static __device__ Stats merge(Stats stats, int width) {
    return {lane_sum(stats.terms, width), lane_sum(stats.slopes, width)};
  }

  __device__ float finish(Row& row, Stats stats, int64_t index, bool leader) const {
    const bool bad = row.label < 0;
    const float loss =
        reduction.report(index, row.weight, bad ? NAN : row.gain * stats.terms, leader);
    if (bad) row.weight = {};
    row.gain *= row.weight.gradient * (squared ? 2 : 1);
    row.label_gradient = row.weight.live() ? -row.gain * stats.slopes : 0;
    return loss;
  }

  template <int N>
  __device__ void map(const Row& row, Chunk<N>& chunk) const {
#pragma unroll
    for (float& x : chunk.x) x = row.weight.live() ? row.gain * slope(hinge(row, x)) : 0;
    set_at_label(row, chunk, chunk.x, row.label_gradient);
  }

  Reduction reduction;
  ClassLabels labels;
  float margin, inverse_classes;
  bool squared;
};

void launch_multi_margin(const Args& args) {
  const RowShape shape(args);
  if (shape.length == 0) throw std::invalid_argument("`predictions` must have a class.");
  dispatch_float(args, "predictions", [&]<class T>() {
    const MultiMargin<T> op{{args.data<T>("predictions"), nullptr, args.optional<T>("gradient")},
                            Reduction(args, shape.rows),
                            ClassLabels(args, shape.length),
                            float(args.option("margin")),
                            1.0f / shape.length,
                            args.option("p") == 2};
    launch_loss(args, op.reduction, op.labels, [&] { return launch_loss_rows(args, op, shape); });
  });
}

const Registration multi_margin(
    "multi_margin",
    loss_signature(std::string("predictions:T[*O,c,*I]") + ClassLabels::kInputs, "[*O,*I]",
                   "[*O,c,*I]", std::string("p:int margin:float") + ClassLabels::kOptions),
    launch_multi_margin, kRowLossTraits);

}  // namespace
}  // namespace kerasops

// The skeleton of every loss that is a sum of independent terms.
//
// No term waits for its row, so the tensors stream through once whatever their shape: a thread
// takes 16-byte packs of predictions. An op supplies:
//
//   kWidth                          The terms in such a pack.
//   kDepth                          The packs that a thread has in flight.
//   kSparse                         Whether y is mostly 0, and `term` then much shorter.
//   void load(Span, x[], y[])       The two numbers that each term depends on.
//   Term term(x, y)
//   void store(Span, gradient[])    Writes the gradients that are wanted, given those of x.
#pragma once

#include "kernels/common/loss.cuh"
#include "kernels/common/span.cuh"

namespace kerasops {

struct Term {
  float loss, slope;
};

// Terms laid out as (outer, length, inner). A row is the `length` terms at one (outer, inner).
struct Terms {
  __device__ int64_t row(int64_t term) const {
    if (length == 1) return term;
    if (inner == 1) return length.quotient(term);
    const int64_t line = inner.quotient(term);
    return term - (line - length.quotient(line)) * inner;
  }

  __device__ int64_t start(int64_t row) const {
    return inner == 1 ? row * length : row + inner.quotient(row) * inner * (length - 1);
  }

  int64_t count;
  Divisor length = 1, inner = 1;
  PerRow<bool> mask;  // Over the leading axes of the terms.
};

namespace terms {

constexpr int kThreads = 256;

template <int N>
__device__ void weigh(const Reduction& reduction, const Terms& terms, Span span,
                      RowWeight (&weights)[N]) {
  const Run<N> own = Run<N>::from(span.first, span.count);
  const int64_t last = span.first + span.count - 1;
  const int64_t first_row = terms.row(span.first), last_row = terms.row(last);
  // Rows run in order, unless the span passes the end of the inner axes.
  const bool in_order = terms.inner == 1 || last_row - first_row == span.count - 1;
  if (in_order && reduction.alike(first_row, last_row)) {
    weights[0] = reduction.weigh(first_row);
#pragma unroll
    for (int k = 1; k < N; ++k) weights[k] = weights[0];
  } else if (!in_order && terms.inner > INT32_MAX) {
#pragma unroll
    for (int k = 0; k < N; ++k)
      weights[k] = reduction.weigh(terms.row(span.first + own.offsets[k]));
  } else {
    Run<N> rows = terms.inner == 1 ? own.in_groups_of(terms.length) : own;
    if (!in_order) {
      const Run<N> lines = own.in_groups_of(terms.inner), slabs = lines.in_groups_of(terms.length);
#pragma unroll
      for (int k = 1; k < N; ++k) {
        rows.offsets[k] += (slabs.offsets[k] - lines.offsets[k]) * int(terms.inner);
      }
    }
    float losses[N], upstream[N];
    bool kept[N];
    reduction.weights.gather(first_row, rows.offsets, losses);
    reduction.upstream.gather(first_row, rows.offsets, upstream);
    reduction.mask.gather(first_row, rows.offsets, kept);
    const float factor = reduction.factor();
#pragma unroll
    for (int k = 0; k < N; ++k) {
      weights[k] = {kept[k] ? losses[k] : 0, losses[k] * (upstream[k] * factor)};
    }
  }
  if (!terms.mask.present()) return;
  bool kept[N];
  terms.mask.gather_run(own, kept);
#pragma unroll
  for (int k = 0; k < N; ++k) weights[k].loss = kept[k] ? weights[k].loss : 0;
}

// Writes the span's results, and returns the sum of its weighted terms. `weight_of(k)` is a term's.
template <class Op, int N>
__device__ float finish(const Op& op, const Reduction& reduction, Span span, const float (&x)[N],
                        const float (&y)[N], auto weight_of) {
  Term results[N];
  bool zeros = Op::kSparse;
#pragma unroll
  for (float each : y) zeros &= each == 0;
  // A warp that took both ways would be slower than one that takes the long way.
  if (Op::kSparse && span.packed) zeros = __all_sync(kAllLanes, zeros);
  if (zeros) {
#pragma unroll
    for (int k = 0; k < N; ++k) results[k] = op.term(x[k], 0);
  } else {
#pragma unroll
    for (int k = 0; k < N; ++k) results[k] = op.term(x[k], y[k]);
  }
  float losses[N], gradients[N], sum = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) {
    const RowWeight weight = weight_of(k);
    losses[k] = weight.live() ? weight.loss * results[k].loss : 0;
    gradients[k] = weight.live() ? weight.gradient * results[k].slope : 0;
    if (k < span.count) sum += losses[k];
  }
  span.store(reduction.losses, losses);
  op.store(span, gradients);
  return sum;
}

// How the terms' weights differ. Each kind takes more instructions and registers than the last.
enum class Weights {
  kNone,    // There are no weights or masks, and all terms have one upstream gradient.
  kSteady,  // Long runs of terms weigh the same.
  kAny,
};

// `kAny` takes the registers that more packs would need.
template <class Op, Weights kWeights, int kDepth = kWeights == Weights::kAny ? 1 : Op::kDepth>
__global__ void __launch_bounds__(kThreads, kWeights != Weights::kAny ? 0
                                            : Op::kWidth > 4          ? 4
                                                                      : 5)
    each_term(Op op, Reduction reduction, Terms terms, bool aligned) {
  if (reduction.idle()) return;
  using enum Weights;
  constexpr int N = Op::kWidth, kStep = kThreads * N, kTile = kDepth * kStep;
  const float slope = kWeights == kNone ? reduction.upstream.get(0, 1) * reduction.factor() : 0;
  if (kWeights != kNone) reduction.settle();
  auto steady = [&](int64_t first, int count) {
    return kWeights != kSteady ||
           reduction.alike(terms.length.quotient(first), terms.length.quotient(first + count - 1));
  };
  auto common_weight = [&](int64_t term) {
    return kWeights == kSteady ? reduction.weigh(terms.length.quotient(term)) : RowWeight{1, slope};
  };
  float sum = 0, x[kDepth][N], y[kDepth][N];
  auto take = [&](Span span, int d, RowWeight common) {
    RowWeight weights[N];
    if constexpr (kWeights == kAny) weigh(reduction, terms, span, weights);
    sum += finish(op, reduction, span, x[d], y[d],
                  [&](int k) { return kWeights == kAny ? weights[k] : common; });
  };

  for (int64_t tile = int64_t(blockIdx.x) * kTile; tile < terms.count;
       tile += int64_t(gridDim.x) * kTile) {
    const int64_t first = tile + threadIdx.x * N;
    if (aligned && tile + kTile <= terms.count && steady(tile, kTile)) {
      const RowWeight common = common_weight(tile);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) op.load({first + d * kStep, N, true}, x[d], y[d]);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) take({first + d * kStep, N, true}, d, common);
      continue;
    }
#pragma unroll 1
    for (int64_t at = first; at < min(tile + kTile, terms.count); at += kStep) {
      Span span = Span::clipped(at, N, terms.count);
      // Where a run ends within the span, its terms go one by one.
      const int parts = steady(at, span.count) ? 1 : span.count;
      if (parts > 1) span.count = 1;
#pragma unroll 1
      for (; span.first < at + parts; ++span.first) {
        op.load(span, x[0], y[0]);
        take(span, 0, common_weight(span.first));
      }
    }
  }
  reduction.leave_partial(sum);
}

}  // namespace terms

// Returns the number of blocks. `aligned` is about the op's tensors. `reduction.losses` may be set
// only if each row is one term.
template <class Op>
int64_t launch_terms(const Args& args, const Op& op, const Reduction& reduction, const Terms& terms,
                     bool aligned, int64_t max_blocks = kMaxPartials) {
  const int64_t tiles = ceil_div(terms.count, terms::kThreads * Op::kWidth * Op::kDepth);
  const int64_t blocks = std::min({tiles, reduction.max_blocks(), max_blocks});
  constexpr int kLongRun = 4096;  // Most tiles then lie within one.
  const bool plain =
      !reduction.weights.present() && !reduction.mask.present() && reduction.uniform();
  const bool steady = terms.inner == 1 && terms.length > 0 &&
                      reduction.lasts(ceil_div<int64_t>(kLongRun, terms.length));
  using enum terms::Weights;
  const auto kernel = terms.mask.present() || !(plain || steady) ? terms::each_term<Op, kAny>
                      : plain                                    ? terms::each_term<Op, kNone>
                                                                 : terms::each_term<Op, kSteady>;
  launch(args, kernel, {blocks, terms::kThreads}, op, reduction, terms,
         aligned && pack_aligned(reduction.losses));
  return blocks;
}

}  // namespace kerasops

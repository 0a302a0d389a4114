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

// Writes the span's results, and returns the sum of its weighted terms.
template <class Op, int N>
__device__ float finish(const Op& op, const Reduction& reduction, Span span, const float (&x)[N],
                        const float (&y)[N], const RowWeight (&weights)[N]) {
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
    const RowWeight weight = weights[k];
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
  kNone,   // There are no weights or masks, and all terms have one upstream gradient.
  kRuns,   // Runs of `run` terms weigh the same, and a tile meets at most two.
  kPacks,  // The same, but only a pack meets at most two. `terms.mask` may be present.
  kAny,
};

// 0 leaves the registers to the compiler, where it takes few enough.
template <class Op, Weights kWeights>
constexpr int kLeastBlocks = kWeights == Weights::kAny ? (Op::kWidth > 4 ? 4 : 5)
                             : kWeights == Weights::kRuns && Op::kDepth > 1 && Op::kWidth > 4 ? 4
                                                                                              : 0;

// Weighing each pack takes the registers that more packs would need.
template <class Op, Weights kWeights, int kDepth = kWeights >= Weights::kPacks ? 1 : Op::kDepth>
__global__ void __launch_bounds__(kThreads, kLeastBlocks<Op, kWeights>)
    each_term(Op op, Reduction reduction, Terms terms, Divisor run, bool aligned) {
  if (reduction.idle()) return;
  using enum Weights;
  constexpr int N = Op::kWidth, kStep = kThreads * N, kTile = kDepth * kStep;
  const float slope = kWeights == kNone ? reduction.upstream.get(0, 1) * reduction.factor() : 0;
  if (kWeights != kNone) reduction.settle();
  float sum = 0, x[kDepth][N], y[kDepth][N];
  for (int64_t tile = int64_t(blockIdx.x) * kTile; tile < terms.count;
       tile += int64_t(gridDim.x) * kTile) {
    const int64_t first = tile + threadIdx.x * N, end = min(tile + kTile, terms.count);
    auto take = [&](Span span, const auto& x, const auto& y) {
      RowWeight weights[N];
      if constexpr (kWeights == kAny) {
        weigh(reduction, terms, span, weights);
      } else {
        RowWeight early{1, slope}, late = early;
        int boundary = 0;
        if constexpr (kWeights != kNone) {
          constexpr bool kByTile = kWeights == kRuns;
          auto weight_of = [&](int64_t term) {
            const bool masked = !kByTile && !terms.mask.get(term, true);
            return reduction.weigh(terms.length.quotient(term), masked);
          };
          const int64_t last = (kByTile ? end : span.first + span.count) - 1;
          early = late = weight_of(last);
          if (kByTile || run % N) {
            early = weight_of(kByTile ? tile : span.first);
            boundary = max(run.quotient(last) * run - span.first, int64_t(0));
          }
        }
#pragma unroll
        for (int k = 0; k < N; ++k) weights[k] = k < boundary ? early : late;
      }
      sum += finish(op, reduction, span, x, y, weights);
    };
    if (aligned && tile + kTile <= terms.count) {
#pragma unroll
      for (int d = 0; d < kDepth; ++d) op.load({first + d * kStep, N, true}, x[d], y[d]);
#pragma unroll
      for (int d = 0; d < kDepth; ++d) take({first + d * kStep, N, true}, x[d], y[d]);
      continue;
    }
#pragma unroll 1
    for (int64_t at = first; at < end; at += kStep) {
      const Span span = Span::clipped(at, N, terms.count);
      op.load(span, x[0], y[0]);
      take(span, x[0], y[0]);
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
  constexpr int kTile = terms::kThreads * Op::kWidth * Op::kDepth;
  // A block that weighs each pack takes many tiles, to repay its start and its sum.
  constexpr int kWeighingBlocksPerSM = 32;
  const int64_t run =
      terms.inner == 1 ? std::min(reduction.run() * terms.length, terms.mask.run(terms.count)) : 1;
  const bool plain = !reduction.weights.present() && !reduction.mask.present() &&
                     !terms.mask.present() && reduction.uniform();
  const bool by_tile = run >= kTile && !terms.mask.present();
  if (!plain && !by_tile) {
    max_blocks = std::min<int64_t>(max_blocks, kWeighingBlocksPerSM * multiprocessors());
  }
  const int64_t blocks =
      std::min({ceil_div(terms.count, kTile), reduction.max_blocks(), max_blocks});
  using enum terms::Weights;
  const auto kernel = plain               ? terms::each_term<Op, kNone>
                      : by_tile           ? terms::each_term<Op, kRuns>
                      : run >= Op::kWidth ? terms::each_term<Op, kPacks>
                                          : terms::each_term<Op, kAny>;
  launch(args, kernel, {blocks, terms::kThreads}, op, reduction, terms, run,
         aligned && pack_aligned(reduction.losses));
  return blocks;
}

}  // namespace kerasops

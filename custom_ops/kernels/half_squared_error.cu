// Half squared error: a reduced loss and its gradient from one read of both inputs and one write,
// whatever the shape (common/terms.cuh). Only per-sample losses need sums over rows:
//
//   many rows        The regimes of common/rows.cuh.
//   a few long rows  Blocks sum pieces of a row, and a second kernel adds the pieces. Unlike those
//                    of common/pieces.cuh, such a row may be a whole tensor of over 2^30 elements.
#include "kernels/common/rows.cuh"
#include "kernels/common/terms.cuh"

namespace kerasops {
namespace {

constexpr int kPieceThreads = 256;
constexpr int kLoadsInFlight = 16;
constexpr int kMinPiece = 2 * kLoadsInFlight * kPieceThreads;  // Repays a block's start and sum.

template <class T, class U>
struct SquaredError {
  static constexpr int kWidth = kPerPack<T>;
  static constexpr int kDepth = 1;
  static constexpr bool kSparse = false;

  __device__ void load(Span span, float (&x)[kWidth], float (&y)[kWidth]) const {
    span.load(predictions, x);
    span.load(targets, y);
  }

  __device__ Term term(float x, float y) const { return {0.5f * (x - y) * (x - y), x - y}; }

  __device__ void store(Span span, const float (&slopes)[kWidth]) const {
    span.store(gradient, slopes);
    span.store(target_gradient, slopes, -1);
  }

  const T* predictions;
  const U* targets;
  T* gradient;
  U* target_gradient;
};

// The sum of squared errors over a chunk of the row that starts at element `start`.
template <int N>
__device__ float squares(const Chunk<N>& chunk, const Terms& terms, int64_t start) {
  float errors[N], sum = 0;
#pragma unroll
  for (int k = 0; k < N; ++k) errors[k] = chunk.x[k] - chunk.y[k];
  if (terms.mask.present()) {
    const int64_t first = start + chunk.first * terms.inner, step = chunk.step * terms.inner;
    bool kept[N];
    if (step == 1) {
      terms.mask.gather_run(Run<N>::from(first), kept);
    } else {
#pragma unroll
      for (int k = 0; k < N; ++k) kept[k] = terms.mask.get(first + k * step, true);
    }
#pragma unroll
    for (int k = 0; k < N; ++k) errors[k] = kept[k] ? errors[k] : 0;
  }
#pragma unroll
  for (float error : errors) sum += error * error;
  return sum;
}

template <class T, class U>
struct RowSums : RowOp<T, U> {
  struct Row {
    RowWeight weight;
    int64_t start;
  };

  struct Stats {
    float sum = 0;
  };

  bool reads_along() const { return terms.mask.present(); }
  static constexpr bool kHasSides = true;
  int side_bytes() const { return reduction.side_bytes(); }
  __device__ void localize(auto stage) { reduction.localize(stage); }

  __device__ Row begin(int64_t row) const { return {reduction.weigh(row), terms.start(row)}; }

  template <int N>
  __device__ void add(const Row& row, Stats& stats, const Chunk<N>& chunk) const {
    stats.sum += squares(chunk, terms, row.start);
  }

  static __device__ Stats merge(Stats stats, int width) { return {lane_sum(stats.sum, width)}; }

  __device__ float finish(Row& row, Stats stats, int64_t index, bool leader) const {
    return reduction.report(index, row.weight, 0.5f * stats.sum, leader);
  }

  template <int N>
  __device__ void map(const Row&, Chunk<N>&) const {}

  Reduction reduction;
  Terms terms;
};

// Neighbouring blocks take the same piece of neighbouring rows, which may share cache lines.
template <class T, class U>
__global__ void __launch_bounds__(kPieceThreads)
    sum_pieces(const T* predictions, const U* targets, Terms terms, int rows, int64_t piece,
               float* sums) {
  constexpr int kStride = kLoadsInFlight * kPieceThreads;
  const int64_t from = blockIdx.x / rows * piece, end = min(from + piece, int64_t(terms.length));
  const int64_t row_start = terms.start(blockIdx.x % rows);
  float sum = 0;
  auto add = [&]<int N>(int64_t at, Chunk<N> chunk) {
    const int64_t start = row_start + at * terms.inner;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      chunk.x[k] = float(predictions[start + chunk.index(k) * terms.inner]);
      chunk.y[k] = float(targets[start + chunk.index(k) * terms.inner]);
    }
    sum += squares(chunk, terms, start);
  };
  int64_t at = from + threadIdx.x;
  for (; at + kStride - kPieceThreads < end; at += kStride) {
    add(at, Chunk<kLoadsInFlight>{0, kPieceThreads});
  }
  for (; at < end; at += kPieceThreads) add(at, Chunk<1>{0, 1});
  sum = block_sum(sum);
  if (threadIdx.x == 0) sums[blockIdx.x] = sum;
}

// One block per row.
__global__ void __launch_bounds__(kPieceThreads)
    add_pieces(Reduction reduction, const float* sums, int pieces) {
  float sum = 0;
  for (int piece = threadIdx.x; piece < pieces; piece += kPieceThreads) {
    sum += sums[piece * gridDim.x + blockIdx.x];
  }
  sum = block_sum(sum);
  reduction.report(blockIdx.x, reduction.weigh(blockIdx.x), 0.5f * sum, threadIdx.x == 0);
}

template <class T, class U>
void launch_row_sums(const Args& args, const SquaredError<T, U>& op, const Reduction& reduction,
                     const Terms& terms) {
  constexpr int kFewRows = 512;  // From here on, whole rows fill the GPU.
  const int64_t rows = reduction.rows;
  if (rows == 0) return;
  if (rows >= kFewRows || terms.length < 2 * kMinPiece) {
    launch_rows(args, RowSums<T, U>{{op.predictions, op.targets}, reduction, terms},
                RowShape(rows / terms.inner, terms.length, terms.inner));
    return;
  }
  const int64_t piece =
      ceil_div<int64_t>(terms.length, kMinPiece * (kMaxPartials / rows)) * kMinPiece;
  const int pieces = ceil_div<int64_t>(terms.length, piece);
  auto* sums = static_cast<float*>(args.workspace());
  launch(args, sum_pieces<T, U>, {rows * pieces, kPieceThreads}, op.predictions, op.targets, terms,
         rows, piece, sums);
  launch(args, add_pieces, {rows, kPieceThreads}, reduction, sums, pieces);
}

void launch_squared_error(const Args& args, int64_t length, int64_t inner) {
  const Array& mask = args.array("inner_mask");
  const int64_t rows = args.size("O") * inner, count = rows * length;
  if (mask.present && count && (mask.count() == 0 || count % mask.count())) {
    throw std::invalid_argument("`inner_mask` must cover the leading axes of `predictions`.");
  }
  const Terms terms{count, length, inner, {mask, count}};
  Reduction reduction(args, rows);
  dispatch_float(args, "predictions", [&]<class T>() {
    dispatch_float_or<T>(args, "labels", "predictions", [&]<class U>() {
      const SquaredError<T, U> op{args.data<T>("predictions"), args.data<U>("labels"),
                                  args.optional<T>("gradient"),
                                  args.optional<U>("labels_gradient")};
      launch_loss(args, reduction, EveryRow(), [&]() -> int64_t {
        if (reduction.losses && length != 1) {
          launch_row_sums(args, op, reduction, terms);
          reduction.losses = nullptr;
          if (!reduction.partials && !op.gradient && !op.target_gradient) return 0;
        }
        return launch_terms(
            args, op, reduction, terms,
            pack_aligned(op.predictions, op.targets, op.gradient, op.target_gradient));
      });
    });
  });
}

std::string signature(const std::string& shape, const std::string& rows) {
  return loss_signature("predictions:T" + shape + " labels:U" + shape + " inner_mask:bool[*O,*m]?",
                        rows, shape, "axis:int", "labels_gradient:U" + shape);
}

void over_last_axes(const Args& args) { launch_squared_error(args, args.size("f"), 1); }
void over_middle_axis(const Args& args) {
  launch_squared_error(args, args.size("c"), args.size("i"));
}

const Registration last_axes("half_squared_error", signature("[*O,*f]", "[*O]"), over_last_axes,
                             kLossTraits);
const Registration middle_axis("half_squared_error_along", signature("[*O,c,*i]", "[*O,*i]"),
                               over_middle_axis, kLossTraits);

}  // namespace
}  // namespace kerasops

// What the fused head runs between its matmuls.
//
//   head_rows   Cross-entropy on a chunk of logits: one read, and one write in their place.
//               Long 16-bit rows take `lean_rows`, and all others the regimes of common/rows.cuh.
//   refit       Scales, rounds, and pads or trims a matrix: one read and one write. Given the
//               same matrix twice, it scales in place, and does nothing for a factor of 1.
#include "kernels/common/cross_entropy.cuh"

namespace kerasops {
namespace {

// What metrics need of each row. All are null, or none.
struct Scores {
  float* surprise;  // -log(probability of the label).
  float* ahead;     // Classes with a larger logit than the label's.
  float* tied;      // Classes with the same logit and a lower id.
};

// Cross-entropy over the first `classes` columns. The others are there to align the matmuls.
template <class T, bool kScored>
struct HeadRows : RowOp<T> {
  using Loss = CrossEntropy<T, NoSecond, ClassLabels>;

  struct Row {
    typename Loss::Row loss;
    float label_logit;
  };

  struct Stats {
    typename Loss::Stats loss;
    float ahead = 0, tied = 0;
  };

  __device__ Row begin(int64_t index) const {
    Row row{loss.begin(index)};
    // No thread overwrites a row before all have merged their Stats, which depend on this.
    if (kScored) row.label_logit = float(this->first[index * width + max(row.loss.label, 0)]);
    return row;
  }

  template <int N>
  __device__ void add_classes(const Row& row, Stats& stats, const Chunk<N>& chunk) const {
    loss.add(row.loss, stats.loss, chunk);
    if (!kScored) return;
    const int to_label = row.loss.label - chunk.first;
#pragma unroll
    for (int k = 0; k < N; ++k) {
      stats.ahead += chunk.x[k] > row.label_logit;
      if (chunk.x[k] == row.label_logit && k * chunk.step < to_label) stats.tied += 1;
    }
  }

  template <int N>
  __device__ void add(const Row& row, Stats& stats, const Chunk<N>& chunk) const {
    if (chunk.index(N - 1) < classes) return add_classes(row, stats, chunk);
#pragma unroll
    for (int k = 0; k < N - 1; ++k) {
      if (chunk.index(k) < classes) add_classes(row, stats, single(chunk, k));
    }
  }

  static __device__ Stats merge(Stats stats, int lanes) {
    stats.loss = Loss::merge(stats.loss, lanes);
    if (!kScored) return stats;
    return {stats.loss, lane_sum(stats.ahead, lanes), lane_sum(stats.tied, lanes)};
  }

  __device__ float finish(Row& row, Stats stats, int64_t index, bool leader) const {
    if (kScored && leader) {
      Chunk<1> label{0, 1, {row.label_logit}};
      loss.cap(label);
      scores.surprise[index] = stats.loss.softmax.max - label.x[0] + logf(stats.loss.softmax.sum);
      scores.ahead[index] = stats.ahead;
      scores.tied[index] = stats.tied;
    }
    return loss.finish(row.loss, stats.loss, index, leader);
  }

  template <int N>
  __device__ void map(const Row& row, Chunk<N>& chunk) const {
    if (chunk.index(N - 1) < classes) return loss.map(row.loss, chunk);
#pragma unroll
    for (int k = 0; k < N; ++k) {
      Chunk<1> one = single(chunk, k);
      if (one.first < classes) loss.map(row.loss, one);
      chunk.x[k] = one.first < classes ? one.x[0] : 0;
    }
  }

  template <int N>
  static __device__ Chunk<1> single(const Chunk<N>& chunk, int k) {
    return {chunk.index(k), 1, {chunk.x[k]}};
  }

  Loss loss;
  Scores scores;
  int classes, width;
};

constexpr float kExpScale = 14;  // In bits. Stored exponentials use all of float16's range.

// Between large matmuls the GPU is at its power limit and its clock is low, so that instructions
// and not bytes bound the general kernel. This one takes each exponential once and keeps it, in
// float16, where the logit was. Packs with the label or with padding take the general way.
// A cluster of `blocks` owns a row, and each of them a slice of `slice` packs.
template <class T, bool kScored>
__global__ void __launch_bounds__(rows::kThreads, 4)
    lean_rows(HeadRows<T, kScored> op, int blocks, int slice) {
  using Op = HeadRows<T, kScored>;
  using Pair = std::conditional_t<std::is_same_v<T, __half>, __half2, __nv_bfloat162>;
  constexpr int N = kPerPack<T>;
  uint4* const shared = shared_packs();  // A thread touches only its own packs.
  const int block_bits = __ffs(blocks) - 1;
  const int64_t index = blockIdx.x >> block_bits;
  const int first = (blockIdx.x & (blocks - 1)) * slice, end = min(first + slice, op.width / N);
  const int own = first + threadIdx.x, step = blockDim.x;
  const int64_t start = index * op.width;
  auto held = [&]<class U>(int at) -> U& { return reinterpret_cast<U*>(shared)[at - first]; };
  auto logits = [&](int at) -> Pack<T>& { return held.template operator()<Pack<T>>(at); };
  auto powers = [&](int at) -> Pack<__half>& { return held.template operator()<Pack<__half>>(at); };
  auto pairs = [&](int at) { return held.template operator()<Pack<Pair>>(at); };
  auto chunk_at = [&](int at) {
    Chunk<N> chunk{at * N, 1};
    unpack(logits(at), chunk.x);
    return chunk;
  };

  for (int at = own; at < end; at += step) start_copy(&logits(at), op.first + start + at * N);
  __shared__ ClusterMail<typename Op::Stats> mail;
  if (blocks > 1) mail.open();
  typename Op::Row row = op.begin(index);
  const int label_pack = max(row.loss.label, 0) / N, plain_end = min(end, op.classes / N);
  auto each_plain = [&](auto visit) {
#pragma unroll 2
    for (int at = own; at < plain_end; at += step) {
      if (at != label_pack) visit(at);
    }
  };
  auto each_other = [&](auto visit) {
    const bool has_label =
        label_pack >= own && label_pack < plain_end && (label_pack - own) % step == 0;
    const int beyond = own + ceil_div(max(plain_end - own, 0), step) * step;
#pragma unroll 1
    for (int at = has_label ? label_pack : beyond; at < end; at = max(at + step, beyond)) visit(at);
  };
  await_copies();

  const Pair label_logit{T(row.label_logit), T(row.label_logit)}, zero{T(0), T(0)};
  Pair tops{T(-INFINITY), T(-INFINITY)}, ahead = zero, tied = zero;
  each_plain([&](int at) {
    const Pack<Pair> pack = pairs(at);
#pragma unroll
    for (const Pair& pair : pack.at) {
      tops = __hmax2(tops, pair);
      if (kScored) ahead += __hgt2(pair, label_logit);
      if (kScored && at < label_pack) tied += __heq2(pair, label_logit);
    }
  });
  Chunk<1> top{0, 1, {fmaxf(float(tops.x), float(tops.y))}};
  op.loss.cap(top);
  const float own_max = fmaxf(top.x[0], -FLT_MAX);

  float sum = 0;
  each_plain([&](int at) {
    Chunk<N> chunk = chunk_at(at);
    op.loss.cap(chunk);
    float power[N];
#pragma unroll
    for (int k = 0; k < N; ++k)
      sum += power[k] = fast_exp2((chunk.x[k] - own_max) * kLog2E + kExpScale);
    if (op.loss.options.softcap != 0) {
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const float tanh = chunk.x[k] * op.loss.inverse_softcap;
        power[k] *= 1 - tanh * tanh;
      }
    }
    powers(at) = to_pack<__half>(power);
  });

  const float unit = exp2f(-kExpScale);
  typename Op::Stats stats{
      {{own_max, sum * unit}}, float(ahead.x) + float(ahead.y), float(tied.x) + float(tied.y)};
  each_other([&](int at) { op.add(row, stats, chunk_at(at)); });
  stats = rows::merge_in_block<Op>(stats, step);
  if (blocks > 1) stats = Op::merge(mail.swap(stats, blocks, 0), blocks);
  op.finish(row, stats, index, own == 0);

  const bool live = row.loss.weight.live();
  const float gain = row.loss.gain * fast_exp(own_max - row.loss.max) * unit;
  each_plain([&](int at) {
    float gradient[N];
    unpack(powers(at), gradient);
#pragma unroll
    for (float& x : gradient) x *= gain;
    store_streaming(op.output + start + at * N, live ? to_pack<T>(gradient) : Pack<T>{});
  });
  each_other([&](int at) {
    Chunk<N> chunk = chunk_at(at);
    op.map(row, chunk);
    store_streaming(op.output + start + at * N, to_pack<T>(chunk.x));
  });
}

template <class T, bool kScored>
void launch_head_rows(const Args& args, const HeadRows<T, kScored>& op, RowShape shape) {
  if constexpr (sizeof(T) == 2) {
    constexpr int kMinPacks = 4 * rows::kThreads;  // Shorter rows would leave threads idle.
    // Counts in bfloat16 are exact up to 256, and each of a pair's two meets half of a pack.
    constexpr int kMaxPacks = rows::kThreads * 256 / 4;
    constexpr int kSliceBytes = 64 << 10;  // Three blocks per SM overlap loads with stores.
    const int packs = op.width / kPerPack<T>;
    const int most = has_clusters(lean_rows<T, kScored>) ? kMaxCluster : 1;
    const int blocks =
        std::min(power_of_two_at_least(ceil_div(int64_t(packs) * kPackBytes, kSliceBytes)), most);
    const int slice = ceil_div(packs, blocks * kLinePacks) * kLinePacks;
    const bool fits = slice <= std::min(kMaxPacks, max_shared_bytes() / 2 / kPackBytes);
    const bool packed = op.width % kPerPack<T> == 0 && pack_aligned(op.first, op.output);
    if (op.output && op.loss.options.uniform_share == 0 && packed && packs >= kMinPacks && fits) {
      const Grid grid{shape.rows * blocks, rows::kThreads, slice * kPackBytes, blocks};
      return launch(args, lean_rows<T, kScored>, grid, op, blocks, slice);
    }
  }
  launch_rows(args, op, shape);
}

// Logits that may be overwritten by their gradient come as `reuse`, others as `logits`.
void head_rows(const Args& args) {
  const RowShape shape(args.size("O"), args.size("c"), 1);
  const double stated = args.option("classes");
  if (stated < 1 || stated > shape.length ||
      (args.has("class_weight") && args.size("k") != stated)) {
    throw std::invalid_argument("`classes` must fit the logits and `class_weight`.");
  }
  if (args.has("total") || args.has("count") || args.has("expectation")) {
    throw std::invalid_argument("This kernel has no `total`, `count` or `expectation`.");
  }
  const int classes = stated;
  const char* logits = args.has("reuse") ? "reuse" : "logits";
  dispatch_float(args, logits, [&]<class T>() {
    const RowOp<T> tensors{args.data<T>(logits), nullptr, args.optional<T>("gradient")};
    const CrossEntropyOptions options(args, classes);
    const CrossEntropy<T, NoSecond, ClassLabels> loss{tensors, Reduction(args, shape.rows),
                                                      ClassLabels(args, classes), options,
                                                      1 / options.softcap};
    if (args.has("surprise")) {
      const Scores scores{args.data<float>("surprise"), args.data<float>("ahead"),
                          args.data<float>("tied")};
      launch_head_rows(args, HeadRows<T, true>{tensors, loss, scores, classes, shape.length},
                       shape);
    } else {
      launch_head_rows(args, HeadRows<T, false>{tensors, loss, {}, classes, shape.length}, shape);
    }
  });
}

struct Matrix {
  int64_t rows, columns;
};

constexpr int kRefitThreads = 256;
constexpr int kRefitElements = 8;  // Per thread: whole packs of any type.

// Entries that `from` lacks become 0.
template <class T, class U>
__global__ void __launch_bounds__(kRefitThreads)
    refit_matrix(const T* from, Matrix old, U* to, Matrix fresh, const float* factor,
                 bool aligned) {
  constexpr int N = kRefitElements;
  const int64_t at = (int64_t(blockIdx.x) * kRefitThreads + threadIdx.x) * N;
  const int64_t count = fresh.rows * fresh.columns;
  if (at >= count) return;
  float values[N];
  if (aligned && old.columns == fresh.columns && at + N <= old.rows * old.columns) {
    unpack(*reinterpret_cast<const Pack<T, N>*>(from + at), values);
  } else {
    int64_t row = divide(at, fresh.columns), column = at - row * fresh.columns;
#pragma unroll
    for (float& value : values) {
      value = row < old.rows && column < old.columns ? float(from[row * old.columns + column]) : 0;
      if (++column == fresh.columns) column = 0, ++row;
    }
  }
  const float scale = factor ? *factor : 1;
  Pack<U, N> result;
#pragma unroll
  for (int k = 0; k < N; ++k) result.at[k] = U(values[k] * scale);
  if (aligned && at + N <= count) {
    *reinterpret_cast<Pack<U, N>*>(to + at) = result;
    return;
  }
#pragma unroll
  for (int k = 0; k < N; ++k) {
    if (at + k < count) to[at + k] = result.at[k];
  }
}

template <class T>
__global__ void __launch_bounds__(kRefitThreads)
    scale_in_place(T* values, int64_t count, const float* factor) {
  const float scale = *factor;
  if (scale == 1) return;
  constexpr int N = kPerPack<T>;
  const int64_t thread = int64_t(blockIdx.x) * kRefitThreads + threadIdx.x, packs = count / N;
  for (int64_t at = thread; at < packs; at += int64_t(gridDim.x) * kRefitThreads) {
    float x[N];
    unpack(reinterpret_cast<const Pack<T>*>(values)[at], x);
#pragma unroll
    for (float& value : x) value *= scale;
    store_streaming(values + at * N, to_pack<T>(x));
  }
  if (const int64_t at = packs * N + thread; at < count) values[at] = T(float(values[at]) * scale);
}

void refit(const Args& args) {
  const Matrix old{args.size("a"), args.size("b")}, fresh{args.size("r"), args.size("c")};
  const Grid grid{ceil_div(fresh.rows * fresh.columns, kRefitThreads * kRefitElements),
                  kRefitThreads};
  dispatch_float(args, "values", [&]<class T>() {
    dispatch_float(args, "result", [&]<class U>() {
      const T* from = args.data<T>("values");
      U* to = args.data<U>("result");
      if (static_cast<const void*>(from) == to && pack_aligned(to)) {
        // The factor is likely 1, which should not take a large grid to find out.
        const Grid few{std::min<int64_t>(grid.blocks, 8 * multiprocessors()), kRefitThreads};
        return launch(args, scale_in_place<U>, few, to, fresh.rows * fresh.columns,
                      args.data<float>("factor"));
      }
      launch(args, refit_matrix<T, U>, grid, from, old, to, fresh, args.optional<float>("factor"),
             pack_aligned(from, to));
    });
  });
}

const Registration head_rows_entry(
    "head_rows",
    loss_signature("labels:L[*O] logits:T[*O,c]? class_weight:float32[k]?", "[*O]", "[*O,c]",
                   std::string("classes:int ") + CrossEntropyOptions::kOptions +
                       ClassLabels::kOptions,
                   "surprise:float32[*O] ahead:float32[*O] tied:float32[*O]"),
    head_rows);
const Registration refit_entry(
    "refit", "values:T[a,b] factor:float32[]? blank:U[r,c] -> result:U[r,c]=blank", refit);

}  // namespace
}  // namespace kerasops

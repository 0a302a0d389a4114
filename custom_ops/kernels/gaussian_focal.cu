// CornerNet's heatmap loss: loss and gradient from one read of both inputs and one write, whatever
// the shape (common/terms.cuh).
//
// A mean must count the peaks first, which reads the heatmaps. They are mostly zeros, so that pass
// also notes which stretches are not, and the main pass reads only those again.
#include <cfloat>

#include "kernels/common/fast_math.cuh"
#include "kernels/common/terms.cuh"

namespace kerasops {
namespace {

// The notes have a bit for each stretch, which is what memory delivers at least. A warp takes a
// section in 32 reads. Its few lanes that share a stretch fill a word, with a bit for each read.
constexpr int kPerLane = 4;
constexpr int kStretch = 16;
constexpr int kPerRead = kWarp * kPerLane;
constexpr int kSection = 32 * kPerRead;
constexpr int kWordsPerSection = kPerRead / kStretch;
constexpr int kCountThreads = 128;
constexpr int kLoadsInFlight = 8;
constexpr int kMaxBlocks = 1 << 14;  // Skipping the zeros makes a tile too short to repay a block.

// For e in [0, 1], within 3e-7 of its value: a least-squares fit. `__logf` is too coarse near 1.
__device__ float log_one_plus(float e) {
  constexpr float kFactors[] = {-0.00833649747f, 0.0433708504f, -0.106677905f, 0.176754937f,
                                -0.244704694f,   0.332711875f,  -0.499971271f, 0.999999762f};
  float sum = kFactors[0];
#pragma unroll
  for (int k = 1; k < 8; ++k) sum = sum * e + kFactors[k];
  return sum * e;
}

// `kUsual` says that alpha is 2 and beta is 4, which products reach faster than powers.
template <class T, class U, bool kUsual>
struct Focal {
  static constexpr int kWidth = kPerPack<T>;
  static constexpr int kDepth = 2;  // Most packs of logits come without one of heatmaps.
  static constexpr bool kSparse = true;

  __device__ void load(Span span, float (&x)[kWidth], float (&y)[kWidth]) const {
    span.load(logits, x);
    const uint64_t word = uint64_t(span.first) / kSection * kWordsPerSection +
                          uint32_t(span.first) % kPerRead / kStretch;
    const int bit = uint32_t(span.first) % kSection / kPerRead;
#pragma unroll
    for (float& each : y) each = 0;
    if (word >= words || occupied[word] >> bit & 1) span.load(heatmaps, y);
  }

  // Both cases are discount * miss^alpha * -log(1 - miss), where miss = sigmoid(z).
  __device__ Term term(float x, float y) const {
    const bool peak = y == 1;
    const float z = peak ? -x : x, e = fast_exp(-fabsf(x)), tail = log_one_plus(e);
    const float high = fast_reciprocal(1 + e), low = e * high;
    const float miss = z > 0 ? high : low, hit = z > 0 ? low : high;
    const float surprise = fmaxf(z, 0) + tail, distance = peak ? 1 : 1 - y;
    // An infinite logit is clamped where it meets a factor that may be 0.
    const float focus =
        kUsual ? miss * miss * (distance * distance) * (distance * distance)
               : fast_exp(beta * __logf(distance) - alpha * fminf(fmaxf(-z, 0) + tail, FLT_MAX));
    const float slope = focus * (alpha * hit * fminf(surprise, FLT_MAX) + miss);
    return y >= 0 && y <= 1 ? Term{focus * surprise, peak ? -slope : slope} : Term{NAN, 0};
  }

  __device__ void store(Span span, const float (&slopes)[kWidth]) const {
    span.store(gradient, slopes);
  }

  const T* logits;
  const U* heatmaps;
  const uint32_t* occupied;
  int64_t words;  // Stretches beyond these count as occupied.
  T* gradient;
  float alpha, beta;
};

template <class U>
__global__ void __launch_bounds__(kCountThreads)
    count_peaks(const U* heatmaps, Reduction reduction, uint32_t* occupied, int64_t words,
                bool aligned) {
  constexpr int kWarps = kCountThreads / kWarp;
  const int lane = threadIdx.x % kWarp;
  float sum = 0;
  for (int64_t section = int64_t(blockIdx.x) * kWarps + threadIdx.x / kWarp;
       section * kSection < reduction.rows; section += int64_t(gridDim.x) * kWarps) {
    const int64_t first = section * kSection + lane * kPerLane;
    uint32_t nonzero = 0, peaked = 0;  // A bit for each of this lane's parts of the stretches.
    auto note = [&](Span span, int bit) {
      float y[kPerLane];
      span.load(heatmaps, y);
#pragma unroll
      for (float each : y)
        nonzero |= uint32_t(each != 0) << bit, peaked |= uint32_t(each == 1) << bit;
    };
    auto span_at = [&](int bit) {
      return Span::clipped(first + bit * kPerRead, kPerLane, reduction.rows);
    };
    if (aligned && (section + 1) * kSection <= reduction.rows) {
#pragma unroll kLoadsInFlight
      for (int bit = 0; bit < 32; ++bit) note({first + bit * kPerRead, kPerLane, true}, bit);
    } else {
      for (int bit = 0; bit < 32 && first + bit * kPerRead < reduction.rows; ++bit) {
        note(span_at(bit), bit);
      }
    }
    // Peaks are rare, so their weights are looked up apart from the stream.
    for (; peaked; peaked &= peaked - 1) {
      const Span span = span_at(__ffs(peaked) - 1);
      for (int64_t at = span.first; at < span.first + span.count; ++at) {
        if (float(heatmaps[at]) == 1) sum += reduction.share(at);
      }
    }
    for (int offset = kStretch / kPerLane / 2; offset; offset /= 2) {
      nonzero |= __shfl_xor_sync(kAllLanes, nonzero, offset);
    }
    const int64_t word = section * kWordsPerSection + lane * kPerLane / kStretch;
    if (lane * kPerLane % kStretch == 0 && word < words) occupied[word] = nonzero;
  }
  reduction.leave_partial(sum);
}

template <class U>
void launch_count(const Args& args, const Reduction& reduction) {
  const U* heatmaps = args.data<U>("labels");
  const int64_t blocks =
      std::min(ceil_div(reduction.rows, kSection * kCountThreads / kWarp), kMaxPartials);
  launch(args, count_peaks<U>, {blocks, kCountThreads}, heatmaps, reduction,
         args.data<uint32_t>("occupancy"), args.array("occupancy").count(), pack_aligned(heatmaps));
  launch(args, loss::sum_partials, {1, loss::kSumThreads}, reduction, blocks, false,
         args.data<float>("count"));
}

template <class T, class U, bool kUsual>
void launch_focal(const Args& args, const Reduction& reduction) {
  const Focal<T, U, kUsual> op{args.data<T>("predictions"),
                               args.data<U>("labels"),
                               args.optional<uint32_t>("occupied"),
                               args.has("occupied") ? args.array("occupied").count() : 0,
                               args.optional<T>("gradient"),
                               float(args.option("alpha")),
                               float(args.option("beta"))};
  launch_loss(args, reduction, EveryRow(), [&] {
    return launch_terms(args, op, reduction, {reduction.rows},
                        pack_aligned(op.logits, op.heatmaps, op.gradient), kMaxBlocks);
  });
}

void launch_gaussian_focal(const Args& args) {
  Reduction reduction(args, args.array("predictions").count());
  reduction.least_count = 1;
  const bool usual = args.option("alpha") == 2 && args.option("beta") == 4;
  dispatch_float(args, "predictions", [&]<class T>() {
    dispatch_float_or<T>(args, "labels", "predictions", [&]<class U>() {
      if (args.has("count")) return launch_count<U>(args, reduction);
      usual ? launch_focal<T, U, true>(args, reduction)
            : launch_focal<T, U, false>(args, reduction);
    });
  });
}

// An eighth of each of an image's three axes leaves a word for each 32 stretches.
const Registration gaussian_focal(
    "gaussian_focal",
    loss_signature("predictions:T[*O,*f] labels:U[*O,*f] occupied:int32[*O,*f/8]?", "[*O,*f]",
                   "[*O,*f]", "alpha:float beta:float axis:int", "occupancy:int32[*O,*f/8]"),
    launch_gaussian_focal, kLossTraits);

}  // namespace
}  // namespace kerasops

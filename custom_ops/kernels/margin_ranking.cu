// Margin ranking: loss and gradient from one read of scores and labels and one write.
// There is one size regime, that of common/terms.cuh.
#include "kernels/common/terms.cuh"

namespace kerasops {
namespace {

// A term's x is the first score's lead over the second. Its y is the label, or 0 if that is bad.
struct Hinge {
  static constexpr int kDepth = 1;
  static constexpr bool kSparse = false;

  explicit Hinge(const Args& args) : labels(args.array("labels")), margin(args.option("margin")) {}

  template <int N>
  __device__ void load_signs(Span span, float (&signs)[N]) const {
    labels.visit([&]<class L>(const L* data) {
      using Real = std::conditional_t<std::is_same_v<L, double>, double, float>;
      const auto given = span.read<N>(data);
#pragma unroll
      for (int k = 0; k < N; ++k) {
        const Real label = Real(given.at[k]);
        signs[k] = fabs(label) == 1 ? label : 0;
      }
    });
  }

  __device__ Term term(float lead, float sign) const {
    if (sign == 0) return {NAN, 0};
    const float shortfall = margin - sign * lead;
    return shortfall < 0 ? Term{0, 0} : Term{shortfall, -sign};
  }

  Labels labels;
  float margin;
};

// The two scores of a pair lie side by side.
template <class T>
struct Stacked : Hinge {
  static constexpr int kWidth = kPerPack<T> / 2;

  __device__ void load(Span span, float (&leads)[kWidth], float (&signs)[kWidth]) const {
    float pairs[2 * kWidth];
    span.times(2).load(scores, pairs);
    load_signs(span, signs);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) leads[k] = pairs[2 * k] - pairs[2 * k + 1];
  }

  __device__ void store(Span span, const float (&slopes)[kWidth]) const {
    float pairs[2 * kWidth];
#pragma unroll
    for (int k = 0; k < kWidth; ++k) pairs[2 * k] = slopes[k], pairs[2 * k + 1] = -slopes[k];
    span.times(2).store(gradient, pairs);
  }

  bool aligned() const { return pack_aligned(scores, labels.data(), gradient); }

  const T* scores;
  T* gradient;
};

// They lie in two tensors.
template <class T>
struct Apart : Hinge {
  static constexpr int kWidth = kPerPack<T>;

  __device__ void load(Span span, float (&leads)[kWidth], float (&signs)[kWidth]) const {
    float behind[kWidth];
    span.load(scores, leads);
    span.load(rivals, behind);
    load_signs(span, signs);
#pragma unroll
    for (int k = 0; k < kWidth; ++k) leads[k] -= behind[k];
  }

  __device__ void store(Span span, const float (&slopes)[kWidth]) const {
    span.store(gradient, slopes);
    span.store(rival_gradient, slopes, -1);
  }

  bool aligned() const {
    return pack_aligned(scores, rivals, labels.data(), gradient, rival_gradient);
  }

  const T *scores, *rivals;
  T *gradient, *rival_gradient;
};

template <class Op>
void launch_ranking(const Args& args, const Op& op) {
  const Reduction reduction(args, args.size("O"));
  launch_loss(args, reduction, EveryRow(),
              [&] { return launch_terms(args, op, reduction, {reduction.rows}, op.aligned()); });
}

void stacked(const Args& args) {
  dispatch_float(args, "predictions", [&]<class T>() {
    launch_ranking(
        args, Stacked<T>{Hinge(args), args.data<T>("predictions"), args.optional<T>("gradient")});
  });
}

void apart(const Args& args) {
  dispatch_float(args, "predictions", [&]<class T>() {
    launch_ranking(args,
                   Apart<T>{Hinge(args), args.data<T>("predictions"), args.data<T>("rivals"),
                            args.optional<T>("gradient"), args.optional<T>("rivals_gradient")});
  });
}

const Registration of_stacked("margin_ranking",
                              loss_signature("predictions:T[*O,2] labels:L[*O]", "[*O]", "[*O,2]",
                                             "margin:float"),
                              stacked, kLossTraits);
const Registration of_apart("margin_ranking_apart",
                            loss_signature("predictions:T[*O] rivals:T[*O] labels:L[*O]", "[*O]",
                                           "[*O]", "margin:float", "rivals_gradient:T[*O]"),
                            apart, kLossTraits);

}  // namespace
}  // namespace kerasops

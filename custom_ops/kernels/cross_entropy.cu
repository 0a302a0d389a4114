// Softmax cross-entropy: loss and gradient from one read of the logits and one write.
// The size regimes are those of common/rows.cuh.
#include "kernels/common/cross_entropy.cuh"
#include "kernels/common/row_loss.cuh"

namespace kerasops {
namespace {

template <class T, class U, bool kUsual = false, class Targets>
void launch_cross_entropy(const Args& args, const U* probabilities, Targets targets) {
  const RowShape shape(args);
  const CrossEntropyOptions options(args, shape.length);
  const CrossEntropy<T, U, Targets, kUsual> op{
      {args.data<T>("predictions"), probabilities, args.optional<T>("gradient")},
      Reduction(args, shape.rows),
      targets,
      options,
      1 / options.softcap};
  launch_loss(args, op.reduction, targets, [&] { return launch_loss_rows(args, op, shape); });
}

void with_class_ids(const Args& args) {
  const ClassLabels labels(args, args.size("c"));
  const bool uneven = args.option("label_smoothing") != 0 && args.has("class_weight");
  const bool usual = !uneven && args.option("softcap") == 0;
  dispatch_float(args, "predictions", [&]<class T>() {
    usual ? launch_cross_entropy<T, NoSecond, true>(args, nullptr, labels)
          : launch_cross_entropy<T, NoSecond>(args, nullptr, labels);
  });
}

void with_probabilities(const Args& args) {
  dispatch_float(args, "predictions", [&]<class T>() {
    dispatch_float_or<T>(args, "labels", "predictions", [&]<class U>() {
      launch_cross_entropy<T, U>(args, args.data<U>("labels"), EveryRow());
    });
  });
}

std::string signature(const std::string& label_inputs, const std::string& label_options) {
  return loss_signature("predictions:T[*O,c,*I]" + label_inputs, "[*O,*I]", "[*O,c,*I]",
                        CrossEntropyOptions::kOptions + label_options);
}

const Registration class_ids("cross_entropy",
                             signature(ClassLabels::kInputs, ClassLabels::kOptions), with_class_ids,
                             kRowLossTraits);
const Registration probabilities("soft_cross_entropy",
                                 signature(" labels:U[*O,c,*I] class_weight:float32[c]?",
                                           " axis:int"),
                                 with_probabilities, kRowLossTraits);

}  // namespace
}  // namespace kerasops

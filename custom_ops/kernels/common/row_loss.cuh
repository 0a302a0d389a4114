// Joins the two skeletons, for a loss that is a row op with a `reduction`.
#pragma once

#include "kernels/common/loss.cuh"
#include "kernels/common/rows.cuh"

namespace kerasops {

constexpr Traits kRowLossTraits{.workspace_bytes = kLossTraits.workspace_bytes + rows::kPieceBytes};

template <class Op>
int64_t launch_loss_rows(const Args& args, const Op& op, RowShape shape) {
  // A row in pieces has at least two sums, and may leave a partial of its own.
  static_assert(rows::kPieceBytes / sizeof(float) <= 2 * kMaxPartials);
  char* scratch = static_cast<char*>(args.workspace()) + kLossTraits.workspace_bytes;
  return launch_rows(args, op, shape, op.reduction.max_blocks(), scratch);
}

}  // namespace kerasops

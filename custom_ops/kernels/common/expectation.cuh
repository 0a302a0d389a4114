// The upstream gradient that a loss's forward pass expects, and writes its gradient for.
//
// It is the one that the latest backward pass of that shape got, since a loss scale or a loss's
// weight seldom changes. A wrong guess costs time, and changes no bit of the result.
#pragma once

#include "kernels/common/device.cuh"

namespace kerasops {

// What the forward pass hands to the backward pass.
struct Expected {
  float upstream;
  // For each of its bits: whether that is 0, and whether it is 1. Shards may expect different
  // values, and their outputs are added up. Unlike `upstream`, these sums still tell.
  float votes[kWarp][2];
};

namespace expectation {

constexpr int kShapes = 61;
constexpr uint32_t kOne = 0x3f800000;
// Each differs in these bits from 1, which is thus expected at first.
static __device__ uint32_t latest[kShapes];

static __global__ void recall(int shape, Expected* expected) {
  const uint32_t bits = __shfl_sync(kAllLanes, latest[shape] ^ kOne, 0);
  const bool bit = bits >> threadIdx.x & 1;
  expected->votes[threadIdx.x][0] = !bit, expected->votes[threadIdx.x][1] = bit;
  if (threadIdx.x == 0) expected->upstream = __uint_as_float(bits);
}

}  // namespace expectation

class Expectation {
 public:
  static std::string type() {
    return "float32[" + std::to_string(sizeof(Expected) / sizeof(float)) + "]";
  }

  explicit Expectation(const Args& args) : expected_(args.optional<Expected>("reuse_expected")) {
    const std::vector<int64_t>& sizes = args.array("gradient").shape;
    // Not the first size, which differs in an epoch's last batch.
    for (size_t axis = 1; axis < sizes.size(); ++axis) {
      shape_ = (2 * shape_ + sizes[axis]) % expectation::kShapes;
    }
  }

  // Writes the output `expectation`.
  void recall(const Args& args) const {
    launch(args, expectation::recall, {1, kWarp}, shape_, args.data<Expected>("expectation"));
  }

  // Whether the forward pass expected this, which the next one will. The whole warp must call it.
  __device__ bool confirm(float upstream) const {
    if (!expected_) return upstream == 1;
    const uint32_t bits = __float_as_uint(upstream), lane = threadIdx.x % kWarp;
    if (blockIdx.x == 0 && threadIdx.x == 0) expectation::latest[shape_] = bits ^ expectation::kOne;
    return __all_sync(kAllLanes, expected_->votes[lane][~bits >> lane & 1] == 0);
  }

 private:
  const Expected* expected_;  // Null if the forward pass expected 1.
  int shape_ = 0;
};

}  // namespace kerasops

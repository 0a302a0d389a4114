// A scan of lines of one or two steps, which do not repay a tile. Threads take whole lines straight
// from global memory.
#pragma once

#include "kernels/common/scan.cuh"

namespace kerasops {

constexpr int kTinyLineThreads = 256;

template <class T, class State, int kSteps, int kLines>
__global__ void __launch_bounds__(kTinyLineThreads) scan_tiny_lines(ScanJob<T> job, Divisor inner) {
  const int64_t first = int64_t(blockIdx.x) * kLines * kTinyLineThreads + threadIdx.x;
  const int64_t lines = job.plan.outer * inner;
  const int64_t stride = job.plan.reverse ? -inner : int64_t(inner);
  const int missing = job.plan.reverse * (kSegment - kSteps);
  auto each_line = [&](auto visit) {
#pragma unroll
    for (int t = 0; t < kLines; ++t) {
      const int64_t line = first + t * kTinyLineThreads;
      const int64_t start = line + (inner.quotient(line) + job.plan.reverse) * inner * (kSteps - 1);
      if (line < lines) visit(t, line, start);
    }
  };

  Segment<T, 1, kSteps> data[kLines][1];
  uint8_t stored[kLines];
  each_line([&](int t, int64_t line, int64_t start) {
#pragma unroll
    for (int k = 0; k < kSteps; ++k) data[t][0].steps[k].at[0] = job.input[start + k * stride];
    if (!State::kWritesRecords) stored[t] = job.records[line];
  });
  each_line([&](int t, int64_t line, int64_t start) {
    // As in a staged scan.
    RecordBytes<1> records[1] = {uint8_t(State::kWritesRecords ? 1 : stored[t] << missing)};
    State::start().template advance<true>(data[t], records);
    if (State::kWritesRecords && job.records) job.records[line] = records[0].bits << missing;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) job.output[start + k * stride] = data[t][0].steps[k].at[0];
  });
}

template <template <class, int> class Scan, int kSteps, class T>
void launch_tiny_scan(const Args& args, const ScanJob<T>& job) {
  constexpr int kBytesInFlight = 16;
  constexpr int kLines = kBytesInFlight / (kSteps * sizeof(T));
  const int64_t blocks = ceil_div(job.plan.outer * job.plan.inner, kLines * kTinyLineThreads);
  launch(args, scan_tiny_lines<T, Scan<T, 1>, kSteps, kLines>, {blocks, kTinyLineThreads}, job,
         job.plan.inner);
}

}  // namespace kerasops

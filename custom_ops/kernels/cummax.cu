// The running maximum along an axis. Each pass reads and writes the tensor once, and one bit for
// each element passes between them. The size regimes are those of common/scan.cuh, and for lines of
// one or two steps that of common/tiny_lines.cuh.
#include "kernels/common/scan.cuh"
#include "kernels/common/tiny_lines.cuh"

namespace kerasops {
namespace {

template <template <class, int> class Scan, class T>
void scan_axis(const Args& args, bool reverse, const char* input, const char* output) {
  const auto job =
      scan_job<Scan>(args.size("O"), args.size("c"), args.size("I"), reverse, args.data<T>(input),
                     args.data<T>(output), args.optional<uint8_t>("records"));
  if constexpr (!std::is_integral_v<T>) {  // Integers are too rare to repay the build time.
    if (job.plan.length == 1) return launch_tiny_scan<Scan, 1>(args, job);
    if (job.plan.length == 2) return launch_tiny_scan<Scan, 2>(args, job);
  }
  launch_scan<Scan>(args, job);
}

void forward(const Args& args) {
  auto scan = [&]<class T>() { scan_axis<RunningMax, T>(args, args.option("reverse"), "x", "y"); };
  switch (args.array("x").dtype) {
    case DType::kInt32:
      return scan.operator()<int32_t>();
    case DType::kInt64:
      return scan.operator()<int64_t>();
    case DType::kUInt32:
      return scan.operator()<uint32_t>();
    case DType::kUInt64:
      return scan.operator()<uint64_t>();
    default:
      dispatch_float(args, "x", scan);
  }
}

void backward(const Args& args) {
  dispatch_float(args, "upstream", [&]<class T>() {
    scan_axis<RecordSums, T>(args, !args.option("reverse"), "upstream", "gradient");
  });
}

const Registration value("cummax",
                         "x:T[*O,c,*I] -> y:T[*O,c,*I] records:uint8[*O,c/8,*I]"
                         " | axis:int reverse:int",
                         forward, {kScanWorkspaceBytes});
const Registration gradient("cummax_gradient",
                            "upstream:T[*O,c,*I] records:uint8[*O,c/8,*I] -> gradient:T[*O,c,*I]"
                            " | axis:int reverse:int",
                            backward, {kScanWorkspaceBytes});

}  // namespace
}  // namespace kerasops

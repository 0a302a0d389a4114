// The running maximum down the columns of one map plus that along the rows of another.
//
// Each direction is a scan of common/scan.cuh. Forward, the second adds to the output of the first;
// backward, both read the upstream gradient.
//
//   Many lines  Both scans are in one launch, and what they share stays in the cache. Forward: two
//               reads and a write. Backward: a read and two writes.
//   Few lines   One scan follows the other, which moves half as much again.
#include <cuda/atomic>

#include "kernels/common/scan.cuh"

namespace kerasops {
namespace {

// Lets the scan down the columns wait for the rows that it adds to. Those have earlier turns, and
// a block draws its turn only once it runs, so they finish in whatever order blocks start.
struct Progress {
  static constexpr int kGroup = 16;  // Blocks per counter, so that a warp polls few.
  using Counter = cuda::atomic_ref<int, cuda::thread_scope_device>;

  __device__ unsigned draw_turn() const {
    __shared__ unsigned turn;
    if (threadIdx.x == 0) turn = atomicAdd(drawn, 1);
    __syncthreads();
    return turn;
  }

  __device__ void report(int block) const {
    __syncthreads();
    if (threadIdx.x == 0) Counter(done[block / kGroup]).fetch_add(1, cuda::memory_order_release);
  }

  __device__ void await(Range awaited) const {
    for (int64_t group = awaited.begin / kGroup + threadIdx.x; group * kGroup < awaited.end;
         group += blockDim.x) {
      const int members = min(blocks - group * kGroup, int64_t(kGroup));
      while (Counter(done[group]).load(cuda::memory_order_acquire) < members) {
      }
    }
    __syncthreads();
  }

  int *drawn, *done;
  int64_t blocks;
};

// Two packed column scans, and any addend, need the registers that more blocks would take.
template <class DownTiles, class AcrossTiles, class State>
constexpr int kTogetherBlocks = AcrossTiles::kWidth > 1 ? 4
                                : State::kWritesRecords ? 5
                                                        : kScanBlocks<DownTiles, State, false>;

template <class T, class DownTiles, class AcrossTiles, template <class, int> class Scan>
__global__ void __launch_bounds__(
    kTileThreads, kTogetherBlocks<DownTiles, AcrossTiles, Scan<T, DownTiles::kLines>>)
    scan_together(ScanJob<T, typename DownTiles::Plan> down,
                  ScanJob<T, typename AcrossTiles::Plan> across, Interleaving order,
                  Progress progress) {
  constexpr bool kForward = Scan<T, 2>::kWritesRecords;
  const auto turn = order.turn(kForward ? progress.draw_turn() : blockIdx.x);
  if (turn.block < 0) return;
  auto scan = [&]<class Tiles, ScanRole kRole>(const auto& job) {
    using State = Scan<T, Tiles::kLines>;
    Tiles tiles(job.plan, turn.block);
    SegmentJoiner<State> joiner(job.plan, tiles.thread);
    State carry = State::start();
    for (int chunk = 0; chunk < job.plan.chunks; ++chunk) {
      tiles.seek(chunk);
      scan_chunk<kRole>(job, tiles, joiner, carry, [&] {
        if (chunk) return;
        const Range maps = DownTiles::slabs_of(down.plan, turn.block);
        const int64_t height = down.plan.length;
        progress.await(
            AcrossTiles::blocks_of(across.plan, {maps.begin * height, maps.end * height}));
      });
    }
  };

  if (turn.second) {
    scan.template operator()<DownTiles, ScanRole{.shares_cache = true, .adds = kForward}>(down);
  } else {
    scan.template operator()<AcrossTiles, ScanRole{.shares_cache = true, .feeds = kForward}>(
        across);
    if (kForward) progress.report(turn.block);
  }
}

// Returns false, and does nothing, for maps that two launches suit better.
template <template <class, int> class Scan, class T, class DownTiles, class AcrossTiles>
bool try_together(const Args& args, const ScanJob<T>& columns, const ScanJob<T>& rows) {
  const auto down = columns.template tiled<DownTiles>();
  const auto across = rows.template tiled<AcrossTiles>();
  Interleaving order{across.plan.blocks, down.plan.blocks};
  constexpr int kApart = kCacheLineBytes / sizeof(int);  // Polling would slow the draws.
  int* const counters = static_cast<int*>(args.workspace());
  const Progress progress{counters, counters + kApart, order.first_blocks};
  const int64_t counter_bytes =
      (kApart + ceil_div(progress.blocks, Progress::kGroup)) * sizeof(int);
  const int processors = multiprocessors();
  if (std::min(order.first_blocks, order.second_blocks) < processors) return false;
  if (counter_bytes > kScanWorkspaceBytes) return false;
  if constexpr (Scan<T, 2>::kWritesRecords) {
    // A whole plane, and what rounding to blocks and to groups may add to it.
    const int64_t needed =
        ceil_div(order.second_blocks, down.plan.outer) + 2 +
        ceil_div((Progress::kGroup + 2) * order.second_blocks, order.first_blocks);
    // Time for the awaited blocks to finish. More would push their output from the cache, which
    // staged blocks that walk many chunks fill as it is.
    const int margin = DownTiles::kStaged && down.plan.chunks > 2 ? 0 : processors;
    order.lag = std::min(needed + margin, order.second_blocks);
    check_cuda(cudaMemsetAsync(counters, 0, counter_bytes, cudaStream_t(args.stream())));
  }
  launch(args, scan_together<T, DownTiles, AcrossTiles, Scan>, order.grid(down.plan, across.plan),
         down, across, order, progress);
  return true;
}

template <template <class, int> class Scan, class T>
void scan_both(const Args& args, bool reverse, const T* a, T* from_a, const T* b, T* from_b) {
  const int64_t outer = args.size("O"), height = args.size("h"), width = args.size("w"),
                inner = args.size("I");
  if (outer * height * width * inner == 0) return;
  auto down = scan_job<Scan>(outer, height, width * inner, reverse, a, from_a,
                             args.data<uint8_t>("a_records"));
  auto across = scan_job<Scan>(outer * height, width, inner, reverse, b, from_b,
                               args.data<uint8_t>("b_records"));
  down.plan.paired = across.plan.paired = true;
  auto together = [&]<class DownTiles, class AcrossTiles>() {
    return try_together<Scan, T, DownTiles, AcrossTiles>(args, down, across);
  };
  if (dispatch_tile_pair<T, Work::kScan>(down.plan, across.plan, together)) return;
  down.plan.paired = across.plan.paired = false;
  launch_scan<Scan>(args, across);
  launch_scan<Scan, Scan<T, 2>::kWritesRecords>(args, down);
}

void forward(const Args& args) {
  dispatch_float(args, "a", [&]<class T>() {
    T* y = args.data<T>("y");
    scan_both<RunningMax>(args, args.option("reverse"), args.data<T>("a"), y, args.data<T>("b"), y);
  });
}

void backward(const Args& args) {
  dispatch_float(args, "upstream", [&]<class T>() {
    const T* upstream = args.data<T>("upstream");
    scan_both<RecordSums>(args, !args.option("reverse"), upstream, args.data<T>("a"), upstream,
                          args.data<T>("b"));
  });
}

const std::string kMaps = " a:T[*O,h,w,*I] b:T[*O,h,w,*I] ";
const std::string kRecords = " a_records:uint8[*O,h/8,w,*I] b_records:uint8[*O,h,w/8,*I] ";
const std::string kOptions = "| axis:int reverse:int";

const Registration value("corner_pair", kMaps + "-> y:T[*O,h,w,*I]" + kRecords + kOptions, forward,
                         {kScanWorkspaceBytes});
const Registration gradient("corner_pair_gradient",
                            "upstream:T[*O,h,w,*I]" + kRecords + "->" + kMaps + kOptions, backward,
                            {kScanWorkspaceBytes});

}  // namespace
}  // namespace kerasops

// A scan along the middle axis of (outer, length, inner): one read and one write.
//
// The regimes are those of tiles.cuh. Lines too few to fill the GPU are cut into parts, and a first
// pass sums each up, which is a second read.
#pragma once

#include "kernels/common/running_max.cuh"
#include "kernels/common/tiles.cuh"

namespace kerasops {

constexpr int kScanWorkspaceBytes = 1 << 20;

template <class T, class Plan = LinePlan>
struct ScanJob {
  template <class Tiles>
  ScanJob<T, typename Tiles::Plan> tiled() const {
    return {Tiles::tiled(plan), input, output, records};
  }

  Plan plan;
  const T* input;
  T* output;
  uint8_t* records;  // (outer, segments, inner). A scan that writes them may go without.
};

template <template <class, int> class Scan, class T>
ScanJob<T> scan_job(int64_t outer, int64_t length, int64_t inner, bool reverse, const T* input,
                    T* output, uint8_t* records) {
  LinePlan plan(outer, length, inner, reverse, pack_aligned(input, output, records));
  plan.sums = !Scan<T, 2>::kWritesRecords;
  return {plan, input, output, records};
}

// How a scan stands to another over the same maps.
struct ScanRole {
  bool shares_cache = false;  // They run in one launch.
  bool feeds = false;         // The other adds to its output.
  bool adds = false;          // It adds to the other's output.
};

// The sums of eight lines, and a staged addend, would spill from the registers of more blocks.
template <class Tiles, class State, bool kAdds>
constexpr int kScanBlocks = sizeof(State) > 8 * sizeof(float) ? 4
                            : kAdds && Tiles::kStaged         ? 5
                                                              : Tiles::kBlocksPerProcessor;

// From the state of this thread's part of a chunk, the state at which that part starts. The first
// thread's includes `carry`, which moves past the chunk.
template <class State>
__device__ State join_parts(const LinePlan& plan, SegmentJoiner<State>& joiner, const State& own,
                            State& carry) {
  joiner.join(own);
  const State start = joiner.before(carry);
  if (plan.chunks > 1) carry = joiner.total();
  return start;
}

// Scans a chunk after `carry`, and advances that; with no output it does no more. The whole block
// calls `await_addend` before it adds to the output.
template <ScanRole kRole, class T, Packed kPacked, class State>
__device__ void scan_chunk(const ScanJob<T>& job, PackedTiles<T, kPacked>& tiles,
                           SegmentJoiner<State>& joiner, State& carry, auto await_addend) {
  using Tiles = PackedTiles<T, kPacked>;
  using Records = RecordBytes<Tiles::kWidth>;
  const LinePlan& plan = job.plan;
  auto stored_records = [&](int t) -> Records& {
    return *reinterpret_cast<Records*>(job.records +
                                       tiles.place(t, plan.segments, tiles.segment()));
  };
  typename Tiles::Data data[Tiles::kTiles];
  Records records[Tiles::kTiles] = {};
#pragma unroll
  for (int t = 0; t < Tiles::kTiles; ++t) {
    if (!State::kWritesRecords && tiles.live(t)) records[t] = stored_records(t);
  }
  tiles.template load<kRole.shares_cache && State::kWritesRecords>(job.input, data, State::blank());

  State state = carry;
  if (plan.depth > 1 || !job.output) {
    if (tiles.thread.rank) state = State::start();
    state.template advance<false>(data, records);
    state = join_parts(plan, joiner, state, carry);
    if (!job.output) return;
  }
  state.template advance<true>(data, records);
  if (plan.depth == 1) carry = state;

#pragma unroll
  for (int t = 0; t < Tiles::kTiles; ++t) {
    if (!State::kWritesRecords || !job.records || !tiles.live(t)) continue;
    // A line's first element is a record even if it is as low as the blank.
    constexpr auto kEveryByte = cuda::std::numeric_limits<typename Records::Bits>::max() / 0xff;
    if (tiles.opens()) records[t].bits |= kEveryByte * (tiles.steps & -tiles.steps);
    stored_records(t) = records[t];
  }
  if constexpr (kRole.adds) {
    await_addend();
    tiles.add_to(job.output, data);
  } else {
    tiles.template store<kRole.shares_cache && !kRole.feeds>(job.output, data);
  }
}

template <ScanRole kRole, class T, class State>
__device__ void scan_chunk(const ScanJob<T, StagedPlan>& job, StagedTiles<T>& tiles,
                           SegmentJoiner<State>& joiner, State& carry, auto await_addend) {
  const StagedPlan& plan = job.plan;
  const Stage<T> elements = tiles.elements(job.output ? job.output : job.input);
  const Stage<uint8_t> staged_records = tiles.records(job.records);
  __syncthreads();
  elements.template start_load<kRole.shares_cache && State::kWritesRecords>(job.input);
  if (!State::kWritesRecords) staged_records.start_load(job.records);
  elements.finish_load(job.input);

  auto walk = [&]<bool kKeep>(State& state) {
    tiles.template for_segments<true, kKeep>(elements, [&](auto& data) {
      uint8_t& stored = tiles.record(staged_records);
      // The stored bits are those of all 8 steps. A line's first element is always a record.
      RecordBytes<1> records[1] = {
          uint8_t(State::kWritesRecords ? tiles.opens() : stored << tiles.missing)};
      state.template advance<kKeep>(data, records);
      if (kKeep && State::kWritesRecords) stored = records[0].bits << tiles.missing;
    });
  };
  if (plan.whole) {
    tiles.for_lines([&] {
      State state = State::start();
      walk.template operator()<true>(state);
    });
  } else {
    State state = carry;
    if (plan.depth > 1 || !job.output) {
      if (tiles.thread.rank) state = State::start();
      walk.template operator()<false>(state);
      state = join_parts(plan, joiner, state, carry);
      if (!job.output) return;
    }
    walk.template operator()<true>(state);
    if (plan.depth == 1) carry = state;
  }

  __syncthreads();
  if (State::kWritesRecords && job.records) staged_records.store(job.records);
  if constexpr (kRole.adds) {
    await_addend();
    elements.add_to(job.output);
  } else {
    elements.template store<!kRole.feeds>(job.output);
  }
}

// With no output, it leaves each part's final state in `summaries`.
template <class T, class Tiles, class State, bool kAddsToOutput>
__global__ void __launch_bounds__(kTileThreads, kScanBlocks<Tiles, State, kAddsToOutput>)
    scan_lines(ScanJob<T, typename Tiles::Plan> job, int parts, State* summaries) {
  const auto& plan = job.plan;
  const int block = blockIdx.x / parts, part = blockIdx.x % parts;
  Tiles tiles(plan, block);
  const TileThread thread = tiles.thread;
  SegmentJoiner<State> joiner(plan, thread);

  State carry = State::start();
  summaries += ((int64_t(block) * plan.slabs + thread.slab) * plan.width + thread.column) * parts;
  if (job.output && part) {
    const int share = thread.slab < plan.slabs ? ceil_div(part, plan.depth) : 0;
#pragma unroll 2
    for (int earlier = min((thread.rank + 1) * share, part); earlier-- > thread.rank * share;) {
      carry.prepend(summaries[earlier]);
    }
    joiner.join(carry);
    carry = joiner.total();
  }

  const int turns = ceil_div(plan.chunks, parts), end = min((part + 1) * turns, plan.chunks);
  for (int turn = part * turns; turn < end; ++turn) {
    tiles.seek(turn);
    scan_chunk<ScanRole{.adds = kAddsToOutput}>(job, tiles, joiner, carry, [] {});
  }
  if (!job.output && thread.rank == 0 && thread.slab < plan.slabs) summaries[part] = carry;
}

// The kernel that calls this needs `kScanWorkspaceBytes`.
template <template <class, int> class Scan, bool kAddsToOutput = false, class T>
void launch_scan(const Args& args, const ScanJob<T>& untiled) {
  if (untiled.plan.outer * untiled.plan.length * untiled.plan.inner == 0) return;
  dispatch_tiles<T, Work::kScan>(untiled.plan, [&]<class Tiles>() {
    using State = Scan<T, Tiles::kLines>;
    const int processors = multiprocessors();
    const auto job = untiled.template tiled<Tiles>();
    const auto& plan = job.plan;

    // Parts cost a second read and launch, which only long lines on a half-idle GPU repay.
    constexpr int kFewestChunksToSplit = 8;
    constexpr int kPartsPerProcessor = 48;  // Many waves, so that the last one matters little.
    int64_t parts = 1;
    if (plan.blocks < 2 * processors && plan.chunks >= kFewestChunksToSplit) {
      const int64_t part_bytes = plan.blocks * plan.slabs * plan.width * sizeof(State);
      parts = std::min(processors * kPartsPerProcessor / plan.blocks,
                       std::max<int64_t>(kScanWorkspaceBytes / part_bytes, 1));
      parts = ceil_div(plan.chunks, ceil_div(plan.chunks, parts));  // None is empty.
    }

    const Grid grid{plan.blocks * parts, plan.threads, plan.shared_bytes};
    const auto kernel = scan_lines<T, Tiles, State, kAddsToOutput>;
    const auto summaries = static_cast<State*>(args.workspace());
    auto summing = job;
    summing.output = nullptr;
    if (parts > 1) launch(args, kernel, grid, summing, parts, summaries);
    launch(args, kernel, grid, job, parts, summaries);
  });
}

}  // namespace kerasops

// Lines of any size and alignment: a block stages a box of them, and threads walk them there.
//
// A thread takes a run of segments of one line. By the size of the lines:
//
//   Short             A box holds whole lines, and each thread walks several, one after another.
//   Long, many wide   A box holds a chunk of one line for each thread. The block walks the chunks.
//   Long, few wide    As before, but `depth` threads share each line's chunk, and walk it twice.
#pragma once

#include "kernels/common/divisor.cuh"
#include "kernels/common/lines.cuh"
#include "kernels/common/stage.cuh"

namespace kerasops {

// Calls `visit.operator()<value>()`.
template <int kLeast, int kMost>
__device__ void with_constant(int value, auto visit) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost) {
    visit.template operator()<kLeast>();
  } else if (value <= kMiddle) {
    with_constant<kLeast, kMiddle>(value, visit);
  } else {
    with_constant<kMiddle + 1, kMost>(value, visit);
  }
}

struct StagedPlan : LinePlan {
  int direction;  // Of the walk, 1 or -1.
  // In shared memory: between segments, and from a segment's start to each step of the walk.
  int segment_bytes, step_offsets[kSegment];
  bool packed_rows;  // Segments may be packs, whose single elements would share a few banks.
  bool whole;        // Each thread walks its lines from end to end, within one box.
  int run;           // Segments of a chunk for each thread.
  Divisor windows;   // Boxes side by side along `inner`.
  int window_step;
  SmallDivisor by_width;
  StageLayout elements, records;  // The second has a byte for each segment.
};

template <class T>
class StagedTiles {
 public:
  using Plan = StagedPlan;
  using Data = Segment<T, 1>;
  static constexpr int kWidth = 1, kTiles = 1, kLines = 1;
  static constexpr bool kStaged = true, kRows = false;
  static constexpr int kBlocksPerProcessor = 6;

  static Plan tiled(const LinePlan& lines) {
    Plan plan{lines};
    choose_box(plan);
    plan.blocks = ceil_div(plan.outer, plan.slabs) * plan.windows;
    plan.threads = kTileThreads;
    plan.by_width = SmallDivisor(plan.width);

    const int rows = std::min<int64_t>(plan.length, plan.depth * plan.run * kSegment);
    const bool overlap = plan.window_step < plan.width;
    plan.elements = StageLayout::of<T>(plan, plan.length, rows, overlap);
    plan.records = StageLayout::of<uint8_t>(plan, plan.segments, ceil_div(rows, kSegment), overlap);
    plan.records.offset = plan.elements.bytes();
    plan.shared_bytes = plan.records.offset + plan.records.bytes();

    const int row_bytes = plan.elements.row_pitch * sizeof(T);
    plan.direction = plan.reverse ? -1 : 1;
    plan.segment_bytes = kSegment * row_bytes;
    for (int k = 0; k < kSegment; ++k) {
      plan.step_offsets[k] = (plan.reverse ? kSegment - 1 - k : k) * row_bytes;
    }
    plan.packed_rows = plan.inner == 1 && plan.length % kSegment == 0;
    plan.whole = plan.depth == 1 && plan.chunks == 1;
    return plan;
  }

  static __device__ Range slabs_of(const Plan& plan, int block) {
    const int64_t first = plan.windows.quotient(block) * plan.slabs;
    return {first, min(first + plan.slabs, plan.outer)};
  }

  static __device__ Range blocks_of(const Plan& plan, Range slabs) {
    return {divide(slabs.begin, plan.slabs) * plan.windows,
            (divide(slabs.end - 1, plan.slabs) + 1) * plan.windows};
  }

  __device__ StagedTiles(const Plan& plan, int block) : thread(plan), plan_(plan) {
    const int64_t group = plan.windows.quotient(block);
    region_.slab = group * plan.slabs;
    region_.column = (block - group * plan.windows) * plan.window_step;
    region_.slabs = pinned<int>(min(plan.outer - region_.slab, int64_t(plan.slabs)));
    region_.columns = pinned<int>(min(plan.inner - region_.column, int64_t(plan.width)));
  }

  // `turn` counts chunks in the order of the walk.
  __device__ void seek(int turn) {
    slab_ = thread.slab, column_ = thread.column;
    const int rows = plan_.depth * plan_.run * kSegment;
    region_.row = int64_t(plan_.reverse ? plan_.chunks - 1 - turn : turn) * rows;
    region_.rows = min(plan_.length - region_.row, int64_t(rows));
    const int first = (plan_.reverse ? plan_.depth - 1 - thread.rank : thread.rank) * plan_.run;
    const int end = min(ceil_div(region_.rows, kSegment), first + plan_.run);
    own_segments_ = end - first, first_segment_ = plan_.reverse ? end - 1 : first;
    opening_segment_ = turn ? -1 : plan_.reverse ? (region_.rows - 1) / kSegment : 0;
    partial_segment_ = unsigned(region_.rows) / kSegment;
    partial_steps_ = unsigned(region_.rows) % kSegment;
  }

  __device__ Stage<T> elements(const T* anchor) const { return {plan_.elements, region_, anchor}; }

  __device__ Stage<uint8_t> records(const uint8_t* anchor) const {
    Region region = region_;
    region.row /= kSegment, region.rows = ceil_div(region.rows, kSegment);
    return {plan_.records, region, anchor};
  }

  // Visits each of the thread's lines in turn, and one that does not exist if it has none. Unless
  // the plan is `whole`, that is one visit, in which the thread may wait for another.
  __device__ void for_lines(auto visit) {
#pragma unroll 1
    for (int line = threadIdx.x;;) {
      visit();
      line += kTileThreads;
      slab_ = plan_.by_width.quotient(line), column_ = line - slab_ * plan_.width;
      if (slab_ >= region_.slabs) return;
    }
  }

  // Calls `visit(data)` on the thread's segments of the current line, in the order of the walk. The
  // type of `data` has only the steps that exist, so that none needs a predicate.
  template <bool kReads, bool kWrites>
  __device__ void for_segments(const Stage<T>& stage, auto visit) {
    if (!exists(0)) return;
    segment_ = first_segment_;
    uint32_t address = stage.line(slab_, column_) + segment_ * plan_.segment_bytes;
    auto walk = [&](auto take) {
#pragma unroll 1
      for (int left = own_segments_; left > 0; --left) {
        take();
        segment_ += plan_.direction, address += plan_.direction * plan_.segment_bytes;
      }
    };
    if constexpr (!std::is_integral_v<T>) {
      if (plan_.packed_rows && address % kPackBytes == 0) {
        return walk([&] { visit_packs<kReads, kWrites>(address, visit); });
      }
    }
    walk([&] {
      if (segment_ != partial_segment_)
        return visit_steps<kReads, kWrites, kSegment>(address, visit);
      with_constant<1, kSegment - 1>(partial_steps_, [&]<int kSteps>() {
        visit_steps<kReads, kWrites, kSteps>(address, visit);
      });
    });
  }

  __device__ bool exists(int) const { return slab_ < region_.slabs && column_ < region_.columns; }
  __device__ int64_t slab(int) const { return region_.slab + slab_; }
  __device__ int64_t segment() const { return uint64_t(region_.row) / kSegment + segment_; }
  __device__ bool opens() const { return segment_ == opening_segment_; }
  __device__ int64_t place(int) const { return slab(0) * plan_.inner + region_.column + column_; }

  // The current segment of a forward walk, from any slab of an array whose lines are as long as
  // these, and which this launch does not write.
  __device__ void fetch(const T* input, int, int64_t from_slab, auto& data, T) const {
    const int64_t row = from_slab * plan_.length + segment() * kSegment;
    input += row * plan_.inner + region_.column + column_;
#pragma unroll
    for (auto& step : data.steps) step.at[0] = __ldg(input), input += plan_.inner;
  }

  // Starts to fetch the region's part of an array that has an entry for each line.
  __device__ void prefetch_lines(const int* array) const {
    prefetch_all(array + region_.slab * plan_.inner + region_.column,
                 region_.slabs * region_.columns);
  }

  // The same for an array that has a slab for each `group` of these, if the region has whole ones.
  __device__ void prefetch_slabs(const T* array, const Divisor& group) const {
    if (!plan_.whole || plan_.windows > 1) return;
    const int64_t first = group.quotient(region_.slab), size = plan_.length * plan_.inner;
    const int slabs = group.quotient(region_.slab + region_.slabs - 1) - first + 1;
    prefetch_all(array + first * size, slabs * size);
  }

  __device__ uint8_t& record(const Stage<uint8_t>& stage) const {
    return in_shared<uint8_t>(stage.line(slab_, column_) + segment_ * plan_.records.row_pitch);
  }

  const TileThread thread;
  int missing;  // The steps that the current segment lacks before its first.

 private:
  using Words = typename Data::Row::Words;
  static constexpr int kPacks = sizeof(Data) / kPackBytes;

  template <class U>
  static __device__ void prefetch_all(const U* first, int count) {
    constexpr int kPerSector = 32 / sizeof(U);
    for (int at = threadIdx.x * kPerSector; at < count; at += kTileThreads * kPerSector) {
      prefetch(first + at);
    }
  }

  // Returns the width of a box. Rows too wide for one are cut into windows of about equal width.
  static int choose_windows(Plan& plan, int capacity) {
    // Few lines take narrower windows, to fill the GPU, down to where the halo costs too much.
    constexpr int kNarrowest = 4 * kHalo;
    const int64_t filling = plan.outer * plan.inner / (multiprocessors() * kBlocksPerProcessor);
    int64_t widest =
        std::max(capacity / plan.length, std::clamp<int64_t>(filling, kNarrowest, kTileThreads));
    if (plan.inner <= widest) return plan.windows = 1, plan.window_step = plan.inner;
    // The strips that paired blocks walk must stay in the cache, all at once.
    constexpr int kCachedStripBytes = 96 << 10;
    if (plan.paired && sizeof(T) > 2 && plan.length * widest * sizeof(T) > kCachedStripBytes) {
      widest = kNarrowest;
    }

    const int halo = plan.inner % kPerPack<T> ? kHalo : 0;
    const int64_t fewest = ceil_div(plan.inner - halo, widest / kHalo * kHalo - halo);
    plan.window_step = ceil_div(plan.inner - halo, fewest * kHalo) * kHalo;
    plan.windows = ceil_div(plan.inner - halo, plan.window_step);
    return plan.window_step + halo;
  }

  static void choose_box(Plan& plan) {
    // A smaller box spends more on starting blocks, and a larger one leaves room for too few.
    constexpr int kBoxBytes = 28 << 10;
    // Lines so short leave room for their records.
    const int capacity = plan.length < kSegment / 2
                             ? kBoxBytes * plan.length / (plan.length * sizeof(T) + 1)
                             : kBoxBytes / sizeof(T);
    const int width = choose_windows(plan, capacity), share = capacity / kTileThreads;

    // A second walk costs more than idle threads do, until half of them are idle.
    int depth = 1;
    if (plan.length > 2 * share) {
      depth = std::clamp<int64_t>(kTileThreads / width, 1, ceil_div(plan.length, share));
    }
    plan.run = ceil_div(plan.segments, depth * ceil_div(plan.length, capacity / width));
    if (depth > 1) plan.run |= 1;  // Even runs would start in the same banks.
    depth = std::min<int64_t>(depth, ceil_div(plan.segments, plan.run));

    int64_t slabs = plan.windows > 1 ? 1 : std::min(capacity / (plan.length * width), plan.outer);
    if (depth > 1) slabs = std::min<int64_t>(slabs, kTileThreads / (depth * width));
    plan.set_tile(std::max<int64_t>(slabs, 1), depth, width, plan.run);
  }

  template <bool kReads, bool kWrites, int kSteps>
  __device__ void visit_steps(uint32_t address, auto visit) {
    missing = plan_.reverse * (kSegment - kSteps);
    address -= missing * plan_.elements.row_pitch * sizeof(T);
    Segment<T, 1, kSteps> data[1];
    auto step = [&](int k) -> T& { return in_shared<T>(address + plan_.step_offsets[k]); };
#pragma unroll
    for (int k = 0; kReads && k < kSteps; ++k) data[0].steps[k].at[0] = step(k);
    visit(data);
#pragma unroll
    for (int k = 0; kWrites && k < kSteps; ++k) step(k) = data[0].steps[k].at[0];
  }

  template <bool kReads, bool kWrites>
  __device__ void visit_packs(uint32_t address, auto visit) {
    missing = 0;
    Adjacent<uint4, kPacks> packs{};
#pragma unroll
    for (int i = 0; kReads && i < kPacks; ++i)
      packs.at[i] = read_shared_pack(&in_shared<uint4>(address) + i);
    Data data[1] = {reinterpret<Data>(Data::ordered(reinterpret<Words>(packs), plan_.reverse))};
    visit(data);
    packs = reinterpret<decltype(packs)>(Data::ordered(reinterpret<Words>(data), plan_.reverse));
#pragma unroll
    for (int i = 0; kWrites && i < kPacks; ++i)
      write_shared_pack(&in_shared<uint4>(address) + i, packs.at[i]);
  }

  const Plan& plan_;
  Region region_;
  int opening_segment_, first_segment_, own_segments_;
  int partial_segment_, partial_steps_;
  int slab_, column_, segment_;  // Within the region.
};

}  // namespace kerasops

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

struct StagedPlan : LinePlan {
  int direction;  // Of the walk, 1 or -1.
  // In shared memory: between segments, and from a segment's start to each step of the walk.
  int segment_bytes, step_offsets[kSegment];
  bool packed_rows;  // Segments may be packs, whose single elements would share a few banks.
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
    plan.elements = StageLayout::of<T>(plan.outer, plan.length, plan.inner, plan.slabs, rows,
                                       plan.width, overlap);
    plan.records = StageLayout::of<uint8_t>(plan.outer, plan.segments, plan.inner, plan.slabs,
                                            ceil_div(rows, kSegment), plan.width, overlap);
    plan.records.offset = plan.elements.bytes;
    plan.shared_bytes = plan.elements.bytes + plan.records.bytes;

    const int row_bytes = plan.elements.row_pitch * sizeof(T);
    plan.direction = plan.reverse ? -1 : 1;
    plan.segment_bytes = kSegment * row_bytes;
    for (int k = 0; k < kSegment; ++k) {
      plan.step_offsets[k] = (plan.reverse ? kSegment - 1 - k : k) * row_bytes;
    }
    plan.packed_rows = plan.inner == 1 && plan.length % kSegment == 0;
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
    box_.slab = group * plan.slabs, box_.column = (block - group * plan.windows) * plan.window_step;
    box_.slabs = min(plan.outer - box_.slab, int64_t(plan.slabs));
    box_.columns = min(plan.inner - box_.column, int64_t(plan.width));
  }

  // `turn` counts chunks in the order of the walk.
  __device__ void seek(int turn) {
    const int rows = plan_.depth * plan_.run * kSegment;
    box_.row = int64_t(plan_.reverse ? plan_.chunks - 1 - turn : turn) * rows;
    box_.rows = min(plan_.length - box_.row, int64_t(rows));
    const int first = (plan_.reverse ? plan_.depth - 1 - thread.rank : thread.rank) * plan_.run;
    const int end = min(ceil_div(box_.rows, kSegment), first + plan_.run);
    own_segments_ = end - first, first_segment_ = plan_.reverse ? end - 1 : first;
    opening_segment_ = turn ? -1 : plan_.reverse ? (box_.rows - 1) / kSegment : 0;
    last_steps_ = live_steps(box_.rows % kSegment, plan_.reverse);
  }

  __device__ Stage<T> elements(const T* anchor) const { return {plan_.elements, box_, anchor}; }

  __device__ Stage<uint8_t> records(const uint8_t* anchor) const {
    Box box = box_;
    box.row /= kSegment, box.rows = ceil_div(box.rows, kSegment);
    return {plan_.records, box, anchor};
  }

  // Visits each of the thread's lines in turn, and one that does not exist if it has none. Threads
  // that share lines or walk chunks thus make one visit each, in which they may wait for another.
  __device__ void for_lines(auto visit) {
    slab_ = thread.slab, column_ = thread.column;
#pragma unroll 1
    for (int line = threadIdx.x;;) {
      visit();
      line += kTileThreads;
      if (line >= box_.slabs * plan_.width) return;
      slab_ = plan_.by_width.quotient(line), column_ = line - slab_ * plan_.width;
    }
  }

  // Calls `visit(data)` on the thread's segments of the current line, in the order of the walk.
  template <bool kReads, bool kWrites>
  __device__ void for_segments(const Stage<T>& stage, T blank, auto visit) {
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
      if (segment_ == unsigned(box_.rows) / kSegment) {
        visit_steps<kReads, kWrites>(address, last_steps_, blank, visit);
      } else {  // Needs no predicates.
        visit_steps<kReads, kWrites>(address, kAllSteps, blank, visit);
      }
    });
  }

  __device__ bool exists(int) const { return slab_ < box_.slabs && column_ < box_.columns; }
  __device__ int64_t slab(int) const { return box_.slab + slab_; }
  __device__ int64_t segment() const { return uint64_t(box_.row) / kSegment + segment_; }
  __device__ bool opens() const { return segment_ == opening_segment_; }
  __device__ int64_t place(int) const { return slab(0) * plan_.inner + box_.column + column_; }

  // The current segment, from any slab of an array whose lines are as long as these, and
  // which this launch does not write.
  __device__ void fetch(const T* input, int, int64_t from_slab, Data& data, T blank) const {
    const int64_t row =
        from_slab * plan_.length + segment() * kSegment + (plan_.reverse ? kSegment - 1 : 0);
    int64_t place = row * plan_.inner + box_.column + column_;
#pragma unroll
    for (int k = 0; k < kSegment; ++k) {
      const T* from =
          pinned(input + place);  // Else each load gets a branch, and waits for the last.
      data.steps[k].at[0] = blank;
      if (steps >> k & 1) data.steps[k].at[0] = __ldg(from);
      place += plan_.direction * plan_.inner;
    }
  }

  // Starts to fetch the box's part of an array that has an entry for each line.
  __device__ void prefetch_lines(const int* array) const {
    constexpr int kPerSector = 32 / sizeof(int);
    const int count = box_.slabs * box_.columns;
    for (int line = threadIdx.x * kPerSector; line < count; line += kTileThreads * kPerSector) {
      prefetch(array + box_.slab * plan_.inner + box_.column + line);
    }
  }

  __device__ uint8_t& record(const Stage<uint8_t>& stage) const {
    return in_shared<uint8_t>(stage.line(slab_, column_) + segment_ * plan_.records.row_pitch);
  }

  const TileThread thread;
  unsigned steps;

 private:
  using Words = typename Data::Row::Words;
  static constexpr int kPacks = sizeof(Data) / kPackBytes;
  static constexpr unsigned kAllSteps = (1 << kSegment) - 1;

  // Returns the width of a box. Rows too wide for one are cut into windows of about equal width.
  static int choose_windows(Plan& plan, int capacity) {
    // Few lines take narrower windows, to fill the GPU, down to where the halo costs too much.
    constexpr int kNarrowest = 4 * kHalo;
    const int64_t filling = plan.outer * plan.inner / (multiprocessors() * kBlocksPerProcessor);
    const int64_t widest =
        std::max(capacity / plan.length, std::clamp<int64_t>(filling, kNarrowest, kTileThreads));
    if (plan.inner <= widest) return plan.windows = 1, plan.window_step = plan.inner;

    const int halo = plan.inner % kPerPack<T> ? kHalo : 0;
    const int64_t fewest = ceil_div(plan.inner - halo, widest / kHalo * kHalo - halo);
    plan.window_step = ceil_div(plan.inner - halo, fewest * kHalo) * kHalo;
    plan.windows = ceil_div(plan.inner - halo, plan.window_step);
    return plan.window_step + halo;
  }

  static void choose_box(Plan& plan) {
    // A smaller box spends more on starting blocks, and a larger one leaves room for too few.
    constexpr int kBoxBytes = 28 << 10;
    // Lines so short have nearly as many records as elements.
    const int capacity = kBoxBytes / sizeof(T) / (plan.length < kSegment / 2 ? 2 : 1);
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

  template <bool kReads, bool kWrites>
  __device__ void visit_steps(uint32_t address, unsigned live, T blank, auto visit) {
    steps = live;
    Data data[1];
    auto step = [&](int k) -> T& { return in_shared<T>(address + plan_.step_offsets[k]); };
#pragma unroll
    for (int k = 0; k < kSegment; ++k) {
      data[0].steps[k].at[0] = blank;
      if (kReads && live >> k & 1) data[0].steps[k].at[0] = step(k);
    }
    visit(data);
#pragma unroll
    for (int k = 0; k < kSegment; ++k) {
      if (kWrites && live >> k & 1) step(k) = data[0].steps[k].at[0];
    }
  }

  template <bool kReads, bool kWrites>
  __device__ void visit_packs(uint32_t address, auto visit) {
    steps = kAllSteps;
    Adjacent<uint4, kPacks> packs{};
#pragma unroll
    for (int i = 0; kReads && i < kPacks; ++i)
      packs.at[i] = read_shared_pack(address + i * kPackBytes);
    Data data[1] = {reinterpret<Data>(Data::ordered(reinterpret<Words>(packs), plan_.reverse))};
    visit(data);
    packs = reinterpret<decltype(packs)>(Data::ordered(reinterpret<Words>(data), plan_.reverse));
#pragma unroll
    for (int i = 0; kWrites && i < kPacks; ++i)
      write_shared_pack(address + i * kPackBytes, packs.at[i]);
  }

  const Plan& plan_;
  Box box_;
  int opening_segment_, first_segment_, own_segments_;
  unsigned last_steps_;
  int slab_, column_, segment_;  // Within the box.
};

}  // namespace kerasops

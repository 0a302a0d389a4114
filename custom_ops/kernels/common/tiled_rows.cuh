// The row kernels for any layout. A block copies a tile of rows to shared memory, where threads
// take them an element at a time.
//
//   short_rows   A thread owns whole rows.
//   sliced_rows  Several threads share a row. One that does not fit passes through in parts, twice.
//                If there are then too few tiles for the GPU, blocks share a row too (pieces.cuh).
#pragma once

#include <optional>

#include "kernels/common/box.cuh"
#include "kernels/common/divisor.cuh"
#include "kernels/common/pieces.cuh"
#include "kernels/common/walks.cuh"

namespace kerasops::rows {

constexpr int kMaxTileThreads = 512;
constexpr int kSidePadding = 2 * kLinePacks * kPackBytes;  // A cache line at each end.
constexpr int kMaxPackedTileRow = 448;  // In bytes. Longer ones would leave an SM too few threads.

// A slab is all that has one `outer` index. A tile is some slabs, or some columns of one.
struct Tiling {
  enum class Lines { kOne, kPerSlab, kPerClass };

  // Where a tile's row starts in shared memory.
  __device__ int place(int row) const { return row + by_width.quotient(row) * slab_gap; }

  Lines lines;
  BoxLayout layout;
  int slabs, width;
  int depth;        // The elements of a row that are held at once.
  int class_pitch;  // Between two of them in shared memory.
  int slab_gap;     // From the end of a slab's first class to the next slab, in shared memory.
  SmallDivisor by_width;
  int capacity;  // The elements of each input in shared memory.
  int threads, slices;
  bool in_packs;          // Whether one thread can take each row a pack at a time.
  int64_t across, count;  // Tiles in a slab, and in all.
};

// A block's rows, of which it holds the elements from `from` to `end`.
template <class Op>
class Tile {
 public:
  using T = typename Op::First;
  using U = typename Op::Second;

  __device__ Tile(const Op& op, const RowShape& shape, const Tiling& tiling, int64_t index)
      : op_(op), shape_(shape), tiling_(tiling) {
    const int64_t group = tiling.across == 1 ? index : divide(index, tiling.across);
    const int64_t column = (index - group * tiling.across) * tiling.width;
    const int64_t slab_row = group * tiling.slabs * shape.inner;
    base = slab_row + column;
    rows = min(tiling.across == 1 ? shape.rows - base : shape.inner - column,
               int64_t(tiling.slabs * tiling.width));
    origin_ = slab_row * shape.length + column;
  }

  __device__ void fetch(int first, int last) {
    from = first, end = last;
    first_address_ = pinned(shared_address(box().fetch(firsts(), op_.first, shape_.elements())));
    if constexpr (Op::kHasSecond) {
      second_address_ =
          pinned(shared_address(box().fetch(seconds(), op_.second, shape_.elements())));
    }
  }

  // The op, with what it reads for each of these rows on its way to shared memory.
  __device__ decltype(auto) localized() const {
    if constexpr (Op::kHasSides) {
      const BoxLayout layout{0, 0, __ffs(blockDim.x) - 1, kLinePacks};
      auto* held = static_cast<uint8_t*>(spare());
      Op op = op_;
      op.localize([&](const void* tensor, int bytes) -> const void* {
        const Box box{layout, base * bytes, 1, rows * bytes};
        const uint8_t* first =
            box.fetch(held, static_cast<const uint8_t*>(tensor), shape_.rows * bytes);
        held += (box.span + kSidePadding - 1) & -(kSidePadding / 2);
        // Pinned, since an address known to be shared would wrap at 32 bits.
        return pinned(first) - box.start;
      });
      return op;
    } else {
      return (op_);
    }
  }

  __device__ void await() const {
    await_copies();
    __syncthreads();
  }

  // Writes the output, if there is one, and frees shared memory for the next fetch.
  __device__ void release() const {
    __syncthreads();
    if (!op_.output) return;
    box().store(firsts(), op_.first, op_.output);
    __syncthreads();
  }

  __device__ Walk<Op> walk(int row, int slice, int slices) const {
    const int pitch = tiling_.class_pitch, place = tiling_.place(row) + slice * pitch;
    return {{first_address_ + place * int(sizeof(T)), slices * pitch * int(sizeof(T))},
            {second_address_ + place * int(sizeof(U)), slices * pitch * int(sizeof(U))},
            from + slice,
            slices,
            (end - from - slice + slices - 1) >> (__ffs(slices) - 1)};
  }

  // From the tensor, and not from what is held.
  __device__ float element(int row, int j) const {
    const int64_t start =
        origin_ + row + int64_t(row / tiling_.width) * tiling_.width * (shape_.length - 1);
    return float(op_.first[start + j * shape_.inner]);
  }

  // What follows the inputs in shared memory.
  __device__ void* spare() const { return seconds() + Op::kHasSecond * tiling_.capacity; }

  int64_t base;
  int rows, from, end;

 private:
  __device__ T* firsts() const { return reinterpret_cast<T*>(shared_packs()); }
  __device__ U* seconds() const { return reinterpret_cast<U*>(firsts() + tiling_.capacity); }

  __device__ Box box() const {
    const int64_t start = origin_ + from * shape_.inner;
    const int depth = end - from;
    switch (tiling_.lines) {
      case Tiling::Lines::kOne:
        return {tiling_.layout, start, 1, rows * depth};
      case Tiling::Lines::kPerSlab:
        return {tiling_.layout, start, tiling_.by_width.quotient(rows), tiling_.width * depth};
      default:
        return {tiling_.layout, start, depth, rows};
    }
  }

  const Op& op_;
  const RowShape& shape_;
  const Tiling& tiling_;
  int64_t origin_;
  uint32_t first_address_, second_address_ = 0;
};

template <class Op>
__global__ void __launch_bounds__(kMaxTileThreads, 2)
    short_rows(Op op, RowShape shape, Tiling tiling) {
  if (op.idle()) return;
  float total = 0;
  for (int64_t index = blockIdx.x; index < tiling.count; index += gridDim.x) {
    Tile<Op> tile(op, shape, tiling, index);
    tile.fetch(0, shape.length);
    const Op& local_op = tile.localized();
    tile.await();
#pragma unroll 1
    for (int local = threadIdx.x; local < tile.rows; local += blockDim.x) {
      const Walk<Op> walk = tile.walk(local, 0, 1);
      typename Op::Row row = local_op.begin(tile.base + local);
      op.look(row, [&](int j) { return float(walk.firsts[j]); });
      auto run = [&](const auto& walk) {
        typename Op::Stats stats{};
        walk.reduce(op, row, stats);
        total += op.finish(row, stats, tile.base + local, true);
        if (op.output) walk.rewrite(op, row);
      };
      // With a known length, the shortest rows stay in registers and lose their branches.
      if (shape.length == 2) {
        run(Walk<Op>{walk.firsts, walk.seconds, 0, 1, 2});
      } else if (shape.length == 3) {
        run(Walk<Op>{walk.firsts, walk.seconds, 0, 1, 3});
      } else if (tiling.in_packs) {
        run(PackWalk<Op>(walk));
      } else {
        run(walk);
      }
    }
    tile.release();
  }
  op.end(total);
}

// Unless a tile is held whole, all its rows must have threads at once.
template <class Op>
__global__ void __launch_bounds__(kMaxTileThreads, 2)
    sliced_rows(Op op, RowShape shape, Tiling tiling, Pieces<typename Op::Stats> pieces) {
  if (op.idle()) return;
  using Stats = typename Op::Stats;
  // Neighbouring threads take neighbouring elements, which keeps them in different banks.
  const int slices = tiling.slices, slice_bits = __ffs(slices) - 1;
  const int at_once = blockDim.x >> slice_bits;
  const bool transposed = shape.inner > 1 && slices > 1;
  const int own = transposed ? threadIdx.x & (at_once - 1) : threadIdx.x >> slice_bits;
  const int slice = transposed ? threadIdx.x >> (__ffs(at_once) - 1) : threadIdx.x & (slices - 1);
  float total = 0;

  const int64_t jobs = tiling.count * pieces.count;
  for (int64_t turn = blockIdx.x; turn < jobs; turn += gridDim.x) {
    const int64_t job = pieces.merged ? jobs - 1 - turn : turn;  // The last may still be cached.
    const int piece = pieces.sums ? divide(job, tiling.count) : 0;
    const int from = piece * pieces.length, end = min(from + pieces.length, shape.length);
    Tile<Op> tile(op, shape, tiling, job - piece * tiling.count);
    const int start = pieces.merged ? end - 1 - (end - 1 - from) % tiling.depth : from;
    tile.fetch(start, min(start + tiling.depth, end));

#pragma unroll 1
    for (int local = own; local - own < tile.rows; local += at_once) {
      const bool real = local < tile.rows, leader = real && slice == 0 && piece == 0;
      const int64_t index = tile.base + (real ? local : 0);
      auto walk = [&] { return real ? tile.walk(local, slice, slices) : Walk<Op>{.step = slices}; };
      typename Op::Row row = op.begin(index);
      if (local == own) tile.await();  // Here, so that the copies overlap the loads in `begin`.
      op.look(row, [&](int j) {
        if (tiling.depth < shape.length) return tile.element(real ? local : 0, j);
        return real ? float(tile.walk(local, 0, 1).firsts[j]) : 0;
      });

      Stats stats{};
      if (pieces.merged) {
        stats = pieces.sums[index * pieces.count];
      } else {
        while (true) {
          walk().reduce(op, row, stats);
          if (tile.end == end) break;
          __syncthreads();
          tile.fetch(tile.end, min(tile.end + tiling.depth, end));
          tile.await();
        }
        // Merging wants the slices of a row in neighbouring threads.
        Stats* const by_row = static_cast<Stats*>(tile.spare());
        if (transposed) {
          by_row[own * slices + slice] = stats;
          __syncthreads();
          stats = by_row[threadIdx.x];
        }
        __syncwarp();  // Others may still `look` at what this thread rewrites.
        stats = merge_in_block<Op>(stats, slices);
        if (transposed) {
          by_row[threadIdx.x] = stats;
          __syncthreads();
          stats = by_row[own * slices + slice];
        }
        if (pieces.sums) {
          if (real && slice == 0) pieces.sums[index * pieces.count + piece] = stats;
          break;
        }
      }
      const float result = op.finish(row, stats, index, leader);
      if (leader) total += result;
      if (!op.output) continue;

      // Backwards: the last part is still here, and the one before is likeliest to be cached.
      while (true) {
        walk().rewrite(op, row);
        if (tile.from == from) break;
        tile.release();
        tile.fetch(tile.from - tiling.depth, tile.from);
        tile.await();
      }
    }
    tile.release();
  }
  op.end(total);
}

// Lays a tile out in shared memory, given its `slabs`, `width`, `depth` and `threads`.
template <class Op>
void lay_out(Tiling& tiling, RowShape shape, bool aligned) {
  using T = typename Op::First;
  constexpr int N = kPerPack<T>;
  constexpr int kHalfLine = kLinePacks / 2 * N;
  const int slab = tiling.depth * tiling.width;
  int lines = 1, slab_pitch = slab;
  if (tiling.width < shape.inner) {
    // Copies are fastest between like places in a cache line, which short lines cannot afford.
    const int alignment =
        std::bit_floor(std::clamp<unsigned>(tiling.width / N / kLinePacks, 1, kLinePacks));
    tiling.lines = Tiling::Lines::kPerClass, lines = tiling.depth;
    tiling.layout = BoxLayout::of<T>(tiling.width, shape.inner, !aligned || shape.inner % N,
                                     alignment, tiling.threads);
  } else if (tiling.slabs > 1 && !tiling.in_packs && tiling.width < kHalfLine &&
             slab % kHalfLine == 0) {
    // Unpadded, the slabs that a warp takes would start in the same banks.
    tiling.lines = Tiling::Lines::kPerSlab, lines = tiling.slabs;
    tiling.layout = BoxLayout::of<T>(slab, slab, true, 1, tiling.threads);
    slab_pitch = tiling.layout.pitch;
  } else {
    tiling.lines = Tiling::Lines::kOne;
    tiling.layout = BoxLayout::of_one_line<T>(tiling.slabs * slab, tiling.threads);
  }
  tiling.class_pitch = tiling.width < shape.inner ? tiling.layout.pitch : tiling.width;
  tiling.slab_gap = slab_pitch - tiling.width;
  tiling.by_width = SmallDivisor(tiling.width);
  tiling.capacity = tiling.layout.template capacity<T>(lines);
  tiling.across = ceil_div(shape.inner, tiling.width);
  tiling.count = ceil_div(shape.rows / shape.inner, tiling.slabs) * tiling.across;
}

// Neighbouring rows that fill this many bytes, or all that there are.
template <class Op>
int line_width(RowShape shape, int bytes) {
  return std::min<int>(power_of_two_at_least(shape.inner), bytes / sizeof(typename Op::First));
}

// A tile of whole rows, if one fits.
template <class Op>
std::optional<Tiling> whole_tiling(const Op& op, RowShape shape, bool aligned) {
  constexpr int N = kPerPack<typename Op::First>;
  constexpr int kMaxThreadBytes = 256;    // More would cost occupancy.
  constexpr int kThreadBytes = 128;       // Less would leave too few loads in flight.
  constexpr int kTileBytes = 54 << 10;    // Four blocks per SM overlap loads with stores.
  constexpr int kLeastBudget = 40 << 10;  // Holds a tile of the most that threads take.
  constexpr int kSectorBytes = 32;
  constexpr int kLineBytes = 256;  // Repays what is done once per line.
  // A line must fill a sector. If it starts anywhere, its ends would dominate under a cache line.
  const bool whole_sectors = aligned && shape.inner % (2 * N) == 0;
  const int narrowest = whole_sectors ? kSectorBytes : kLinePacks * kPackBytes;
  const int64_t row_bytes = int64_t(shape.length) * kElementBytes<Op>;
  int together = line_width<Op>(shape, kLineBytes);
  while (together > line_width<Op>(shape, narrowest) && together * row_bytes > kTileBytes)
    together /= 2;
  // A larger tile is worth its lower occupancy only where passing through in parts is slow.
  const bool streams_well =
      !op.output || (shape.inner > 1 && shape.inner <= kMaxTileThreads && !whole_sectors);
  const int budget =
      std::clamp(max_shared_bytes() / 2, kLeastBudget, streams_well ? kTileBytes : INT32_MAX);
  if (std::min<int64_t>(together, shape.inner) * row_bytes > budget) return {};

  Tiling tiling{.slabs = 1, .depth = shape.length};
  tiling.in_packs = aligned && shape.inner == 1 && shape.length % N == 0 && shape.length > 0 &&
                    row_bytes <= kMaxPackedTileRow;
  if (tiling.in_packs) {
    tiling.slices = 1, tiling.threads = row_bytes > kMaxThreadBytes ? kThreads / 4 : kThreads / 2;
  } else {
    const int slices = power_of_two_at_least(ceil_div(row_bytes, kMaxThreadBytes));
    tiling.threads = std::clamp(slices * together, kThreads / 2, kMaxTileThreads);
    tiling.slices = std::min(slices, tiling.threads / together);
  }
  const int at_once = tiling.threads / tiling.slices;
  const int held_bytes = std::max<int>(row_bytes + op.side_bytes(), kPackBytes / 2);
  const int rows = at_once * ceil_div(kThreadBytes * tiling.slices, held_bytes);
  const int nearest = (rows + shape.inner / 2) / shape.inner;
  const bool fits = nearest * shape.inner * held_bytes <= std::min(kTileBytes, budget);
  if (const int slabs = fits ? nearest : rows / shape.inner) {
    tiling.width = shape.inner, tiling.slabs = slabs;
  } else {
    const int even = ceil_div(shape.inner, ceil_div(shape.inner, rows));
    tiling.width = std::min<int64_t>(ceil_div(even, together) * together, shape.inner);
  }
  lay_out<Op>(tiling, shape, aligned);
  if (tiling.capacity * kElementBytes<Op> > budget + kSidePadding) return {};
  return tiling;
}

// A tile that takes its rows in parts.
template <class Op>
Tiling streaming_tiling(RowShape shape, bool aligned) {
  constexpr int kPartBytes = 32 << 10;  // Four blocks per SM, even with padded lines.
  constexpr int kLineBytes = 512;
  // Memory is faster on long lines, but the GPU needs enough blocks, whose sums must have room.
  const int64_t most_sums = std::max<int64_t>(shape.rows, kPieceBytes / sizeof(typename Op::Stats));
  int together = shape.inner <= kMaxTileThreads ? power_of_two_at_least(shape.inner)
                                                : line_width<Op>(shape, kLineBytes);
  while (together > kWarp && most_sums / together < 2 * multiprocessors()) together /= 2;
  for (;; together /= 2) {  // A T4 has no room for the widest.
    Tiling tiling{.slabs = 1,
                  .width = int(std::min<int64_t>(together, shape.inner)),
                  .threads = std::max(kThreads, together),
                  .slices = std::max(kThreads / together, 1)};
    const int round = tiling.slices * Walk<Op>::kChunk;
    tiling.depth = round * ceil_div(kPartBytes, round * tiling.width * kElementBytes<Op>);
    lay_out<Op>(tiling, shape, aligned);
    const int sums_bytes = tiling.threads * sizeof(typename Op::Stats);
    const int bytes = tiling.capacity * kElementBytes<Op> + sums_bytes;
    if (bytes <= max_shared_bytes() || together <= kWarp) return tiling;
  }
}

// `scratch` is null, or has `kPieceBytes`.
template <class Op>
int64_t launch_tiled(const Args& args, const Op& op, RowShape shape, bool aligned,
                     int64_t max_blocks, void* scratch) {
  using Stats = typename Op::Stats;
  const std::optional<Tiling> whole = whole_tiling(op, shape, aligned);
  const Tiling tiling = whole ? *whole : streaming_tiling<Op>(shape, aligned);
  Grid grid{std::min(tiling.count, max_blocks), tiling.threads,
            tiling.capacity * kElementBytes<Op>};
  if (whole && tiling.slices == 1) {
    if (op.side_bytes()) {
      grid.shared_bytes += tiling.slabs * tiling.width * op.side_bytes() + kMaxSides * kSidePadding;
    }
    launch(args, short_rows<Op>, grid, op, shape, tiling);
    return grid.blocks;
  }
  if (shape.inner > 1) grid.shared_bytes += tiling.threads * sizeof(Stats);

  constexpr int kBlocksPerSM = 8;  // Several waves, so that a ragged last one costs little.
  const int64_t wanted =
      std::min(kBlocksPerSM * multiprocessors() / tiling.count, most_pieces<Op>(shape));
  auto launch_pass = [&](const Op& op, Pieces<Stats> pieces) {
    grid.blocks = std::min(tiling.count * pieces.count, max_blocks);
    launch(args, sliced_rows<Op>, grid, op, shape, tiling, pieces);
    return grid.blocks;
  };
  if (shape.length <= tiling.depth || !scratch || wanted < 2)
    return launch_pass(op, {1, shape.length});
  const int length = ceil_div(shape.length, wanted * tiling.depth) * tiling.depth;
  const Pieces<Stats> pieces{ceil_div(shape.length, length), length, static_cast<Stats*>(scratch)};
  return launch_in_pieces(args, op, shape, pieces, launch_pass);
}

}  // namespace kerasops::rows

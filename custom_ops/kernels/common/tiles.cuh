// Chooses how lines move: packed where their sizes and alignment suit, else staged.
#pragma once

#include "kernels/common/packed_tiles.cuh"
#include "kernels/common/staged_tiles.cuh"

namespace kerasops {

// What an op does with its lines.
enum class Work { kScan, kReduction };

template <class T, Work kWork>
bool suits_packed_columns(const LinePlan& lines) {
  constexpr int kNarrowestBytes = 64;  // Narrower rows leave most of each transaction unused.
  const int64_t row_bytes = lines.inner * sizeof(T);
  if (!lines.aligned || row_bytes % kPackBytes || row_bytes < kNarrowestBytes) return false;
  if (kWork == Work::kReduction) return true;
  // Steps past a line's end cost as much as the others, which only a lone 16-bit maximum affords.
  constexpr double kLeastFill = 0.7;
  const bool sparse = lines.length < kLeastFill * lines.segments * kSegment;
  if (sparse && (sizeof(T) > 2 || lines.sums || lines.paired)) return false;
  // A scan gains more from staging narrow rows that split cache lines than a reduction does.
  return row_bytes % kCacheLineBytes == 0 || lines.inner > kTileThreads;
}

// For 16-bit rows, joining a scan's segments costs more than staging them.
template <class T, Work kWork>
constexpr bool kPacksRows = kWork == Work::kReduction || sizeof(T) > 2;

inline bool suits_packed_rows(const LinePlan& lines) {
  return lines.aligned && lines.inner == 1 && lines.length % kSegment == 0;
}

// Calls `visit.operator()<Tiles>()` with the tiles that suit the lines.
template <class T, Work kWork, class Visit>
void dispatch_tiles(const LinePlan& lines, Visit visit) {
  if constexpr (!std::is_integral_v<T>) {  // Integers are too rare to repay the build time.
    if (suits_packed_columns<T, kWork>(lines)) {
      return visit.template operator()<PackedTiles<T, Packed::kColumns>>();
    }
    if constexpr (kPacksRows<T, kWork>) {
      if (suits_packed_rows(lines))
        return visit.template operator()<PackedTiles<T, Packed::kRows>>();
    }
  }
  visit.template operator()<StagedTiles<T>>();
}

// Returns `visit.operator()<ColumnTiles, RowTiles>()`, for the columns and the rows of some maps.
template <class T, Work kWork, class Visit>
auto dispatch_tile_pair(const LinePlan& columns, const LinePlan& rows, Visit visit) {
  using Columns = PackedTiles<T, Packed::kColumns>;
  if (suits_packed_columns<T, kWork>(columns)) {
    if (suits_packed_columns<T, kWork>(rows)) return visit.template operator()<Columns, Columns>();
    if constexpr (kPacksRows<T, kWork>) {
      if (suits_packed_rows(rows))
        return visit.template operator()<Columns, PackedTiles<T, Packed::kRows>>();
    }
  }
  return visit.template operator()<StagedTiles<T>, StagedTiles<T>>();
}

// Two passes over one array share the cache if one grid holds both, and deals their blocks out
// evenly. The second pass's blocks start `lag` turns late.
struct Interleaving {
  struct Turn {
    bool second;
    int block;  // Negative for a turn with nothing to do.
  };

  Grid grid(const LinePlan& first, const LinePlan& second) const {
    return {first_blocks + second_blocks + lag, std::max(first.threads, second.threads),
            std::max(first.shared_bytes, second.shared_bytes)};
  }

  __device__ Turn turn(unsigned index) const {
    const int64_t both = first_blocks + second_blocks, share = index * second_blocks;
    if (index >= both) return {true, int(index - first_blocks - lag)};
    const int seconds = divide(share, both);
    if (share + second_blocks >= (seconds + 1) * both) return {true, int(seconds - lag)};
    return {false, int(index - seconds)};
  }

  int64_t first_blocks, second_blocks, lag = 0;
};

}  // namespace kerasops

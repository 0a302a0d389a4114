// The lines along the middle axis of (outer, length, inner), and how threads share them.
//
// A segment is 8 steps of a line. A block covers a chunk of each of its lines at once, with `depth`
// threads on each, and then walks on to the next. tiles.cuh chooses how the elements move.
#pragma once

#include "kernels/common/words.cuh"

namespace kerasops {

constexpr int kSegment = 8;
constexpr int kTileThreads = 128;  // At most. Small blocks wait less at their barriers.

struct Range {
  int64_t begin, end;
};

struct LinePlan {
  LinePlan(int64_t outer, int64_t length, int64_t inner, bool reverse, bool aligned)
      : outer(outer),
        length(length),
        inner(inner),
        segments(ceil_div(length, kSegment)),
        reverse(reverse),
        aligned(aligned) {}

  void set_tile(int new_slabs, int new_depth, int new_width, int segments_per_thread = 1) {
    slabs = new_slabs, depth = new_depth, width = new_width;
    chunks = ceil_div(segments, depth * segments_per_thread);
    within_warp = kWarp % (depth * width) == 0;
  }

  int64_t outer, length, inner, segments, blocks;
  bool reverse, aligned;
  bool paired = false;  // Another pass over the same maps shares the launch.
  bool sums = false;    // It is a scan of sums, which takes twice the instructions of a maximum.
  // A tile's threads are (slabs, depth, width): along `outer`, `length` and `inner`.
  int slabs, depth, width, chunks;
  int threads, shared_bytes = 0;
  bool within_warp;  // No line spans two warps, so shuffles can join its segments.
};

// A thread's place in its tile. `rank` counts segments in the order of the walk.
struct TileThread {
  __device__ explicit TileThread(const LinePlan& plan)
      : slab(threadIdx.x / plan.width / plan.depth),
        rank(threadIdx.x / plan.width - slab * plan.depth),
        column(threadIdx.x % plan.width) {}

  int slab, rank, column;
};

// Joins the states of a line's threads, with `State::prepend(earlier)`. The whole block must call.
template <class State>
class SegmentJoiner {
 public:
  __device__ SegmentJoiner(const LinePlan& plan, TileThread thread)
      : plan_(plan), rank_(thread.rank) {}

  // Takes the state of this thread's segment alone.
  __device__ void join(const State& own) {
    joined_ = own;
    publish();
    for (int distance = 1; distance < plan_.depth; distance *= 2) {
      const State earlier = peer(rank_ >= distance ? -distance : 0);
      if (rank_ >= distance) joined_.prepend(earlier);
      publish();
    }
  }

  // After `join`: the state of the segments before this thread's, or `first` if there are none.
  __device__ State before(const State& first) const {
    const State previous = peer(rank_ ? -1 : 0);
    return rank_ ? previous : first;
  }

  __device__ State total() const { return peer(plan_.depth - 1 - rank_); }

 private:
  static constexpr int kWords = sizeof(State) / sizeof(uint32_t);
  struct Words {
    uint32_t at[kWords];
  };

  // Word by word, to avoid bank conflicts. There are two, so that a round needs only one barrier.
  __device__ auto& buffer() const {
    __shared__ uint32_t buffers[2][kWords][kTileThreads];
    return buffers[turn_];
  }

  __device__ void publish() {
    if (plan_.within_warp) return;
    turn_ ^= 1;
    const auto words = reinterpret<Words>(joined_);
#pragma unroll
    for (int k = 0; k < kWords; ++k) buffer()[k][threadIdx.x] = words.at[k];
    __syncthreads();
  }

  // The published state of the thread that is `ranks` further along this line.
  __device__ State peer(int ranks) const {
    const int source = min(threadIdx.x + ranks * plan_.width, blockDim.x - 1);
    auto words = reinterpret<Words>(joined_);
    if (plan_.within_warp) {
#pragma unroll
      for (uint32_t& word : words.at) word = __shfl_sync(kAllLanes, word, source);
    } else {
#pragma unroll
      for (int k = 0; k < kWords; ++k) words.at[k] = buffer()[k][source];
    }
    return reinterpret<State>(words);
  }

  const LinePlan& plan_;
  int rank_, turn_ = 0;
  State joined_;
};

// The segment of `kWidth` adjacent lines, in the order of the walk.
template <class T, int kWidth, int kLength = kSegment>
struct Segment {
  static constexpr int kSteps = kLength;  // Only a staged line's last segment may have fewer.
  using Step = Adjacent<T, kWidth>;
  using Row = Adjacent<T, kSegment>;

  // `start` is the first step in memory; `live` has a bit for each step that exists.
  template <bool kLastUse = false>
  __device__ void load(const T* start, int64_t stride, bool reverse, unsigned live, T blank) {
    using Words = typename Step::Words;
    Words words[kSegment];
    each_step(start, stride, reverse, [&](int k, const T* from) {
      words[k] = reinterpret<Words>(Step::filled(blank));
      if (live >> k & 1) words[k] = read_words<kLastUse, Words>(from);
    });
#pragma unroll
    for (int k = 0; k < kSegment; ++k) steps[k] = reinterpret<Step>(words[k]);
  }

  template <bool kLastUse = false>
  __device__ void store(T* start, int64_t stride, bool reverse, unsigned live) const {
    using Words = typename Step::Words;
    each_step(start, stride, reverse, [&](int k, T* to) {
      if (live >> k & 1) write_words<kLastUse>(to, reinterpret<Words>(steps[k]));
    });
  }

  // Unless these are pinned, each access gets a branch and an address that is worked out afresh.
  static __device__ void each_step(auto* place, int64_t stride, bool reverse, auto visit) {
    stride = pinned(stride);
    if (reverse) place += (kSegment - 1) * stride, stride = -stride;
#pragma unroll
    for (int k = 0; k < kSegment; ++k, place += stride) {
      place = pinned(place);
      __builtin_assume(__isGlobal(place));
      visit(k, place);
    }
  }

  // For a single line whose steps are adjacent, and either all live or none.
  template <bool kLastUse>
  __device__ void load_row(const T* start, bool reverse, unsigned live, T blank) {
    using Words = typename Row::Words;
    Words words = reinterpret<Words>(Row::filled(blank));
    if (live) words = read_words<kLastUse, Words>(start);
    *this = reinterpret<Segment>(ordered(words, reverse));
  }

  template <bool kLastUse>
  __device__ void store_row(T* start, bool reverse, unsigned live) const {
    using Words = typename Row::Words;
    if (live) write_words<kLastUse>(start, ordered(reinterpret<Words>(*this), reverse));
  }

  template <int N>
  static __device__ Adjacent<uint32_t, N> ordered(Adjacent<uint32_t, N> words, bool reverse) {
    constexpr unsigned kFirstWord = 0x3210, kSecondReversed = sizeof(T) == 2 ? 0x5476 : 0x7654;
    Adjacent<uint32_t, N> result;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      result.at[i] =
          __byte_perm(words.at[i], words.at[N - 1 - i], reverse ? kSecondReversed : kFirstWord);
    }
    return result;
  }

  __device__ void add(const Segment& other) {
#pragma unroll
    for (int k = 0; k < kSegment; ++k) {
#pragma unroll
      for (int w = 0; w < kWidth; ++w) steps[k].at[w] += other.steps[k].at[w];
    }
  }

  Step steps[kSteps];
};

template <class T, int kWidth, int kSteps, int kTiles>
__device__ T& element(Segment<T, kWidth, kSteps> (&data)[kTiles], int line, int k) {
  return data[line / kWidth].steps[k].at[line % kWidth];
}

// A bit for each of the `count` steps that a segment has, in the order of the walk.
__device__ inline unsigned live_steps(int count, bool reverse) {
  return ((1u << count) - 1) << (reverse ? kSegment - count : 0);
}

}  // namespace kerasops

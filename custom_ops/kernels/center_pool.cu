// The maximum of each column of one map plus that of each row of another.
//
// Forward: two reads and a write. Backward: two writes, and two reads of the upstream gradient.
// Both reads are in one launch, so the second finds the cache warm. The size regimes are those of
// common/tiles.cuh.
#include "kernels/common/divisor.cuh"
#include "kernels/common/running_max.cuh"
#include "kernels/common/tiles.cuh"

namespace kerasops {
namespace {

// Each line's maximum, and the lowest index that holds it.
template <class T, int kLines>
struct Best {
  static __device__ T blank() { return T(-INFINITY); }

  static __device__ Best start() {
    Best state;
#pragma unroll
    for (int line = 0; line < kLines; ++line) state.max[line] = -INFINITY, state.index[line] = 0;
    return state;
  }

  __device__ void take(int line, int at, float element) {
    if (beats(element, max[line])) max[line] = element, index[line] = at;
  }

  // A thread takes a segment of every chunk, so `other` may hold earlier or later elements.
  __device__ void prepend(const Best& other) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) {
      const bool wins = other.index[line] < index[line] ? !beats(max[line], other.max[line])
                                                        : beats(other.max[line], max[line]);
      if (wins) max[line] = other.max[line], index[line] = other.index[line];
    }
  }

  float max[kLines];
  int index[kLines];
};

template <class T, int kLines>
struct Sums {
  static __device__ T blank() { return T(0.f); }
  static __device__ Sums start() { return {}; }
  __device__ void take(int line, int, float element) { sum[line] += element; }

  __device__ void prepend(const Sums& other) {
#pragma unroll
    for (int line = 0; line < kLines; ++line) sum[line] += other.sum[line];
  }

  float sum[kLines];
};

// Calls `visit(t, w, line)` for each of a thread's lines.
template <class Tiles, class Visit>
__device__ void for_lines(Visit visit) {
#pragma unroll
  for (int line = 0; line < Tiles::kLines; ++line) {
    visit(line / Tiles::kWidth, line % Tiles::kWidth, line);
  }
}

template <class State, class Tiles, class Data>
__device__ void take_segments(State& state, const Tiles& tiles, const Data (&data)[Tiles::kTiles]) {
  for_lines<Tiles>([&](int t, int w, int line) {
#pragma unroll
    for (int k = 0; k < Data::kSteps; ++k) {
      state.take(line, int(tiles.segment()) * kSegment + k, data[t].steps[k].at[w]);
    }
  });
}

// Every thread of a line gets its result.
template <class State>
__device__ State joined(const LinePlan& plan, TileThread thread, const State& own) {
  if (plan.depth == 1) return own;
  SegmentJoiner<State> joiner(plan, thread);
  joiner.join(own);
  return joiner.total();
}

// Reduces each line of `input` to a `State`, between calls of `open()` and `close(state)`. Then, if
// there is an output, `fill(state, data)` makes each of its segments.
template <class State, class T, Packed kPacked>
__device__ void reduce_and_fill(const LinePlan& plan, PackedTiles<T, kPacked>& tiles,
                                const T* input, T* output, auto open, auto close, auto fill) {
  using Tiles = PackedTiles<T, kPacked>;
  open();
  State state = State::start();
  for (int turn = 0; turn < plan.chunks; ++turn) {
    tiles.seek(turn);
    typename Tiles::Data data[Tiles::kTiles];
    tiles.load(input, data, State::blank());
    take_segments(state, tiles, data);
  }
  state = joined(plan, tiles.thread, state);
  close(state);
  for (int turn = 0; output && turn < plan.chunks; ++turn) {
    tiles.seek(turn);
    typename Tiles::Data data[Tiles::kTiles];
    fill(state, data);
    tiles.store(output, data);
  }
}

// The last chunk to be read is the first to be filled, since a thread may have many lines in it.
template <class State, class T>
__device__ void reduce_and_fill(const LinePlan& plan, StagedTiles<T>& tiles, const T* input,
                                T* output, auto open, auto close, auto fill) {
  const int last = plan.chunks - 1;
  State state = State::start();
  for (int turn = 0; turn <= (output ? 2 * last : last); ++turn) {
    const bool reads = turn <= last, fills = output && turn >= last;
    tiles.seek(reads ? turn : turn - plan.chunks);
    const Stage<T> stage = tiles.elements(output ? output : input);
    __syncthreads();
    if (reads) stage.start_load(input), stage.finish_load(input);
    tiles.for_lines([&] {
      if (turn == 0) open(), state = State::start();
      if (reads) {
        tiles.template for_segments<true, false>(
            stage, [&](auto& data) { take_segments(state, tiles, data); });
      }
      if (turn == last) state = joined(plan, tiles.thread, state), close(state);
      if (fills) {
        tiles.template for_segments<false, true>(stage, [&](auto& data) { fill(state, data); });
      }
    });
    if (fills) __syncthreads(), stage.store(output);
  }
}

// For columns there is no `y`, and it writes `column_max`. For rows it adds that to their maximum.
template <class T, class Tiles>
__global__ void __launch_bounds__(kTileThreads, Tiles::kBlocksPerProcessor)
    pool_lines(typename Tiles::Plan plan, const T* input, int* winners, T* column_max,
               Divisor height, T* y) {
  using State = Best<T, Tiles::kLines>;
  Tiles tiles(plan, blockIdx.x);
  if constexpr (Tiles::kStaged) {
    if (y) tiles.prefetch_slabs(column_max, height);  // Else each line would wait for memory.
  }
  auto keep = [&](const State& best) {
#pragma unroll
    for (int t = 0; t < Tiles::kTiles; ++t) {
      if (tiles.thread.rank || !tiles.exists(t)) continue;
      Adjacent<int, Tiles::kWidth> indices;
      Adjacent<T, Tiles::kWidth> maxima;
#pragma unroll
      for (int w = 0; w < Tiles::kWidth; ++w) {
        indices.at[w] = best.index[t * Tiles::kWidth + w],
        maxima.at[w] = T(best.max[t * Tiles::kWidth + w]);
      }
      indices.store(winners + tiles.place(t));
      if (!y) maxima.store(column_max + tiles.place(t));
    }
  };
  auto add_maxima = [&](const State& best, auto& data) {
#pragma unroll
    for (int t = 0; t < Tiles::kTiles; ++t) {
      tiles.fetch(column_max, t, height.quotient(tiles.slab(t)), data[t], T());
    }
    for_lines<Tiles>([&](int t, int w, int line) {
#pragma unroll
      for (auto& step : data[t].steps) step.at[w] += T(best.max[line]);
    });
  };
  reduce_and_fill<State>(plan, tiles, input, y, [] {}, keep, add_maxima);
}

// Gives each line's winner the sum of the line's upstream gradient.
template <class T, class Tiles>
struct Credit {
  __device__ void run(int block) const {
    using State = Sums<T, Tiles::kLines>;
    Tiles tiles(plan, block);
    // Else each of a thread's lines would wait for its winner.
    if constexpr (Tiles::kStaged) tiles.prefetch_lines(winners);
    int winner[Tiles::kLines];
    auto find_winners = [&] {
      for_lines<Tiles>([&](int t, int w, int line) {
        winner[line] = tiles.exists(t) ? winners[tiles.place(t) + w] : 0;
      });
    };
    auto credit = [&](const State& sums, auto& data) {
      for_lines<Tiles>([&](int t, int w, int line) {
        const int own = winner[line] - int(tiles.segment()) * kSegment;
        const T sum(sums.sum[line]);
#pragma unroll
        for (int k = 0; k < data[t].kSteps; ++k) data[t].steps[k].at[w] = k == own ? sum : T(0.f);
      });
    };
    reduce_and_fill<State>(
        plan, tiles, upstream, gradient, find_winners, [](const State&) {}, credit);
  }

  typename Tiles::Plan plan;
  const T* upstream;
  const int* winners;
  T* gradient;
};

template <class T, class ColumnTiles, class RowTiles>
__global__ void __launch_bounds__(kTileThreads, ColumnTiles::kBlocksPerProcessor)
    credit_together(Credit<T, ColumnTiles> columns, Credit<T, RowTiles> rows, Interleaving order) {
  const auto turn = order.turn(blockIdx.x);
  if (turn.second) {
    columns.run(turn.block);
  } else {
    rows.run(turn.block);
  }
}

struct MapLines {
  MapLines(const Args& args, bool aligned)
      : columns(args.size("O"), args.size("h"), args.size("w") * args.size("I"), false, aligned),
        rows(args.size("O") * args.size("h"), args.size("w"), args.size("I"), false, aligned) {
    if (std::max(columns.length, rows.length) > 1 << 30) {
      throw std::invalid_argument(
          "Center pooling takes maps of at most 2^30 rows and columns. Received: " +
          std::to_string(columns.length) + " by " + std::to_string(rows.length) + ".");
    }
  }

  LinePlan columns, rows;
};

int* winners_of(const Args& args, const char* name) {
  int* winners = args.data<int>(name);
  if (reinterpret_cast<uintptr_t>(winners) % sizeof(int)) {
    throw std::invalid_argument("`" + std::string(name) +
                                "` must start at a multiple of 4 bytes. Pass a copy of it.");
  }
  return winners;
}

void forward(const Args& args) {
  if (args.array("a").count() == 0) return;
  dispatch_float(args, "a", [&]<class T>() {
    T *a = args.data<T>("a"), *b = args.data<T>("b"), *y = args.data<T>("y");
    T* column_max = args.data<T>("column_max");
    int *a_winners = winners_of(args, "a_winners"), *b_winners = winners_of(args, "b_winners");
    const MapLines map(args, pack_aligned(a, b, y, column_max, a_winners, b_winners));
    auto pool = [&](const LinePlan& lines, const T* input, int* winners, T* output) {
      dispatch_tiles<T, Work::kReduction>(lines, [&]<class Tiles>() {
        const auto plan = Tiles::tiled(lines);
        launch(args, pool_lines<T, Tiles>, {plan.blocks, plan.threads, plan.shared_bytes}, plan,
               input, winners, column_max, args.size("h"), output);
      });
    };
    pool(map.columns, a, a_winners, nullptr);
    pool(map.rows, b, b_winners, y);
  });
}

void backward(const Args& args) {
  if (args.array("upstream").count() == 0) return;
  dispatch_float(args, "upstream", [&]<class T>() {
    T *upstream = args.data<T>("upstream"), *a = args.data<T>("a"), *b = args.data<T>("b");
    MapLines map(args, pack_aligned(upstream, a, b));
    map.columns.paired = map.rows.paired = true;
    dispatch_tile_pair<T, Work::kReduction>(
        map.columns, map.rows, [&]<class ColumnTiles, class RowTiles>() {
          const Credit<T, ColumnTiles> columns{ColumnTiles::tiled(map.columns), upstream,
                                               winners_of(args, "a_winners"), a};
          const Credit<T, RowTiles> rows{RowTiles::tiled(map.rows), upstream,
                                         winners_of(args, "b_winners"), b};
          const Interleaving order{rows.plan.blocks, columns.plan.blocks};
          launch(args, credit_together<T, ColumnTiles, RowTiles>,
                 order.grid(rows.plan, columns.plan), columns, rows, order);
        });
  });
}

const std::string kMaps = " a:T[*O,h,w,*I] b:T[*O,h,w,*I] ";
// Each index is four bytes, since TensorFlow would move an int32 tensor to the host.
const std::string kWinners = " a_winners:uint8[*O,w,*I,4] b_winners:uint8[*O,h,*I,4] ";

const Registration value("center_pool",
                         kMaps + "-> y:T[*O,h,w,*I] column_max:T[*O,w,*I]" + kWinners +
                             "| axis:int",
                         forward);
const Registration gradient("center_pool_gradient",
                            "upstream:T[*O,h,w,*I]" + kWinners + "->" + kMaps + "| axis:int",
                            backward);

}  // namespace
}  // namespace kerasops

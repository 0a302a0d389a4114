// The hinge losses over the pairs of a list, with no tensor of pairs. Traffic is one read and one
// write for a list that one team takes; the time goes to the pairs.
//
// A pair has a winner, whose label is the higher, and a loser. A team of threads copies a stretch
// of a list to shared memory, the possible winners first. Each item that it owns then meets the
// others twice: as a winner for its loss and as a loser for the rest of its gradient. So no result
// is shared between teams, and the work is winners times length, which for few labels is little.
//
//   whole lists   A team of 1 to 512 threads owns a list, and copies it once.
//   parts         A list is too long for that, or too few would leave the GPU idle. A team owns a
//                 part, and the whole list passes by in stretches.
#include "kernels/common/loss.cuh"
#include "kernels/common/span.cuh"

namespace kerasops {
namespace {

constexpr int kMinThreads = 64;  // Smaller blocks could not fill an SM.
constexpr int kPerLane = 8;      // Items that a thread copies: its loads in flight.
constexpr int kPerSpan = 4;
constexpr int kOwners = 4;  // Items that share each read of another from shared memory.

enum class Role { kNone, kBad, kLoser, kWinner };

// Multi-hot labels: each 1 should beat each 0, and a row is a list.
struct SetItem {
  static constexpr bool kGraded = false;
  static constexpr int kMaxLanes = 512;
  static constexpr int kThreadsPerSm = 512;  // Enough to fill it: each part copies the whole list.

  template <class L>
  __device__ Role take(L label) {
    return label == 1 ? Role::kWinner : label == 0 ? Role::kLoser : Role::kBad;
  }

  __device__ bool outranks(const SetItem&) const { return true; }

  float score;
};

// Graded labels, and a row is an item. A winner may lose too. Grades keep all bits of the labels.
template <class Grade>
struct alignas(2 * sizeof(Grade)) GradedItem {
  static constexpr bool kGraded = true;
  static constexpr int kMaxLanes = 256;       // More would spill registers.
  static constexpr int kThreadsPerSm = 1024;  // Copying costs little beside this many pairs.

  template <class L>
  __device__ Role take(L label) {
    // Floats from 0 up have the order of their bits; the sum turns -0 into 0.
    if constexpr (std::is_same_v<L, double>) {
      grade = __double_as_longlong(label + 0.0);
    } else if constexpr (std::is_same_v<L, float>) {
      grade = __float_as_uint(label + 0.0f);
    } else {
      grade = label;
    }
    return label > 0        ? Role::kWinner
           : label == 0     ? Role::kLoser
           : label == label ? Role::kNone
                            : Role::kBad;
  }

  __device__ bool outranks(const GradedItem& other) const { return grade > other.grade; }

  float score;
  Grade grade;
};

// Counts the items that are not padding.
struct Unpadded {
  __device__ float share(const Reduction& reduction, int64_t row) const {
    const bool padding =
        labels.visit([row](const auto* data) { return double(Labels::exact(data[row])) < 0; });
    return padding ? 0 : reduction.share(row);
  }

  Labels labels;
};

struct Sums {
  float loss, slope;
};

// How the work is dealt out. Each buffer in shared memory has a spare slot for each team, which
// puts the teams of a warp on different banks.
struct Plan {
  __host__ __device__ bool whole() const { return share >= length; }
  __host__ __device__ int own_slots() const { return share + 1; }
  __host__ __device__ int slots() const {
    return own_slots() + (whole() ? 0 : lanes * kPerLane + 1);
  }

  int64_t lists;
  int length;
  int lanes;     // Threads in a team; a power of two.
  int share;     // Items that a team owns at a time.
  int jobs;      // Teams for each list.
  bool by_item;  // The items of a list differ in weight.
};

template <class Item>
struct Stretch {
  Item* items;
  float* weights;  // Of the winners' gradients, if they differ.
  int winners, count;
  bool spoiled;  // Holds a bad label that spoils the whole list.
};

// From what each warp of a team holds to the sums over the earlier warps, and over all. The whole
// block must call this.
template <class V>
__device__ V across_warps(V of_warp, int lanes, V& earlier) {
  earlier = 0;
  if (lanes <= kWarp) return of_warp;
  __shared__ V shared[kWarp];
  const int warps = lanes / kWarp, warp = threadIdx.x / kWarp, peer = threadIdx.x & (warps - 1);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) shared[warp] = of_warp;
  __syncthreads();
  const V of_peer = shared[(warp & -warps) + peer];
  earlier = lane_sum(peer < (warp & (warps - 1)) ? of_peer : 0, warps);
  return lane_sum(of_peer, warps);
}

template <class T, class Item>
struct ListHinge {
  static constexpr int kAbsent = -1, kBadLabel = -2;  // In place of a slot.

  __device__ int lane() const { return threadIdx.x & (plan.lanes - 1); }

  __device__ RowWeight weigh(int64_t list, int64_t item) const {
    return reduction.weigh(Item::kGraded ? item : list);
  }

  // Where this thread's k-th item lies in a stretch.
  __device__ int place(int k) const {
    return (k / kPerSpan * plan.lanes + lane()) * kPerSpan + k % kPerSpan;
  }

  // Reads this thread's share of `count` items from `first`, which must be in the tensor.
  __device__ void read(int64_t first, int count, Item (&items)[kPerLane],
                       Role (&roles)[kPerLane]) const {
    constexpr int kSpans = kPerLane / kPerSpan;
    Span spans[kSpans];
    Span::Vector<T, kPerSpan> raw[kSpans];
#pragma unroll
    for (int s = 0; s < kSpans; ++s) {
      const int at = place(s * kPerSpan);
      spans[s] =
          at < count ? Span{first + at, min(count - at, kPerSpan), packed} : Span{first, 1, packed};
      raw[s] = spans[s].read<kPerSpan>(scores);
    }
    labels.visit([&]<class L>(const L* data) {
      Span::Vector<L, kPerSpan> given[kSpans];
#pragma unroll
      for (int s = 0; s < kSpans; ++s) given[s] = spans[s].read<kPerSpan>(data);
#pragma unroll
      for (int k = 0; k < kPerLane; ++k) {
        roles[k] = items[k].take(Labels::exact(given[k / kPerSpan].at[k % kPerSpan]));
      }
    });
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      items[k].score = float(raw[k / kPerSpan].at[k % kPerSpan]);
      if (place(k) >= count) roles[k] = Role::kNone;
    }
  }

  // Copies the items that take part, and notes where this thread's went.
  __device__ void copy(Stretch<Item>& to, int64_t list, int64_t first, int count,
                       int (&slots)[kPerLane]) const {
    Item items[kPerLane];
    Role roles[kPerLane];
    float weights[kPerLane];
    read(first, count, items, roles);
    const int width = min(plan.lanes, kWarp), in_warp = threadIdx.x % kWarp;
    const unsigned team = kAllLanes >> (kWarp - width) << (in_warp & -width);
    const unsigned below = team & ((1u << in_warp) - 1);
    int winners = 0, losers = 0;
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (Item::kGraded && !uniform && roles[k] != Role::kNone) {
        const int64_t item = first + place(k);
        const RowWeight weight = weigh(list, item);
        weights[k] = weight.gradient;
        // An item of weight 0 has no loss of its own, but others must still beat it.
        const bool rival =
            roles[k] != Role::kBad && reduction.mask.get(item, true) && isfinite(items[k].score);
        if (!weight.live()) roles[k] = rival ? Role::kLoser : Role::kNone;
      }
      const unsigned winning = __ballot_sync(kAllLanes, roles[k] == Role::kWinner);
      const unsigned losing = __ballot_sync(kAllLanes, roles[k] == Role::kLoser);
      slots[k] = roles[k] == Role::kWinner ? winners + __popc(winning & below)
                                           : losers + __popc(losing & below);
      winners += __popc(winning & team), losers += __popc(losing & team);
    }
    int earlier;  // Both counts travel in one number.
    const int all = across_warps(winners | losers << 16, plan.lanes, earlier);
    to.winners = all & 0xffff, to.count = to.winners + (all >> 16);
    to.spoiled = !Item::kGraded && to.count != count;
#pragma unroll
    for (int k = 0; k < kPerLane; ++k) {
      if (roles[k] < Role::kLoser) {
        slots[k] = roles[k] == Role::kBad ? kBadLabel : kAbsent;
        continue;
      }
      slots[k] += roles[k] == Role::kWinner ? earlier & 0xffff : to.winners + (earlier >> 16);
      to.items[slots[k]] = items[k];
      if (Item::kGraded && plan.by_item) to.weights[slots[k]] = weights[k];
    }
  }

  // Adds to the sums of the own winners, or of the own losers, their pairs with the others. When
  // they are few, neighbouring threads share the others out.
  template <bool kWinning, bool kWeighted = false>
  __device__ void meet(const Stretch<Item>& own, const Stretch<Item>& others, Sums* sums) const {
    auto first_loser = [](const Stretch<Item>& of) { return Item::kGraded ? 0 : of.winners; };
    const int own_from = kWinning ? 0 : first_loser(own),
              own_end = kWinning ? own.winners : own.count;
    const int from = kWinning ? first_loser(others) : 0,
              end = kWinning ? others.count : others.winners;
    const int tasks = ceil_div(own_end - own_from, kOwners);
    // Shuffles need one number of slices, and of rounds, in a whole warp.
    const int most = plan.lanes < kWarp ? int(lane_max(tasks)) : tasks;
    if (most == 0) return;
    const int slice_bits = min(max(__clz(most - 1) - __clz(plan.lanes - 1), 0), __ffs(kWarp) - 1);
    const int slices = 1 << slice_bits, slice = lane() & (slices - 1);

    for (int done = 0; done + ((lane() & -kWarp) >> slice_bits) < most;
         done += plan.lanes >> slice_bits) {
      const int task = done + (lane() >> slice_bits);
      Item owners[kOwners] = {};
      float losses[kOwners] = {}, pairs[kOwners] = {};
      if (task < tasks) {
#pragma unroll
        for (int r = 0; r < kOwners; ++r) {
          owners[r] = own.items[min(own_from + task + r * tasks, own_end - 1)];
          if (kWinning) owners[r].score = margin - owners[r].score;
        }
#pragma unroll 4
        for (int left = (end - from - slice + slices - 1) >> slice_bits, at = from + slice;
             left > 0; --left, at += slices) {
          const Item other = others.items[at];
          const float weight = kWeighted ? others.weights[at] : 1, bar = other.score - margin;
          // Both tests are that the hinge is over 0, written so that NaN passes.
#pragma unroll
          for (int r = 0; r < kOwners; ++r) {
            if constexpr (kWinning) {
              const float hinge = owners[r].score + other.score;
              if (owners[r].outranks(other) && !(hinge <= 0)) losses[r] += hinge, pairs[r] += 1;
            } else if (other.outranks(owners[r]) && !(owners[r].score <= bar)) {
              pairs[r] += weight;
            }
          }
        }
      }
#pragma unroll
      for (int r = 0; r < kOwners; ++r) {
        const int slot = own_from + task + r * tasks;
        const float loss = kWinning ? lane_sum(losses[r], slices) : 0;
        const float count = lane_sum(pairs[r], slices);
        if (slice || task >= tasks || slot >= own_end) continue;
        const float sign = !kWinning ? 1 : Item::kGraded && plan.by_item ? -own.weights[slot] : -1;
        sums[slot] = {sums[slot].loss + loss, sums[slot].slope + sign * count};
      }
    }
  }

  // Writes the results of this thread's items, and returns the sum of their weighted losses.
  __device__ float write(int64_t list, int64_t first, int count, const int (&slots)[kPerLane],
                         const Sums* sums, bool spoiled) const {
    const RowWeight shared = weigh(list, first);
    float total = 0;
#pragma unroll
    for (int from = 0; from < kPerLane; from += kPerSpan) {
      if (place(from) >= count) break;
      const Span span{first + place(from), min(count - place(from), kPerSpan), packed};
      float losses[kPerSpan], slopes[kPerSpan];
#pragma unroll
      for (int k = 0; k < kPerSpan; ++k) {
        const int slot = slots[from + k];
        const RowWeight weight =
            Item::kGraded && !uniform ? weigh(list, span.first + min(k, span.count - 1)) : shared;
        const Sums of_item = slot >= 0 ? sums[slot] : Sums{slot == kBadLabel ? NAN : 0, 0};
        const float factor = plan.by_item ? 1 : gain * weight.gradient;
        losses[k] = weight.live() ? weight.loss * gain * of_item.loss : 0;
        slopes[k] = spoiled || of_item.slope == 0 ? 0 : factor * of_item.slope;
        total += losses[k];
      }
      if (Item::kGraded) span.store(reduction.losses, losses);
      span.store(gradient, slopes);
    }
    return total;
  }

  const T* scores;
  Labels labels;
  T* gradient;
  Reduction reduction;
  Plan plan;
  float margin, gain;
  bool uniform;  // Every item has the same weight, and none is masked.
  bool packed;   // Every span is whole and aligned.
};

template <class T, class Item>
__global__ void __launch_bounds__(Item::kMaxLanes, 2) list_pairs(ListHinge<T, Item> op) {
  if (op.reduction.idle()) return;
  const Plan& plan = op.plan;
  const int teams = blockDim.x / plan.lanes, team = threadIdx.x / plan.lanes;
  uint4* const shared = shared_packs();
  Item* items = reinterpret_cast<Item*>(shared);
  Sums* all_sums = reinterpret_cast<Sums*>(items + ceil_div(teams * plan.slots(), 2) * 2);
  float* weights = reinterpret_cast<float*>(all_sums + teams * plan.own_slots());
  Sums* sums = all_sums + team * plan.own_slots();
  Stretch<Item> own{items + team * plan.slots(), weights + team * plan.slots()};
  float total = 0;

  // All threads of a block keep in step, so a team without work goes on with no items.
  for (int64_t base = int64_t(blockIdx.x) * teams; base < plan.lists * plan.jobs;
       base += int64_t(gridDim.x) * teams) {
    const bool real = base + team < plan.lists * plan.jobs;
    const int64_t job = real ? base + team : base, list = divide(job, plan.jobs);
    const int64_t start = list * plan.length;
    const int length = real ? plan.length : 0, offset = (job - list * plan.jobs) * plan.share;
    float of_list = 0;
    for (int done = 0; done < plan.length; done += plan.jobs * plan.share) {
      const int from = done + offset, count = min(length - from, plan.share);
      int slots[kPerLane];
      __syncthreads();
      op.copy(own, list, start + from, max(count, 0), slots);
      for (int slot = op.lane(); slot < own.count; slot += plan.lanes) sums[slot] = {};
      bool spoiled = false;
      for (int passed = 0; passed < plan.length; passed += plan.lanes * kPerLane) {
        Stretch<Item> others = own;
        if (!plan.whole()) {
          int unused[kPerLane];
          others.items += plan.own_slots(), others.weights += plan.own_slots();
          op.copy(others, list, start + passed, min(max(length - passed, 0), plan.lanes * kPerLane),
                  unused);
        }
        spoiled |= others.spoiled;
        __syncthreads();
        op.template meet<true>(own, others, sums);
        if (Item::kGraded) __syncthreads();  // The same item's sums are up next, in another thread.
        if (op.gradient && Item::kGraded && plan.by_item) {
          op.template meet<false, true>(own, others, sums);
        } else if (op.gradient) {
          op.template meet<false>(own, others, sums);
        }
        __syncthreads();
      }
      of_list += op.write(list, start + from, count, slots, sums, spoiled);
    }
    total += of_list;
    if (!Item::kGraded && op.reduction.losses) {
      float earlier;
      of_list = across_warps(lane_sum(of_list, min(plan.lanes, kWarp)), plan.lanes, earlier);
      if (real && op.lane() == 0) op.reduction.losses[list] = of_list;
    }
  }
  op.reduction.leave_partial(total);
}

int block_threads(const Plan& plan) { return std::max(plan.lanes, kMinThreads); }

template <class Item>
int shared_bytes(const Plan& plan) {
  const int teams = block_threads(plan) / plan.lanes;
  return (teams * plan.slots() + 1) * (sizeof(Item) + plan.by_item * sizeof(float)) +
         teams * plan.own_slots() * sizeof(Sums);
}

template <class Item>
Plan make_plan(const Args& args, int64_t lists, int length) {
  const int64_t wanted_threads = int64_t(multiprocessors()) * Item::kThreadsPerSm;
  constexpr int kMinShare = 64;  // Less would leave a large team's threads idle.
  auto per_item = [&](const char* name) {
    return args.has(name) && args.array(name).count() > lists;
  };
  Plan plan{lists, length};
  plan.by_item = per_item("weights") || per_item("upstream");
  plan.lanes = std::min(power_of_two_at_least(ceil_div(length, kPerLane)), Item::kMaxLanes);
  for (;; plan.lanes /= 2) {
    // The loss of a whole list must come from one team.
    const bool serial = !Item::kGraded && args.has("losses");
    plan.share = plan.lanes * kPerLane;
    while (!serial && plan.share > kMinShare &&
           lists * ceil_div(length, plan.share) * plan.lanes < wanted_threads) {
      plan.share /= 2;
    }
    plan.jobs = serial ? 1 : ceil_div(length, plan.share);
    if (shared_bytes<Item>(plan) <= max_shared_bytes() / 2 || plan.lanes == 1) return plan;
  }
}

template <class Item, class Counter>
void launch_lists(const Args& args, const Counter& counter) {
  const int64_t lists = args.size("O"), length = args.size("c");
  if (length > 1 << 30) {
    throw std::invalid_argument("A list may hold at most 2^30 items. Received: " +
                                std::to_string(length) + ". Split it into shorter lists.");
  }
  if (!Item::kGraded && length == 0)
    throw std::invalid_argument("`predictions` must have a class.");
  const Reduction reduction(args, Item::kGraded ? lists * length : lists);
  launch_loss(args, reduction, counter, [&] {
    int64_t blocks = 0;
    if (reduction.rows == 0) return blocks;
    const Plan plan = make_plan<Item>(args, lists, length);
    const int threads = block_threads(plan);
    // An idle pass's limit is meant for blocks of this size, so smaller ones may be more.
    constexpr int kUsualThreads = 256;
    const int more = reduction.reusable ? ceil_div(kUsualThreads, threads) : 1;
    blocks =
        std::min(ceil_div(lists * plan.jobs, threads / plan.lanes), reduction.max_blocks() * more);
    dispatch_float(args, "predictions", [&]<class T>() {
      const ListHinge<T, Item> op{
          args.data<T>("predictions"),
          Labels(args.array("labels")),
          args.optional<T>("gradient"),
          reduction,
          plan,
          float(args.option("margin")),
          Item::kGraded ? 1 : 1.0f / length,
          !args.has("weights") && !args.has("mask") && reduction.uniform(),
          length % kPerSpan == 0 &&
              pack_aligned(args.array("predictions").data, args.array("labels").data,
                           args.array("gradient").data, reduction.losses)};
      launch(args, list_pairs<T, Item>, {blocks, threads, shared_bytes<Item>(plan)}, op);
    });
    return blocks;
  });
}

void of_sets(const Args& args) { launch_lists<SetItem>(args, EveryRow()); }

void of_grades(const Args& args) {
  const DType type = args.array("labels").dtype;
  const bool wide = type == DType::kInt64 || type == DType::kUInt64 || type == DType::kFloat64;
  const Unpadded counter{Labels(args.array("labels"))};
  wide ? launch_lists<GradedItem<uint64_t>>(args, counter)
       : launch_lists<GradedItem<uint32_t>>(args, counter);
}

std::string signature(const std::string& rows) {
  return loss_signature("predictions:T[*O,c] labels:L[*O,c]", rows, "[*O,c]", "margin:float");
}

const Registration sets("multi_label_margin", signature("[*O]"), of_sets, kLossTraits);
const Registration grades("pairwise_hinge", signature("[*O,c]"), of_grades, kLossTraits);

}  // namespace
}  // namespace kerasops

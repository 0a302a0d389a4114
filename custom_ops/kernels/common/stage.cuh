// A box of an (outer, length, inner) array in shared memory, moved in packs whatever its sizes.
//
// The box is one contiguous piece, or a piece for each slab or row. Each piece keeps the offset in
// a pack that it has in global memory. It is loaded as the packs that cover it, and only its two
// ends are stored as single elements. Boxes side by side may overlap by `kHalo` columns: they then
// part each row at an aligned place in the overlap, and have no such ends there.
#pragma once

#include "kernels/common/lines.cuh"

namespace kerasops {

// A `Divisor` in two instructions, for where the product of value and divisor is under 2^31.
struct SmallDivisor {
  SmallDivisor() = default;
  explicit SmallDivisor(int value) : value(value), inverse(ceil_div(1u << 31, value)) {}

  __device__ int quotient(int dividend) const { return __umulhi(2 * dividend, inverse); }

  int value;
  unsigned inverse;
};

constexpr int kCacheLineBytes = 128;
constexpr int kHalo = 16;  // A pack of bytes, and whole sectors of anything wider.

struct Box {
  int64_t slab, row, column;
  int slabs, rows, columns;
};

// Where the elements of a box lie in shared memory.
struct StageLayout {
  enum class Pieces { kOne, kSlabs, kRows };

  // For boxes of up to these sizes. One of several slabs has all their rows and columns.
  template <class T>
  static StageLayout of(int64_t outer, int64_t length, int64_t inner, int slabs, int rows,
                        int columns, bool overlap) {
    constexpr int kPack = kPerPack<T>;
    // Slabs of a multiple of this would start in the same few banks.
    constexpr int kConflicting = 64 / sizeof(T);
    StageLayout layout{outer * length * inner, length, inner, overlap};
    int pieces = 1, size = slabs * rows * columns;
    layout.grain = kCacheLineBytes / sizeof(T);
    layout.pitch = size, layout.slab_pitch = rows * columns, layout.row_pitch = columns;
    if (columns < inner) {
      layout.grain = kHalo;
      layout.pieces = Pieces::kRows, pieces = rows, size = columns;
      layout.pitch = layout.row_pitch =
          columns + kPack + ((inner - columns - kPack) & (layout.grain - 1));
      layout.skipped = inner - layout.pitch;
    } else if (slabs > 1 && columns < kWarp && layout.slab_pitch % kConflicting == 0) {
      const int padding = ceil_div(columns, kPack) * kPack;
      layout.pieces = Pieces::kSlabs, pieces = slabs, size = layout.slab_pitch;
      layout.grain = kPack, layout.pitch = layout.slab_pitch += padding, layout.skipped = -padding;
    }
    layout.slots = SmallDivisor(ceil_div(size + layout.grain - 1, kPack));
    const int bytes = (pieces * layout.pitch + layout.grain) * sizeof(T);
    layout.bytes = ceil_div(bytes, kCacheLineBytes) * kCacheLineBytes;
    return layout;
  }

  int64_t count, length, inner;  // Of the array.
  bool overlap;
  int64_t skipped;  // How much further apart the pieces are in global memory.
  Pieces pieces;
  int pitch, slab_pitch, row_pitch;
  int grain;           // Offsets are kept modulo this many elements.
  SmallDivisor slots;  // Packs from the start of a piece's first grain, enough for any piece.
  int bytes, offset;   // Of the stage in shared memory.
};

// An address counts bytes from the start of the block's dynamic shared memory.
template <class T>
__device__ T& in_shared(uint32_t address) {
  return *reinterpret_cast<T*>(reinterpret_cast<char*>(shared_packs()) + address);
}

// In assembly, since the compiler breaks packs in shared memory up into their elements.
__device__ inline uint4 read_shared_pack(uint32_t address) {
  uint4 pack;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.x), "=r"(pack.y), "=r"(pack.z), "=r"(pack.w)
               : "r"(shared_address(shared_packs()) + address)
               : "memory");
  return pack;
}

__device__ inline void write_shared_pack(uint32_t address, uint4 pack) {
  asm volatile(
      "st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared_packs()) + address),
      "r"(pack.x), "r"(pack.y), "r"(pack.z), "r"(pack.w)
      : "memory");
}

// As `start_copy`. `kLastUse` lets the source leave the cache first, where the GPU can.
template <bool kLastUse, class T>
__device__ void start_shared_pack(uint32_t address, const T* from) {
#if __CUDA_ARCH__ >= 800
  if constexpr (kLastUse) {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(
                     shared_address(shared_packs()) + address),
                 "l"(from), "l"(policy)
                 : "memory");
    return;
  }
#endif
  start_copy(&in_shared<Pack<T>>(address), from);
}

// The whole block must call the methods that move the box, and put barriers around them.
template <class T>
class Stage {
 public:
  // The box takes its alignment from `anchor`, the only array that it may be stored to.
  __device__ Stage(const StageLayout& layout, const Box& box, const T* anchor)
      : layout_(layout), shared_(layout.offset) {
    const int64_t first = (box.slab * layout.length + box.row) * layout.inner + box.column;
    begin_ = (reinterpret_cast<uintptr_t>(anchor) / sizeof(T) + first) & (layout.grain - 1);
    origin_ = first - begin_;
    using enum StageLayout::Pieces;
    count_ = layout.pieces == kRows ? box.rows : layout.pieces == kSlabs ? box.slabs : 1;
    size_ = (layout.pieces == kOne ? box.slabs : 1) * (layout.pieces == kRows ? 1 : box.rows) *
            box.columns;
    left_halo_ = layout.overlap && box.column > 0;
    right_halo_ = layout.overlap && box.column + box.columns < layout.inner;
  }

  __device__ uint32_t line(int slab, int column) const {
    return address(begin_ + slab * layout_.slab_pitch + column);
  }

  // `await_copies` completes it.
  template <bool kLastUse = false>
  __device__ void start_load(const T* input) const {
    input += origin_;
    if (reinterpret_cast<uintptr_t>(input) % kPackBytes == 0) {
      auto copy = [&](int at, int64_t place) {
        start_shared_pack<kLastUse>(address(at), input + place);
      };
      const int64_t end = begin_ + (count_ - 1) * (layout_.pitch + layout_.skipped) + size_;
      if (in_array(0, 0) && in_array(end, 0)) return for_packs<true>(copy);
      for_packs<true>([&](int at, int64_t place) {
        in_array(place, 0) ? copy(at, place) : load_clipped(input, at, place);
      });
    } else if constexpr (sizeof(T) > 1) {
      load_unaligned(input);
    }
  }

  template <bool kLastUse = true>
  __device__ void store(T* output) const {
    output += origin_;
    for_packs<false>([&](int at, int64_t place) {
      write_words<kLastUse>(output + place, read_shared_pack(address(at)));
    });
    for_ends([&](int at, int64_t place) { output[place] = in_shared<T>(address(at)); });
  }

  __device__ void add_to(T* output) const {
    output += origin_;
    for_fetched_packs<false>(
        [&](int64_t place) { return *reinterpret_cast<const uint4*>(output + place); },
        [&](int at, int64_t place, uint4 fetched) {
          auto sum = reinterpret<Pack<T>>(fetched);
          const auto own = reinterpret<Pack<T>>(read_shared_pack(address(at)));
#pragma unroll
          for (int k = 0; k < kPack; ++k) sum.at[k] += own.at[k];
          store_streaming(output + place, sum);
        });
    for_ends([&](int at, int64_t place) { output[place] += in_shared<T>(address(at)); });
  }

 private:
  static constexpr int kPack = kPerPack<T>;

  __device__ uint32_t address(int at) const { return shared_ + at * int(sizeof(T)); }

  // Whether a pack, and `margin` elements on each side of it, may be read.
  __device__ bool in_array(int64_t place, int margin) const {
    return origin_ + place >= margin && origin_ + place <= layout_.count - kPack - margin;
  }

  __device__ void load_clipped(const T* input, int at, int64_t place) const {
#pragma unroll 1
    for (int k = 0; k < kPack; ++k) {
      if (uint64_t(origin_ + place + k) < layout_.count)
        in_shared<T>(address(at + k)) = input[place + k];
    }
  }

  // Reads the 32-bit words that cover a pack, and shifts them into place.
  __device__ void load_unaligned(const T* input) const {
    constexpr int kMargin = sizeof(T) == 2;
    const int lead = reinterpret_cast<uintptr_t>(input) % sizeof(uint32_t) / sizeof(T);
    for_fetched_packs<true>(
        [&](int64_t place) {
          struct {
            uint32_t at[5];
          } words{};
          const auto* from = reinterpret_cast<const uint32_t*>(input + place - lead);
#pragma unroll
          for (int i = 0; i < 5; ++i) {
            if (in_array(place, kMargin) && (i < 4 || lead)) words.at[i] = from[i];
          }
          return words;
        },
        [&](int at, int64_t place, const auto& words) {
          if (!in_array(place, kMargin)) return load_clipped(input, at, place);
          auto word = [&](int i) {
            return __funnelshift_r(words.at[i], words.at[i + 1], 16 * lead);
          };
          write_shared_pack(address(at), {word(0), word(1), word(2), word(3)});
        });
  }

  // Where the part of a piece that this box stores begins and ends.
  __device__ int own_begin(int start) const {
    return left_halo_ ? (start + kHalo) & -kHalo : start;
  }
  __device__ int own_end(int start) const {
    return right_halo_ ? (start + size_) & -kHalo : start + size_;
  }

  // Calls `visit(at, place)`, with the index in shared and in global memory, if the slot's pack
  // touches its piece (`kCovering`), or else lies within what the box stores.
  template <bool kCovering>
  __device__ void visit_slot(int slot, auto visit) const {
    const int piece = layout_.slots.quotient(slot), start = begin_ + piece * layout_.pitch;
    const int at = (start & -layout_.grain) + (slot - piece * layout_.slots.value) * kPack;
    const bool wanted = kCovering ? at + kPack > start && at < start + size_
                                  : at >= own_begin(start) && at + kPack <= own_end(start);
    if (piece < count_ && wanted) visit(at, at + piece * layout_.skipped);
  }

  template <bool kCovering>
  __device__ void for_packs(auto visit) const {
    if (layout_.pieces == StageLayout::Pieces::kOne) {
      constexpr int kReach = kCovering ? kPack - 1 : 0;
      int at = threadIdx.x * kPack;
      if (at + kReach < begin_) at += kTileThreads * kPack;
#pragma unroll 1
      for (; at + kPack <= begin_ + size_ + kReach; at += kTileThreads * kPack) visit(at, at);
      return;
    }
#pragma unroll 1
    for (int slot = threadIdx.x; slot < count_ * layout_.slots.value; slot += kTileThreads) {
      visit_slot<kCovering>(slot, visit);
    }
  }

  // For packs that pass through registers: several are fetched before the first is used.
  template <bool kCovering>
  __device__ void for_fetched_packs(auto fetch, auto use) const {
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int slot = threadIdx.x; slot < count_ * layout_.slots.value;
         slot += kInFlight * kTileThreads) {
      decltype(fetch(0)) fetched[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        visit_slot<kCovering>(slot + i * kTileThreads,
                              [&](int, int64_t place) { fetched[i] = fetch(place); });
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        visit_slot<kCovering>(slot + i * kTileThreads,
                              [&](int at, int64_t place) { use(at, place, fetched[i]); });
      }
    }
  }

  // The elements that the box stores before each piece's first whole pack, and after its last.
  __device__ void for_ends(auto visit) const {
    if ((left_halo_ && right_halo_) || (begin_ | size_ | layout_.pitch) % kPack == 0) return;
#pragma unroll 1
    for (unsigned i = threadIdx.x; i < count_ * 2 * kPack; i += kTileThreads) {
      const int piece = i / (2 * kPack), start = begin_ + piece * layout_.pitch;
      const int begin = own_begin(start), end = own_end(start),
                packed = (begin + kPack - 1) & -kPack;
      const bool head = i & kPack;
      const int at = (head ? begin : end & -kPack) + i % kPack;
      if (at < end && (at < packed) == head) visit(at, at + piece * layout_.skipped);
    }
  }

  const StageLayout& layout_;
  uint32_t shared_;
  int64_t origin_;
  int begin_, count_, size_;
  bool left_halo_, right_halo_;
};

}  // namespace kerasops

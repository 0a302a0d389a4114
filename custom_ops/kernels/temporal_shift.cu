// Temporal shift: one read and one write. Its gradient is the same shift, the other way.
//
// A thread owns one word of the frame and a run of consecutive frames. It reads each word once and
// blends neighbours in time through bit masks, so a word may straddle channel groups, as it does
// with 3 channels or 7x7 maps. The word is the widest that the frame's size and the pointers allow.
// Where that would be 2 bytes, or frames are so small that a warp would span many, each thread
// instead gathers one pack of the output.
#include "kernels/common/device.cuh"

namespace kerasops {
namespace {

constexpr int kThreads = 256;
// Sizes are counted in these, so that the kernel need not know the element type.
using Unit = uint16_t;

struct Shift {
  int64_t frames, clip_frames, frame_units;
  // The channel pattern repeats with this period. It has two ranges that move.
  int64_t period, past_begin, past_end, future_begin, future_end;
};

template <int kUnits>
struct alignas(kUnits * sizeof(Unit)) Word {
  static constexpr int kParts = ceil_div(kUnits, 2);
  std::conditional_t<kUnits == 1, Unit, uint32_t> part[kParts];
};

template <int kUnits, int kRun>
__global__ void __launch_bounds__(kThreads)
    shift_frames(const Word<kUnits>* __restrict__ input, const Word<kUnits>* __restrict__ before,
                 Word<kUnits>* __restrict__ output, Shift shift) {
  using Word = Word<kUnits>;
  const int64_t frame_words = shift.frame_units / kUnits;
  const int64_t thread = int64_t(blockIdx.x) * kThreads + threadIdx.x;
  const int64_t run = divide(thread, frame_words), word = thread - run * frame_words;
  const int64_t first = run * kRun;
  if (first >= shift.frames) return;

  uint32_t past[Word::kParts] = {}, future[Word::kParts] = {};
  bool any_past = false, any_future = false, any_present = false;
  int64_t place = word * kUnits - divide(word * kUnits, shift.period) * shift.period;
#pragma unroll
  for (int k = 0; k < kUnits; ++k) {
    const uint32_t mask = 0xffffu << (k % 2 * 16);
    if (place >= shift.past_begin && place < shift.past_end) {
      past[k / 2] |= mask, any_past = true;
    } else if (place >= shift.future_begin && place < shift.future_end) {
      future[k / 2] |= mask, any_future = true;
    } else {
      any_present = true;
    }
    if (++place == shift.period) place = 0;
  }

  // In these, bit k stands for frame `first + k`.
  const unsigned live = (1u << min(shift.frames - first, int64_t(kRun))) - 1;
  unsigned starts = 0;
  int64_t clip = divide(first + shift.clip_frames - 1, shift.clip_frames);
  for (int64_t k = clip * shift.clip_frames - first; k <= kRun; k += shift.clip_frames) {
    starts |= 1u << k;
  }
  const unsigned from_past = any_past ? live & ~starts : 0;
  const unsigned from_future = any_future ? live & ~(starts >> 1) : 0;
  const unsigned needed = from_past | (any_present ? live << 1 : 0) | from_future << 2;

  const int64_t at = first * frame_words + word;
  Word window[kRun + 2] = {};
#pragma unroll
  for (int k = 0; k < kRun + 2; ++k) {
    if (needed >> k & 1) window[k] = input[at + (k - 1) * frame_words];
  }
#pragma unroll
  for (int k = 0; k < kRun; ++k) {
    if (!(live >> k & 1)) break;
    Word earlier = window[k], blend;
    if (starts >> k & 1)
      earlier = before && any_past ? before[clip++ * frame_words + word] : Word{};
    const Word later = starts >> (k + 1) & 1 ? Word{} : window[k + 2];
#pragma unroll
    for (int p = 0; p < Word::kParts; ++p) {
      blend.part[p] = (earlier.part[p] & past[p]) | (later.part[p] & future[p]) |
                      (window[k + 1].part[p] & ~(past[p] | future[p]));
    }
    output[at + k * frame_words] = blend;
  }
}

constexpr int kMostClipUnits = 1 << 30;  // So that an `int` can reach a frame past either end.

// For clips of fewer than `kMostClipUnits`, with no frame before them.
__global__ void __launch_bounds__(kThreads)
    gather_frames(const Unit* __restrict__ input, Unit* __restrict__ output, Shift shift) {
  constexpr int kUnits = kPerPack<Unit>;
  const int64_t first = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kUnits;
  const int count = min(shift.frames * shift.frame_units - first, int64_t(kUnits));
  const int frame = shift.frame_units, clip = shift.clip_frames * frame, period = shift.period;
  int in_clip = first - divide(first, clip) * clip, place = unsigned(in_clip) % period;
  auto within = [&](int begin, int end) { return place >= begin && place < end; };
  Pack<Unit> pack;
#pragma unroll
  for (int k = 0; k < kUnits; ++k) {
    const int away = within(shift.past_begin, shift.past_end)       ? -frame
                     : within(shift.future_begin, shift.future_end) ? frame
                                                                    : 0;
    pack.at[k] = k < count && unsigned(in_clip + away) < clip ? (input + first)[k + away] : 0;
    if (++place == period) place = 0;
    if (++in_clip == clip) in_clip = 0;
  }
  if (count == kUnits) return store_streaming(output + first, pack);
#pragma unroll
  for (int k = 0; k < kUnits; ++k) {
    if (k < count) output[first + k] = pack.at[k];
  }
}

template <int kUnits, int kRun>
void launch_runs(const Args& args, const Shift& shift, const void* before) {
  using Word = Word<kUnits>;
  const int64_t threads = ceil_div(shift.frames, kRun) * (shift.frame_units / kUnits);
  launch(args, shift_frames<kUnits, kRun>, {ceil_div(threads, kThreads), kThreads},
         args.data<Word>("x"), static_cast<const Word*>(before), args.data<Word>("y"), shift);
}

void launch_shift(const Args& args, int64_t frames, int64_t clip_frames, const void* before) {
  int64_t channel_units;
  dispatch_float(args, "x",
                 [&]<class T>() { channel_units = args.size("I") * (sizeof(T) / sizeof(Unit)); });
  if (args.array("x").count() == 0) return;
  auto edge = [&](const char* name) { return int64_t(args.option(name)) * channel_units; };
  const int64_t period = args.size("c") * channel_units;
  const Shift shift{
      frames,           clip_frames,          args.size("O") * period, period, edge("past_begin"),
      edge("past_end"), edge("future_begin"), edge("future_end")};
  const uintptr_t offsets = uintptr_t(args.data<void>("x")) | uintptr_t(args.data<void>("y")) |
                            uintptr_t(before) | shift.frame_units * sizeof(Unit);
  constexpr int kSmallFrameUnits = 64;  // A cache line.
  if ((offsets % 4 || shift.frame_units < kSmallFrameUnits) && !before &&
      pack_aligned(args.data<void>("y")) && clip_frames * shift.frame_units < kMostClipUnits) {
    const int64_t packs = ceil_div(frames * shift.frame_units, kPerPack<Unit>);
    return launch(args, gather_frames, {ceil_div(packs, kThreads), kThreads}, args.data<Unit>("x"),
                  args.data<Unit>("y"), shift);
  }
  // Narrower words take longer runs, to keep as many bytes in flight.
  if (offsets % 16 == 0) return launch_runs<8, 4>(args, shift, before);
  if (offsets % 8 == 0) return launch_runs<4, 8>(args, shift, before);
  if (offsets % 4 == 0) return launch_runs<2, 8>(args, shift, before);
  launch_runs<1, 16>(args, shift, before);
}

// `before` is the frame that precedes each clip, in place of zeros.
void on_clips(const Args& args) {
  launch_shift(args, args.size("N") * args.size("t"), args.size("t"),
               args.optional<void>("before"));
}

void on_frames(const Args& args) {
  const int64_t frames = args.size("n"), segments = args.option("segments");
  if (segments < 1 || frames % segments) {
    throw std::invalid_argument(
        "`num_segments` must divide the number of frames. Received: " + std::to_string(frames) +
        " frames and num_segments=" + std::to_string(segments) + ". Pass whole clips.");
  }
  launch_shift(args, frames, segments, nullptr);
}

const std::string kOptions =
    " | axis:int past_begin:int past_end:int future_begin:int future_end:int";
const Registration clips("temporal_shift",
                         "x:T[N,t,*O,c,*I] before:T[N,1,*O,c,*I]? -> y:T[N,t,*O,c,*I]" + kOptions,
                         on_clips);
const Registration frames("temporal_shift_frames",
                          "x:T[n,*O,c,*I] -> y:T[n,*O,c,*I]" + kOptions + " segments:int",
                          on_frames);

}  // namespace
}  // namespace kerasops

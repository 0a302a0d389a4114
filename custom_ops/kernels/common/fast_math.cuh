// Single instructions, without the library's guards for arguments under 2^-126.
#pragma once

namespace kerasops {

__device__ inline float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within about 2e-7 near 1, and as much of its value elsewhere.
__device__ inline float fast_log(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x * 0.693147181f;
}

}  // namespace kerasops

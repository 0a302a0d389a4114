// Reads labels of any type exactly.
#pragma once

#include "kernels/common/launch.cuh"

namespace kerasops {

class Labels {
 public:
  // Stands for a value that is fractional, not a number, or beyond 64 bits.
  static constexpr int64_t kNotWhole = INT64_MIN;

  explicit Labels(const Array& array)
      : data_(array.data), dtype_(array.dtype), bytes_(bytes_of(array.dtype)) {}

  // Calls `read` with a pointer of the labels' own type. One type switch per call is cheaper to
  // build than a kernel per type.
  template <class Read>
  __device__ auto visit(Read read) const {
    if (dtype_ == DType::kInt32) return read(as<int32_t>());
    if (dtype_ == DType::kInt64) return read(as<int64_t>());
    switch (dtype_) {
      case DType::kFloat32:
        return read(as<float>());
      case DType::kBFloat16:
        return read(as<__nv_bfloat16>());
      case DType::kFloat16:
        return read(as<__half>());
      case DType::kFloat64:
        return read(as<double>());
      case DType::kInt8:
        return read(as<int8_t>());
      case DType::kInt16:
        return read(as<int16_t>());
      case DType::kUInt16:
        return read(as<uint16_t>());
      case DType::kUInt32:
        return read(as<uint32_t>());
      case DType::kUInt64:
        return read(as<uint64_t>());
      default:
        return read(as<uint8_t>());
    }
  }

  // A label in a type that holds it and that has arithmetic.
  template <class T>
  static __device__ auto exact(T label) {
    if constexpr (std::is_arithmetic_v<T>) {
      return label;
    } else {
      return float(label);
    }
  }

  const void* data() const { return data_; }

  // As in row_op.cuh.
  int side_bytes() const { return bytes_; }
  __device__ void localize(auto stage) { data_ = stage(data_, bytes_); }

  __device__ int64_t operator[](int64_t index) const {
    return visit([index](const auto* data) { return whole(exact(data[index])); });
  }

 private:
  static int bytes_of(DType dtype) {
    using enum DType;
    if (dtype == kFloat64 || dtype == kInt64 || dtype == kUInt64) return 8;
    if (dtype == kFloat32 || dtype == kInt32 || dtype == kUInt32) return 4;
    return dtype == kInt8 || dtype == kUInt8 || dtype == kBool ? 1 : 2;
  }

  template <class T>
  __device__ const T* as() const {
    return static_cast<const T*>(data_);
  }

  template <class T>
  static __device__ int64_t whole(T value) {
    if constexpr (std::is_same_v<T, uint64_t>) {
      return int64_t(value) < 0 ? kNotWhole : int64_t(value);
    } else if constexpr (std::is_integral_v<T>) {
      return value;
    } else {
      return value == trunc(value) && fabs(value) < T(0x1p62) ? int64_t(value) : kNotWhole;
    }
  }

  const void* data_;
  DType dtype_;
  int bytes_;
};

}  // namespace kerasops

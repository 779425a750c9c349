// One call from XLA: its arrays, each checked against the expected shape and dtype, its options and its threads.
//
// This uses only the C part of XLA's foreign function interface, whose layout is stable. So a library that was built
// with the headers of one supported jaxlib runs on all of them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>
#include <vector>

#include "range.h"
#include "threads.h"
#include "vector.h"

struct XLA_FFI_CallFrame;
struct XLA_FFI_Error;

namespace fusedops {

using Shape = std::vector<Index>;

// In an expected shape, stands for any size but zero.
constexpr Index kAny = -1;

// Ends the call with an error for Python, unless `holds`.
void require(bool holds, const char* what);

// A dense array in row-major order.
template <class T>
struct Array {
  T* data;
  Shape shape;
};

enum class Dtype : std::uint8_t { kBool, kUint8, kInt32, kUint32, kBfloat16, kFloat32 };

// Booleans are `std::uint8_t`, and raw bytes are `std::byte`.
template <class T>
constexpr Dtype dtype_of() {
  if constexpr (std::is_same_v<T, std::uint8_t>) return Dtype::kBool;
  if constexpr (std::is_same_v<T, std::byte>) return Dtype::kUint8;
  if constexpr (std::is_same_v<T, std::int32_t>) return Dtype::kInt32;
  if constexpr (std::is_same_v<T, std::uint32_t>) return Dtype::kUint32;
  if constexpr (std::is_same_v<T, Bfloat16>) return Dtype::kBfloat16;
  return Dtype::kFloat32;
}

class Call {
 public:
  explicit Call(XLA_FFI_CallFrame* frame) : frame_(frame) {}

  // Arrays are taken in their order.
  template <class T = float>
  Array<const T> input(const Shape& expected) {
    return next<const T>(Side::kInput, dtype_of<T>(), expected);
  }

  template <class T = float>
  Array<T> output(const Shape& expected) {
    return next<T>(Side::kOutput, dtype_of<T>(), expected);
  }

  // For floats that only a kernel reads. Python declares them as integers, with `opaque`.
  Array<const float> opaque_input(const Shape& expected) {
    return next<const float>(Side::kInput, Dtype::kUint32, expected);
  }
  Array<float> opaque_output(const Shape& expected) { return next<float>(Side::kOutput, Dtype::kUint32, expected); }

  // Null if Python passed an empty array, as it does for a gradient that nothing needs.
  float* optional_output(const Shape& expected);

  Index integer(std::string_view name) const;
  float real(std::string_view name) const;
  std::vector<Index> integers(std::string_view name) const;

  Threads threads() const;

 private:
  enum class Side : std::uint8_t { kInput, kOutput };
  Array<void> next_buffer(Side side, Dtype dtype, const Shape& expected);

  template <class T>
  Array<T> next(Side side, Dtype dtype, const Shape& expected) {
    static_assert(std::is_same_v<const T, const float> || dtype_of<std::remove_const_t<T>>() != Dtype::kFloat32);
    const Array<void> array = next_buffer(side, dtype, expected);
    return {static_cast<T*>(array.data), array.shape};
  }

  XLA_FFI_CallFrame* frame_;
  Index inputs_taken_ = 0;
  Index outputs_taken_ = 0;
};

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(Call&));

}  // namespace fusedops

#define FUSEDOPS_EXPORT extern "C" __attribute__((visibility("default")))

// Offers `void kernel(Call&)` to Python under its own name.
// NOLINTBEGIN(bugprone-macro-parentheses): it defines a function
#define FUSEDOPS_KERNEL(kernel) \
  FUSEDOPS_EXPORT XLA_FFI_Error* fusedops_##kernel(XLA_FFI_CallFrame* frame) { return handle(frame, kernel); }
// NOLINTEND(bugprone-macro-parentheses)

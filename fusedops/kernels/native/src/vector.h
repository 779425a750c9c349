// The widest vector of floats that this build's instruction set has. Only this file names an instruction.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#include "range.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

// For the small functions whose vectors must stay in registers.
#define FUSEDOPS_INLINE inline __attribute__((always_inline))
#define FUSEDOPS_UNROLL _Pragma("GCC unroll 16")

namespace fusedops {

#ifdef __AVX512F__
constexpr Index kLanes = 16;
constexpr Index kRegisters = 32;
#elif defined(__AVX2__)
constexpr Index kLanes = 8;
constexpr Index kRegisters = 16;
#elif defined(__aarch64__)
constexpr Index kLanes = 4;
constexpr Index kRegisters = 32;
#else
constexpr Index kLanes = 4;
constexpr Index kRegisters = 16;
#endif

using Vector = float __attribute__((vector_size(kLanes * 4)));
using Integers = std::int32_t __attribute__((vector_size(kLanes * 4)));  // also what a comparison gives
using Bits = std::uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To, class From>
FUSEDOPS_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

FUSEDOPS_INLINE Vector broadcast(float value) { return value - Vector{}; }

FUSEDOPS_INLINE Integers lane_numbers() {
  Integers numbers{};
  FUSEDOPS_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// True in the first `count` lanes.
FUSEDOPS_INLINE Integers first_lanes(Index count) {
  return lane_numbers() < static_cast<std::int32_t>(std::clamp<Index>(count, 0, kLanes));
}

FUSEDOPS_INLINE Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof(Vector));
  return vector;
}

FUSEDOPS_INLINE void store(float* to, Vector vector) {
  // Unlike with `memcpy`, the compiler knows that this changes only floats, and keeps sizes in their registers.
  using Unaligned __attribute__((aligned(4))) = Vector;
  *reinterpret_cast<Unaligned*>(to) = vector;
}

// The address sanitizer does not see masked instructions, so under it the plain copies below run in their place.
#if defined(__AVX512F__) && !defined(__SANITIZE_ADDRESS__)
FUSEDOPS_INLINE Vector load_part(const float* from, Index count) {
  return _mm512_maskz_loadu_ps((1U << count) - 1, from);
}
FUSEDOPS_INLINE void store_part(float* to, Vector vector, Index count) {
  _mm512_mask_storeu_ps(to, (1U << count) - 1, vector);
}
#elif defined(__AVX2__) && !defined(__SANITIZE_ADDRESS__)
FUSEDOPS_INLINE Vector load_part(const float* from, Index count) {
  return _mm256_maskload_ps(from, bit_cast<__m256i>(first_lanes(count)));
}
FUSEDOPS_INLINE void store_part(float* to, Vector vector, Index count) {
  _mm256_maskstore_ps(to, bit_cast<__m256i>(first_lanes(count)), vector);
}
#else
inline Vector load_part(const float* from, Index count) {
  Vector vector{};
  std::memcpy(&vector, from, count * sizeof(float));
  return vector;
}
inline void store_part(float* to, Vector vector, Index count) { std::memcpy(to, &vector, count * sizeof(float)); }
#endif

// For the end of a row, where only `available` floats may be touched. The lanes past them load as zeros.
FUSEDOPS_INLINE Vector load(const float* from, Index available) {
  return available >= kLanes ? load(from) : load_part(from, available);
}

FUSEDOPS_INLINE void store(float* to, Vector vector, Index available) {
  if (available >= kLanes) {
    store(to, vector);
  } else {
    store_part(to, vector, available);
  }
}

// The upper half of a float.
enum class Bfloat16 : std::uint16_t {};

using Halves = std::uint16_t __attribute__((vector_size(kLanes * 2)));

FUSEDOPS_INLINE Vector load(const Bfloat16* from, Index available = kLanes) {
  Halves halves{};
  if (available >= kLanes) {
    std::memcpy(&halves, from, sizeof(Halves));
  } else {
    std::memcpy(&halves, from, available * sizeof(Bfloat16));
  }
  return bit_cast<Vector>(__builtin_convertvector(halves, Bits) << 16);
}

// This does not round, so it is for values that were loaded from that type.
FUSEDOPS_INLINE void store(Bfloat16* to, Vector vector, Index available = kLanes) {
  const Halves halves = __builtin_convertvector(bit_cast<Bits>(vector) >> 16, Halves);
  if (available >= kLanes) {
    std::memcpy(to, &halves, sizeof(Halves));
  } else {
    std::memcpy(to, &halves, available * sizeof(Bfloat16));
  }
}

// If either is NaN, these give `b`.
FUSEDOPS_INLINE Vector max(Vector a, Vector b) { return a > b ? a : b; }
FUSEDOPS_INLINE Vector min(Vector a, Vector b) { return a < b ? a : b; }

// Think of `a` and `b` as cut into blocks of `kBlock` lanes. This takes the even blocks of both in turn, or the odd
// ones.
template <int kBlock, int kOdd, int... kLane>
FUSEDOPS_INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((kLane & ~kBlock) + kOdd * kBlock + (kLane & kBlock) / kBlock * kLanes)...);
#else
  return __builtin_shuffle(a, b, Integers{((kLane & ~kBlock) + kOdd * kBlock + (kLane & kBlock) / kBlock * kLanes)...});
#endif
}

template <int kBlock, int kOdd>
FUSEDOPS_INLINE Vector interleave(Vector a, Vector b) {
  return interleave<kBlock, kOdd>(a, b, std::make_integer_sequence<int, kLanes>());
}

// Combines the two halves of the lanes, then the halves of those, and so on.
template <int kBlock = kLanes / 2, class Combine>
FUSEDOPS_INLINE float reduce_lanes(Vector vector, const Combine& combine) {
  const Vector combined = combine(vector, interleave<kBlock, 1>(vector, vector));
  if constexpr (kBlock > 1) {
    return reduce_lanes<kBlock / 2>(combined, combine);
  } else {
    return combined[0];
  }
}

FUSEDOPS_INLINE float sum_of_lanes(Vector vector) {
  return reduce_lanes(vector, [](Vector a, Vector b) { return a + b; });
}

FUSEDOPS_INLINE float max_of_lanes(Vector vector) {
  return reduce_lanes(vector, [](Vector a, Vector b) { return max(a, b); });
}

// Exchanges the square's two quarters that lie off its diagonal, then does so within each quarter, and so on.
template <int kBlock = kLanes / 2>
FUSEDOPS_INLINE void transpose(std::array<Vector, kLanes>& rows) {
  FUSEDOPS_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if ((row & kBlock) != 0) continue;
    const Vector upper = rows[row];
    const Vector lower = rows[row + kBlock];
    rows[row] = interleave<kBlock, 0>(upper, lower);
    rows[row + kBlock] = interleave<kBlock, 1>(upper, lower);
  }
  if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
}

}  // namespace fusedops

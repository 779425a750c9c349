// Indices, and ranges of them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace fusedops {

using Index = std::int64_t;

constexpr Index ceil_div(Index count, Index divisor) { return (count + divisor - 1) / divisor; }
constexpr Index round_up(Index count, Index multiple) { return ceil_div(count, multiple) * multiple; }

// The size of the fewest equal blocks, each a multiple of `unit` and about `most` at most, that cover `count`.
constexpr Index even_block(Index count, Index most, Index unit = 1) {
  const Index blocks = std::max<Index>(ceil_div(count, most), 1);
  return std::max(round_up(ceil_div(count, blocks), unit), unit);
}

// The indices from `begin` up to, but not including, `end`.
struct Range {
  Index begin = 0;
  Index end = 0;

  constexpr Index size() const { return std::max<Index>(end - begin, 0); }
  constexpr bool contains(Index index) const { return begin <= index && index < end; }

  constexpr Range overlap(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }

  // The smallest range that holds both.
  constexpr Range hull(Range other) const {
    if (size() == 0 || other.size() == 0) return size() == 0 ? other : *this;
    return {std::min(begin, other.begin), std::max(end, other.end)};
  }

  // Up to `length` indices from `start`.
  constexpr Range block(Index start, Index length) const { return {start, std::min(start + length, end)}; }

  // One of `parts` nearly equal parts, which are cut at multiples of `unit`. Some may be empty.
  constexpr Range part(Index index, Index parts, Index unit = 1) const {
    const Index units = ceil_div(size(), unit);
    const Index first = begin + units * index / parts * unit;
    const Index last = begin + units * (index + 1) / parts * unit;
    return {std::min(first, end), std::min(last, end)};
  }
};

}  // namespace fusedops

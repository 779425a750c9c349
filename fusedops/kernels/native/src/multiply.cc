#include "multiply.h"

#include <array>
#include <utility>

namespace fusedops {
namespace {

// A longer sum is cut up. That rounds less, and keeps a tile's rows of the left operand in the first-level cache.
constexpr Index kMostDepth = 512;

// With this few rows the left operand stays in the cache, so it is the right one that should be read only once.
constexpr Index kFewRows = 96;

struct Tile {
  ConstMatrix left;
  Panels right;
  Matrix result;
  Index columns;
  Index depth;
  Write write;
  const float* upcoming;  // memory that a later tile needs, which this one fetches a line at a time
};

template <int kRows, int kVectors>
using Sums = std::array<std::array<Vector, kVectors>, kRows>;

template <int kRows, int kVectors>
FUSEDOPS_INLINE void add_outer_product(Sums<kRows, kVectors>& sums, const std::array<const float*, kRows>& left,
                                       Index left_offset, const float* right) {
  std::array<Vector, kVectors> right_row;
  FUSEDOPS_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) right_row[vector] = load(right + vector * kLanes);
  FUSEDOPS_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const Vector factor = broadcast(left[row][left_offset]);
    FUSEDOPS_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) sums[row][vector] += factor * right_row[vector];
  }
}

template <int kRows, int kVectors>
void multiply_tile(const Tile& tile) {
  std::array<const float*, kRows> left;
  FUSEDOPS_UNROLL
  for (int row = 0; row < kRows; ++row) {
    left[row] = tile.left.row(row);
    FUSEDOPS_UNROLL
    for (Index at = 0; at < kVectors * kLanes; at += kFloatsPerLine) __builtin_prefetch(tile.result.row(row) + at, 1);
  }

  // A multiply-add must wait for the last one into the same sum. A small tile keeps several sets of sums to stay busy.
  constexpr int kSets = std::clamp(12 / (kRows * kVectors), 1, 4);
  constexpr int kStepsAtOnce = std::max(kSets, 2);
  std::array<Sums<kRows, kVectors>, kSets> sums{};
  const Index left_step = tile.left.column_stride;
  const Index right_step = tile.right.row_stride;
  const float* right = tile.right.data;
  Index step = 0;
  for (; step + kStepsAtOnce <= tile.depth; step += kStepsAtOnce) {
    FUSEDOPS_UNROLL
    for (int turn = 0; turn < kStepsAtOnce; ++turn) {
      const Index at = step + turn;
      // A single row is limited by its loads already.
      if (kRows > 1) __builtin_prefetch(tile.upcoming + at * kFloatsPerLine, 0, 2);
      add_outer_product<kRows, kVectors>(sums[turn % kSets], left, at * left_step, right + at * right_step);
    }
  }
  for (; step < tile.depth; ++step) {
    add_outer_product<kRows, kVectors>(sums.front(), left, step * left_step, right + step * right_step);
  }

  const bool adds = tile.write == Write::kAdd;
  const Index in_last_vector = tile.columns - (kVectors - 1) * kLanes;
  FUSEDOPS_UNROLL
  for (int row = 0; row < kRows; ++row) {
    float* result = tile.result.row(row);
    FUSEDOPS_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Index available = vector == kVectors - 1 ? in_last_vector : kLanes;
      Vector sum = sums.front()[row][vector];
      FUSEDOPS_UNROLL
      for (int set = 1; set < kSets; ++set) sum += sums[set][row][vector];
      if (adds) sum += load(result + vector * kLanes, available);
      store(result + vector * kLanes, sum, available);
    }
  }
}

template <int... kShape>
constexpr auto list_tiles(std::integer_sequence<int, kShape...> /*shapes*/) {
  return std::array{multiply_tile<kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
}

// One function for each number of rows and of vectors.
constexpr auto kTiles = list_tiles(std::make_integer_sequence<int, kTileRows * kTileVectors>());

void multiply_shallow(Sizes sizes, ConstMatrix left, Panels right, Matrix result, Write write) {
  // Strips of nearly equal height: a last one of a single row would be slow.
  const Index strips = ceil_div(sizes.rows, kTileRows);
  const Index short_height = sizes.rows / strips;
  const Index tall_strips = sizes.rows % strips;

  const auto run_tile = [&](Index strip, Index column, const float* upcoming) {
    const Index row = strip * short_height + std::min(strip, tall_strips);
    const Index rows = short_height + (strip < tall_strips ? 1 : 0);
    const Index columns = std::min(kPanelWidth, sizes.columns - column);
    const Tile tile{left.from(row), right.from(0, column), result.from(row, column), columns, sizes.depth, write,
                    upcoming};
    kTiles[(rows - 1) * kTileVectors + (columns - 1) / kLanes](tile);
  };

  if (sizes.rows > kFewRows) {
    for (Index strip = 0; strip < strips; ++strip) {
      for (Index column = 0; column < sizes.columns; column += kPanelWidth) {
        run_tile(strip, column, right.from(0, column).data);
      }
    }
    return;
  }
  for (Index column = 0; column < sizes.columns; column += kPanelWidth) {
    // Between them, the strips fetch the next panel.
    const float* next_panel = right.from(0, column).data + right.panel_stride;
    for (Index strip = 0; strip < strips; ++strip) {
      const Index share = std::min(strip, (kPanelWidth - 1) / kFloatsPerLine);
      run_tile(strip, column, next_panel + share * sizes.depth * kFloatsPerLine);
    }
  }
}

}  // namespace

template <class T>
Panels pack(ConstView<T> from, Index rows, Index columns, float* storage) {
  const auto panel = [&](Index column) { return Matrix{storage + column * rows, kPanelWidth}; };
  if (from.column_stride != 1) {
    for (Index column = 0; column < columns; column += kPanelWidth) {
      copy_padded<T>(from.from(0, column), panel(column), rows, std::min(kPanelWidth, columns - column));
    }
    return packed(storage, rows);
  }
  for (Index row = 0; row < rows; ++row) {
    if (row + kRowsAhead < rows) prefetch_row(from.row(row + kRowsAhead), columns);
    const T* source = from.row(row);
    for (Index column = 0; column < columns; column += kLanes) {
      const Index within = column % kPanelWidth;
      store(panel(column - within).row(row) + within, load(source + column, columns - column));
    }
  }
  return packed(storage, rows);
}

template Panels pack<float>(ConstMatrix, Index, Index, float*);
template Panels pack<Bfloat16>(ConstView<Bfloat16>, Index, Index, float*);

void multiply(Sizes sizes, ConstMatrix left, Panels right, Matrix result, Write write) {
  if (sizes.rows == 0) return;
  if (sizes.depth <= kMostDepth) {
    multiply_shallow(sizes, left, right, result, write);
    return;
  }
  const Index block = even_block(sizes.depth, kMostDepth);
  for (Index first = 0; first < sizes.depth; first += block) {
    const Sizes part{sizes.rows, sizes.columns, std::min(block, sizes.depth - first)};
    multiply_shallow(part, left.from(0, first), right.from(first), result, first == 0 ? write : Write::kAdd);
  }
}

}  // namespace fusedops

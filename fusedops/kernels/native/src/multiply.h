// The one matrix product that every kernel uses, on one thread, for operands that are in the cache.
#pragma once

#include <cstdint>

#include "matrix.h"

namespace fusedops {

// The result is computed in tiles whose sums fill three quarters of the registers.
constexpr Index kTileRows = 6;
constexpr Index kTileVectors = kRegisters / 8;
constexpr Index kPanelWidth = kTileVectors * kLanes;

// A product's right operand, as panels of `kPanelWidth` columns. Its rows can be read in whole vectors.
struct Panels {
  const float* data = nullptr;
  Index row_stride = kPanelWidth;
  Index panel_stride = kPanelWidth;  // as in a plain matrix with padded rows

  // `first_column` must start a panel.
  Panels from(Index first_row, Index first_column = 0) const {
    return {data + first_row * row_stride + first_column / kPanelWidth * panel_stride, row_stride, panel_stride};
  }
};

constexpr Index packed_size(Index rows, Index columns) { return rows * round_up(columns, kPanelWidth); }

// What `pack` has left in `storage`.
inline Panels packed(const float* storage, Index rows) { return {storage, kPanelWidth, rows * kPanelWidth}; }

// Copies a matrix, which may be a transposed view, so that each panel is contiguous.
template <class T = float>
Panels pack(ConstView<T> from, Index rows, Index columns, float* storage);

// Of the product of `[rows, depth]` and `[depth, columns]`.
struct Sizes {
  Index rows;
  Index columns;
  Index depth;

  double multiplications() const {
    return static_cast<double>(rows) * static_cast<double>(columns) * static_cast<double>(depth);
  }
};

enum class Write : std::uint8_t { kOverwrite, kAdd };

// For a sum that is made in several parts.
constexpr Write overwrite_if(bool is_first) { return is_first ? Write::kOverwrite : Write::kAdd; }

// `result = left @ right`, or `result += left @ right`. `left` may be a transposed view.
void multiply(Sizes sizes, ConstMatrix left, Panels right, Matrix result, Write write);

}  // namespace fusedops

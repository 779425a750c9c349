// Views of matrices, and the simple passes over them.
#pragma once

#include "range.h"
#include "threads.h"
#include "vector.h"

namespace fusedops {

constexpr Index kFloatsPerLine = 16;
constexpr Index kRowsAhead = 8;  // for `prefetch_row`

// A view does not know its own size. Its elements lie side by side within a row, unless it is a transposed one.
template <class T>
struct View {
  using Const = View<const T>;

  T* data = nullptr;
  Index row_stride = 0;
  Index column_stride = 1;
  // If set, row `i` of the view is row `row_map[i]` of the data. This is how padding is skipped.
  const Index* row_map = nullptr;

  T* row(Index index) const { return data + (row_map != nullptr ? row_map[index] : index) * row_stride; }

  // The part whose first element is at that row and column.
  View from(Index first_row, Index first_column = 0) const {
    T* shifted = data + first_column * column_stride;
    if (row_map != nullptr) return {shifted, row_stride, column_stride, row_map + first_row};
    return {shifted + first_row * row_stride, row_stride, column_stride};
  }

  // Only for a view without a row map.
  View transposed() const { return {data, column_stride, row_stride}; }

  // NOLINTNEXTLINE(misc-explicit-constructor): as `T*` converts to `const T*`
  operator View<const T>() const { return {data, row_stride, column_stride, row_map}; }
};

using Matrix = View<float>;
using ConstMatrix = View<const float>;

// As a parameter it takes any view of floats, unless the call names another `T`.
template <class T>
using ConstView = typename View<T>::Const;

FUSEDOPS_INLINE void copy_row(const float* from, float* to, Index size) {
  for (Index at = 0; at < size; at += kLanes) store(to + at, load(from + at, size - at), size - at);
}

FUSEDOPS_INLINE void add_row(const float* from, float* to, Index size) {
  for (Index at = 0; at < size; at += kLanes) {
    store(to + at, load(to + at, size - at) + load(from + at, size - at), size - at);
  }
}

FUSEDOPS_INLINE void scale_row(float* row, float factor, Index size) {
  for (Index at = 0; at < size; at += kLanes) store(row + at, load(row + at, size - at) * factor, size - at);
}

FUSEDOPS_INLINE void zero_row(float* row, Index size) {
  for (Index at = 0; at < size; at += kLanes) store(row + at, Vector{}, size - at);
}

// Asks for memory that will be read soon. The processor does not foresee a jump from one short row to the next.
template <class T>
FUSEDOPS_INLINE void prefetch_row(const T* row, Index size) {
  for (Index at = 0; at < size; at += kFloatsPerLine * sizeof(float) / sizeof(T)) __builtin_prefetch(row + at);
}

void copy(ConstMatrix from, Matrix to, Index rows, Index columns);

// `rows` and `columns` are those of `to`.
void copy_transposed(ConstMatrix from, Matrix to, Index rows, Index columns);
void copy_transposed(View<const Bfloat16> from, View<Bfloat16> to, Index rows, Index columns);

// Copies, and then writes zeros up to the next whole vector of each row. `from` may be a transposed view.
template <class T = float>
void copy_padded(ConstView<T> from, Matrix to, Index rows, Index columns);

void zero(const Threads& threads, float* data, Index size);

// Writes the sum of each column.
void sum_rows(const Threads& threads, ConstMatrix from, float* sums, Index rows, Index columns);

}  // namespace fusedops

#include "matrix.h"

#include <array>

#include "scratch.h"

namespace fusedops {
namespace {

using Square = std::array<Vector, kLanes>;

template <class From, class To>
FUSEDOPS_INLINE void turn_over_whole(View<const From> from, View<To> to) {
  Square square;
  FUSEDOPS_UNROLL
  for (Index lane = 0; lane < kLanes; ++lane) square[lane] = load(from.row(lane));
  transpose(square);
  FUSEDOPS_UNROLL
  for (Index lane = 0; lane < kLanes; ++lane) store(to.row(lane), square[lane]);
}

// For a square at the edge. The sizes are what is left of the matrix.
template <class From, class To>
void turn_over_part(View<const From> from, View<To> to, Index rows, Index columns, Index columns_written) {
  Square square{};
  for (Index lane = 0; lane < std::min(kLanes, columns); ++lane) square[lane] = load(from.row(lane), rows);
  transpose(square);
  for (Index lane = 0; lane < std::min(kLanes, rows); ++lane) store(to.row(lane), square[lane], columns_written);
}

// Moves the matrix in squares, each of which is transposed in registers. `rows` and `columns` are those of `to`.
template <class From, class To>
void turn_over(View<const From> from, View<To> to, Index rows, Index columns, Index columns_written) {
  for (Index column = 0; column < columns; column += kLanes) {
    for (Index next = column + kLanes; next < std::min(column + 2 * kLanes, columns); ++next) {
      prefetch_row(from.row(next), std::min(rows, 8 * kFloatsPerLine));
    }
    for (Index row = 0; row < rows; row += kLanes) {
      const auto source = from.from(column, row);  // NOLINT(readability-suspicious-call-argument)
      const auto target = to.from(row, column);
      if (column + kLanes <= columns && row + kLanes <= rows) {
        turn_over_whole(source, target);
      } else {
        turn_over_part(source, target, rows - row, columns - column, columns_written - column);
      }
    }
  }
}

}  // namespace

void copy_transposed(ConstMatrix from, Matrix to, Index rows, Index columns) {
  turn_over(from, to, rows, columns, columns);
}

void copy_transposed(View<const Bfloat16> from, View<Bfloat16> to, Index rows, Index columns) {
  turn_over(from, to, rows, columns, columns);
}

void copy(ConstMatrix from, Matrix to, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) copy_row(from.row(row), to.row(row), columns);
}

template <class T>
void copy_padded(ConstView<T> from, Matrix to, Index rows, Index columns) {
  if (from.column_stride != 1) {
    turn_over(from.transposed(), to, rows, columns, round_up(columns, kLanes));
    return;
  }
  for (Index row = 0; row < rows; ++row) {
    if (row + kRowsAhead < rows) prefetch_row(from.row(row + kRowsAhead), columns);
    const T* source = from.row(row);
    float* target = to.row(row);
    for (Index at = 0; at < columns; at += kLanes) store(target + at, load(source + at, columns - at));
  }
}

template void copy_padded<float>(ConstMatrix, Matrix, Index, Index);
template void copy_padded<Bfloat16>(ConstView<Bfloat16>, Matrix, Index, Index);

void zero(const Threads& threads, float* data, Index size) {
  threads.for_pass(size).for_parts(size, [&](Range part) { std::fill_n(data + part.begin, part.size(), 0.0F); });
}

void sum_rows(const Threads& threads, ConstMatrix from, float* sums, Index rows, Index columns) {
  constexpr Index kRowsAtOnce = 64;  // a sum of short sums rounds less than one long sum
  threads.for_pass(rows * columns).for_parts(ceil_div(columns, kLanes), [&](Range vectors) {
    const Range own = Range{0, columns}.block(vectors.begin * kLanes, vectors.size() * kLanes);
    const Scratch partial(own.size());
    zero_row(sums + own.begin, own.size());
    for (Index first = 0; first < rows; first += kRowsAtOnce) {
      zero_row(partial.data(), own.size());
      for (Index row = first; row < std::min(first + kRowsAtOnce, rows); ++row) {
        add_row(from.row(row) + own.begin, partial.data(), own.size());
      }
      add_row(partial.data(), sums + own.begin, own.size());
    }
  });
}

}  // namespace fusedops

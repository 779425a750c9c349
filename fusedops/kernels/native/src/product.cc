#include "product.h"

#include <limits>

#include "scratch.h"

namespace fusedops {
namespace {

// A packed block of the right operand takes about a quarter of the second-level cache that goes with this vector width.
constexpr Index kBlockFloats = Index{kLanes == 16 ? 96 : 32} * 1024;
constexpr Index kBlockDepth = 384;
constexpr Index kBlockRows = 24 * kTileRows;
constexpr Index kTallBlockRows = 128 * kTileRows;

// Each further part of the depth needs a copy of the result, so only a result up to this size allows them.
constexpr Index kSmallResult = Index{256} * 1024;

Sizes block_sizes(Sizes sizes) {
  const Index depth = even_block(sizes.depth, kBlockDepth);
  const Index columns = even_block(sizes.columns, kBlockFloats / depth, kPanelWidth);
  // If the right operand has several blocks across, they are packed again for each block of rows. Those are then tall.
  const Index most_rows = columns < sizes.columns ? kTallBlockRows : kBlockRows;
  return {even_block(sizes.rows, most_rows, kTileRows), columns, depth};
}

// The time for one thread's share, in multiplications. Moving a float from a shared cache costs about 24 of them.
double cost_of(Sizes share, Index depth_parts) {
  const Sizes block = block_sizes(share);
  const Index left_floats = share.rows * share.depth;
  const Index right_packings = block.columns < share.columns ? ceil_div(share.rows, block.rows) : 1;
  const Index right_floats = share.depth * share.columns * right_packings;
  const Index result_passes = 2 * ceil_div(share.depth, block.depth) + (depth_parts > 1 ? 3 : 0);
  const Index moved = left_floats + right_floats + result_passes * share.rows * share.columns;
  return share.multiplications() + 24.0 * static_cast<double>(moved);
}

// Into how many parts to cut each axis, so that each thread has one share.
Sizes choose_parts(Sizes sizes, Index threads) {
  Sizes best{1, 1, 1};
  double lowest_cost = std::numeric_limits<double>::infinity();
  for (Index rows = 1; rows <= threads; ++rows) {
    for (Index columns = 1; rows * columns <= threads; ++columns) {
      const bool is_small = sizes.rows * sizes.columns <= kSmallResult;
      const Index depth = is_small ? std::min(threads / (rows * columns), sizes.depth) : 1;
      const Sizes share{ceil_div(sizes.rows, rows), round_up(ceil_div(sizes.columns, columns), kLanes),
                        ceil_div(sizes.depth, depth)};
      if (const double cost = cost_of(share, depth); cost < lowest_cost) {
        lowest_cost = cost;
        best = {rows, columns, depth};
      }
    }
  }
  return best;
}

template <class T>
void multiply_share(Range rows, Range columns, Range depth, const Blocks& left, View<const T> right, Matrix result,
                    Write write) {
  const Sizes block = block_sizes({rows.size(), columns.size(), depth.size()});
  const Scratch right_storage(packed_size(block.depth, block.columns));
  const Scratch left_storage(padded_stride(block.rows) * padded_stride(block.depth));

  const bool keeps_right = columns.size() <= block.columns;

  for (Index level = depth.begin; level < depth.end; level += block.depth) {
    const Range levels = depth.block(level, block.depth);
    for (Index row = rows.begin; row < rows.end; row += block.rows) {
      const Range strip = rows.block(row, block.rows);
      const ConstMatrix left_block = left(strip, levels, left_storage.data());
      for (Index column = columns.begin; column < columns.end; column += block.columns) {
        const Sizes sizes{strip.size(), columns.block(column, block.columns).size(), levels.size()};
        if (!keeps_right || row == rows.begin) {
          pack<T>(right.from(level, column), sizes.depth, sizes.columns, right_storage.data());
        }
        multiply(sizes, left_block, packed(right_storage.data(), sizes.depth), result.from(row, column),
                 level == depth.begin ? write : Write::kAdd);
      }
    }
  }
}

}  // namespace

Blocks blocks_of(ConstMatrix matrix) {
  return [matrix](Range rows, Range depth, float* /*scratch*/) { return matrix.from(rows.begin, depth.begin); };
}

Blocks blocks_of_transposed(ConstMatrix matrix) {
  // Read where it lies, each step of a tile would touch another page.
  return [matrix](Range rows, Range depth, float* scratch) -> ConstMatrix {
    const Matrix block{scratch, padded_stride(depth.size())};
    copy_transposed(matrix.from(depth.begin, rows.begin), block, rows.size(), depth.size());
    return block;
  };
}

template <class T>
void product(const Threads& threads, Sizes sizes, const Blocks& left, ConstView<T> right, Matrix result, Write write) {
  if (sizes.rows == 0) return;
  if (sizes.depth == 0) {
    for (Index row = 0; row < sizes.rows && write == Write::kOverwrite; ++row) zero_row(result.row(row), sizes.columns);
    return;
  }
  const Threads team = threads.for_work(cost_of(sizes, 1));
  const Sizes parts = choose_parts(sizes, team.count());

  // The first part of the depth goes into the result, and the others into copies that are then added to it.
  const Scratch copies((parts.depth - 1) * sizes.rows * sizes.columns);
  const auto target = [&](Index part) {
    return part == 0 ? result : Matrix{copies.data(), sizes.columns}.from((part - 1) * sizes.rows);
  };
  team.for_each(parts.rows * parts.columns * parts.depth, [&](Index task) {
    const Index depth_part = task / (parts.rows * parts.columns);
    const Range rows = Range{0, sizes.rows}.part(task % parts.rows, parts.rows);
    const Range columns = Range{0, sizes.columns}.part(task / parts.rows % parts.columns, parts.columns, kLanes);
    const Range depth = Range{0, sizes.depth}.part(depth_part, parts.depth);
    multiply_share(rows, columns, depth, left, right, target(depth_part), depth_part == 0 ? write : Write::kOverwrite);
  });
  if (parts.depth == 1) return;
  team.for_pass(parts.depth * sizes.rows * sizes.columns).for_parts(sizes.rows, [&](Range rows) {
    for (Index row = rows.begin; row < rows.end; ++row) {
      for (Index part = 1; part < parts.depth; ++part) add_row(target(part).row(row), result.row(row), sizes.columns);
    }
  });
}

template void product<float>(const Threads&, Sizes, const Blocks&, ConstMatrix, Matrix, Write);
template void product<Bfloat16>(const Threads&, Sizes, const Blocks&, ConstView<Bfloat16>, Matrix, Write);

void product_gradients(const Threads& threads, Sizes sizes, ConstMatrix x, ConstMatrix kernel, ConstMatrix d_y,
                       Matrix d_x, Matrix d_kernel) {
  if (d_x.data != nullptr) {
    product(threads, {sizes.rows, sizes.depth, sizes.columns}, blocks_of(d_y), kernel.transposed(), d_x);
  }
  if (d_kernel.data != nullptr) {
    product(threads, {sizes.depth, sizes.columns, sizes.rows}, blocks_of_transposed(x), d_y, d_kernel);
  }
}

}  // namespace fusedops

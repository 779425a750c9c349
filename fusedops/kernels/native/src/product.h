// A matrix product of any size: `multiply` on blocks that fit the cache, spread over threads.
#pragma once

#include <functional>

#include "multiply.h"
#include "threads.h"

namespace fusedops {

// Gives a block of the left operand: where it lies, or after writing it to `scratch`. A convolution's patches exist
// only as such blocks. `scratch` has room for the block, plain or transposed, with rows of `padded_stride`.
using Blocks = std::function<ConstMatrix(Range rows, Range depth, float* scratch)>;

Blocks blocks_of(ConstMatrix matrix);
Blocks blocks_of_transposed(ConstMatrix matrix);

// `result = left @ right`, or `result += left @ right`. `right` may be a transposed view, and is widened block by
// block.
template <class T = float>
void product(const Threads& threads, Sizes sizes, const Blocks& left, ConstView<T> right, Matrix result,
             Write write = Write::kOverwrite);

// The gradients of `y = x @ kernel`, which has these sizes. One whose data is null is not computed.
void product_gradients(const Threads& threads, Sizes sizes, ConstMatrix x, ConstMatrix kernel, ConstMatrix d_y,
                       Matrix d_x, Matrix d_kernel);

}  // namespace fusedops

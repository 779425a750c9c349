// Keeps an outlier, such as a fill value of -1e9, from spoiling results that do not depend on it.
//
// Winograd's method mixes all pixels of a tile, and their shares cancel again only up to rounding. So each result has
// an error in proportion to the tile's largest pixel, whether or not that lies in its window.
#pragma once

#include "threads.h"
#include "winograd_tiles.h"

namespace fusedops::winograd {

// Corrects `y` in each tile where a window's pixels are far smaller than the tile's largest.
void repair_tiles(const Threads& threads, const Images<const float>& x, const Taps& taps, const Images<float>& y,
                  const Tiling& tiling);

// Whether the products that the tiles mix into the kernel's gradient are far larger than those that belong there.
bool spoils_kernel_gradient(const Threads& threads, const Images<const float>& x, const Images<const float>& d_y,
                            const Tiling& tiling);

}  // namespace fusedops::winograd

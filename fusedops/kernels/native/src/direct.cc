// A convolution as a matrix product. The left operand has a row for each output pixel, which holds the patch of the
// image under its window. Only a block of it exists at a time.
#include "convolution.h"
#include "product.h"
#include "scratch.h"

namespace fusedops::direct {
namespace {

// Some columns of one group's matrix of patches, and where in the images they come from.
class Patches {
 public:
  Patches(const Convolution& conv, Index group, Range columns) : window_(conv.window), channels_(conv.inputs) {
    const Index per_tap = conv.inputs / conv.groups;
    for (Index column = columns.begin; column < columns.end;) {
      const Window::Tap& tap = window_.taps()[column / per_tap];
      const Index channel = column % per_tap;
      const Run run{&tap, tap.pixels * channels_ + group * per_tap + channel, column - columns.begin,
                    std::min(per_tap - channel, columns.end - column)};
      by_tap_.push_back(run);
      // Neighbouring taps lie side by side in memory. With few channels, copying them together is much faster.
      if (!merged_.empty() && merged_.back().offset + merged_.back().length == run.offset) {
        merged_.back().length += run.length;
      } else {
        merged_.push_back(run);
      }
      column += run.length;
    }
  }

  void read(const float* images, Range pixels, Matrix block) const {
    for (Window::Place place = window_.place(pixels.begin); place.pixel < pixels.end; window_.advance(place)) {
      float* row = block.row(place.pixel - pixels.begin);
      const Index corner = place.corner_pixel * channels_;
      for (const Run& run : place.is_inside ? merged_ : by_tap_) {
        if (window_.reads(place, *run.tap)) {
          copy_row(images + (corner + run.offset), row + run.column, run.length);
        } else {
          zero_row(row + run.column, run.length);
        }
      }
    }
  }

  // The transpose of `read`, for the pixels of the images that lie in `band`.
  void add_back(ConstMatrix block, Range pixels, Range band, float* images) const {
    const Index reach = window_.taps().back().pixels;
    for (Window::Place place = window_.place(pixels.begin); place.pixel < pixels.end; window_.advance(place)) {
      const float* row = block.row(place.pixel - pixels.begin);
      const Index corner = place.corner_pixel * channels_;
      const bool is_whole =
          place.is_inside && band.contains(place.corner_pixel) && band.contains(place.corner_pixel + reach);
      for (const Run& run : is_whole ? merged_ : by_tap_) {
        if (window_.reads(place, *run.tap) && band.contains(place.corner_pixel + run.tap->pixels)) {
          add_row(row + run.column, images + (corner + run.offset), run.length);
        }
      }
    }
  }

 private:
  // Floats that are contiguous both in a patch and in the image.
  struct Run {
    const Window::Tap* tap;
    Index offset;  // from the window's corner in the image
    Index column;
    Index length;
  };

  const Window& window_;
  Index channels_;
  std::vector<Run> by_tap_;
  std::vector<Run> merged_;
};

// Of one group's product.
Sizes sizes_of(const Convolution& conv) {
  return {conv.window.output_pixels(), conv.outputs / conv.groups, conv.kernel.shape[0] * conv.kernel.shape[1]};
}

ConstMatrix read_patches(const Convolution& conv, Index group, Range pixels, Range columns, float* scratch) {
  const Matrix block{scratch, padded_stride(columns.size())};
  Patches(conv, group, columns).read(conv.x.data, pixels, block);
  return block;
}

// Whether the image is its own matrix of patches.
bool is_pointwise(const Convolution& conv) {
  const bool keeps_size = std::equal(conv.x.shape.begin(), conv.x.shape.end() - 1, conv.output_shape.begin());
  return conv.groups == 1 && conv.window.tap_count() == 1 && keeps_size && conv.window.strides() == Point{1, 1, 1} &&
         conv.window.padding_before() == Point{};
}

// Runs `task(group, rows, team)` on all rows of each group's product. One group has all threads. Several groups share
// one set of tasks, which each have one thread.
template <class Task>
void for_each_group(const Threads& threads, const Convolution& conv, Index rows, const Task& task) {
  if (conv.groups == 1) {
    task(0, Range{0, rows}, threads);
    return;
  }
  const Threads team = threads.for_work(sizes_of(conv).multiplications() * static_cast<double>(conv.groups));
  const Threads alone = threads.for_work(0);
  // A task takes neighbouring groups, which share cache lines, for rows that stay in the cache from one to the next.
  constexpr Index kFloatsAtOnce = Index{64} * 1024;
  const Index runs = std::min(team.count(), conv.groups);
  const Index cached_parts = ceil_div(rows * conv.inputs, runs * kFloatsAtOnce);
  const Index parts = std::min(std::max(team.parts_for(runs), cached_parts), ceil_div(rows, kTileRows));
  team.for_each(parts * runs, [&](Index index) {
    const Range own_rows = Range{0, rows}.part(index / runs, parts, kTileRows);
    const Range groups = Range{0, conv.groups}.part(index % runs, runs);
    for (Index group = groups.begin; group < groups.end; ++group) task(group, own_rows, alone);
  });
}

}  // namespace

void convolve(const Threads& threads, const Convolution& conv, float* y) {
  const Sizes sizes = sizes_of(conv);
  if (is_pointwise(conv)) {
    product(threads, sizes, blocks_of({conv.x.data, conv.inputs}), {conv.kernel.data, conv.outputs}, {y, conv.outputs});
    return;
  }
  for_each_group(threads, conv, sizes.rows, [&](Index group, Range own, const Threads& team) {
    const auto patches = [&](Range pixels, Range columns, float* scratch) {
      return read_patches(conv, group, own.block(own.begin + pixels.begin, pixels.size()), columns, scratch);
    };
    const Index first = group * sizes.columns;
    product(team, {own.size(), sizes.columns, sizes.depth}, patches, {conv.kernel.data + first, conv.outputs},
            Matrix{y, conv.outputs}.from(own.begin, first));
  });
}

void kernel_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_kernel) {
  const Sizes sizes = sizes_of(conv);
  const Matrix result{d_kernel, conv.outputs};
  for_each_group(threads, conv, sizes.depth, [&](Index group, Range own, const Threads& team) {
    const auto transposed_patches = [&](Range columns, Range pixels, float* scratch) {
      return read_patches(conv, group, pixels, own.block(own.begin + columns.begin, columns.size()), scratch)
          .transposed();
    };
    const Index first = group * sizes.columns;
    product(team, {own.size(), sizes.columns, sizes.rows}, transposed_patches, {d_y + first, conv.outputs},
            result.from(own.begin, first));
  });
}

void input_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_x) {
  if (is_pointwise(conv)) {
    const ConstMatrix kernel{conv.kernel.data, conv.outputs};
    product(threads, {conv.window.output_pixels(), conv.inputs, conv.outputs}, blocks_of({d_y, conv.outputs}),
            kernel.transposed(), {d_x, conv.inputs});
    return;
  }
  constexpr Index kBlockPixels = 16 * kTileRows;
  constexpr Index kKernelFloats = Index{64} * 1024;  // in one packed block
  const Sizes sizes = sizes_of(conv);
  const Range patch{0, sizes.depth};
  const Index block_columns =
      even_block(patch.size(), std::clamp<Index>(kKernelFloats / sizes.columns, 1, 512), kPanelWidth);

  const Threads team = threads.for_work(sizes.multiplications() * static_cast<double>(conv.groups));
  conv.window.for_each_band(team, [&](Range band, Range outputs) {
    const Scratch kernel_storage(packed_size(sizes.columns, block_columns));
    const Scratch block_storage(kBlockPixels * padded_stride(block_columns));
    const Matrix block{block_storage.data(), padded_stride(block_columns)};
    zero_row(d_x + band.begin * conv.inputs, band.size() * conv.inputs);

    for (Index group = 0; group < conv.groups; ++group) {
      const ConstMatrix kernel{conv.kernel.data + group * sizes.columns, conv.outputs};
      const ConstMatrix gradient{d_y + group * sizes.columns, conv.outputs};
      for (Index column = 0; column < patch.end; column += block_columns) {
        const Range columns = patch.block(column, block_columns);
        const Patches patches(conv, group, columns);
        const Panels panels =
            pack(kernel.from(column).transposed(), sizes.columns, columns.size(), kernel_storage.data());
        for (Index pixel = outputs.begin; pixel < outputs.end; pixel += kBlockPixels) {
          const Range pixels = outputs.block(pixel, kBlockPixels);
          multiply({pixels.size(), columns.size(), sizes.columns}, gradient.from(pixel), panels, block,
                   Write::kOverwrite);
          patches.add_back(block, pixels, band, d_x);
        }
      }
    }
  });
}

}  // namespace fusedops::direct

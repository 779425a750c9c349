// A 3x3 convolution and its gradients by Winograd's method.
//
// In Winograd's domain a kernel takes four times its memory, and an image more than twice. So neither is stored whole:
// each task transforms the blocks that it needs, in its own cache, even if another task does the same.
#include <atomic>

#include "convolution.h"
#include "winograd_outliers.h"
#include "winograd_tiles.h"

namespace fusedops::winograd {
namespace {

// Blocks of channels and of tiles. Larger ones repeat fewer transforms. On Intel's servers, which have AVX-512, that
// pays only while a block stays in the second-level cache. AMD's third-level cache is fast enough for twice the size.
constexpr Index kBlockScale = kLanes == 16 ? 1 : 2;
constexpr Index kBlockOutputs = 64 * kBlockScale;
constexpr Index kBlockInputs = 32 * kBlockScale;
constexpr Index kBlockTiles = 66;
constexpr Index kFewInputs = 64;
constexpr Index kFewTiles = 18;
constexpr Index kGradientInputs = 64;
constexpr Index kGradientTiles = 32 * kBlockScale;
static_assert(std::max({kBlockOutputs, kBlockInputs, kFewInputs, kGradientInputs}) <= kMostChannels);

void transform_kernel(const Taps& taps, Range inputs, Range outputs, const Planes& planes) {
  // A vector's worth of rows at a time is laid out plainly first, since the taps may be transposed views.
  const Index width = round_up(outputs.size(), kLanes);
  const Index tap_stride = padded_stride(kLanes * width);
  const Scratch plain(kTaps * tap_stride);
  for (Index first = inputs.begin; first < inputs.end; first += kLanes) {
    const Index rows = inputs.block(first, kLanes).size();
    for (Index tap = 0; tap < kTaps; ++tap) {
      copy_padded(taps[tap].from(first, outputs.begin), {plain.data() + tap * tap_stride, width}, rows, outputs.size());
    }
    for (Index row = 0; row < rows; ++row) {
      for (Index at = 0; at < width; at += kLanes) {
        const float* first_tap = plain.data() + row * width + at;
        transform_square<FromKernel>([&](int tap) { return load(first_tap + tap * tap_stride); },
                                     planes.writer(first - inputs.begin + row, at));
      }
    }
  }
}

// Some outputs of some tiles.
bool correlate_share(const Images<const float>& x, const Taps& taps, const Images<float>& y, const Tiling& tiling,
                     Range share, Range outputs) {
  // With few inputs, the transformed kernel stays in the cache and serves all tiles. Otherwise it is transformed again
  // for each block of tiles, and the blocks are large so that this happens seldom.
  const bool keeps_kernel = x.channels <= kFewInputs;
  const Index block_inputs = keeps_kernel ? x.channels : even_block(x.channels, kBlockInputs, kLanes);
  const Index block_tiles = even_block(share.size(), keeps_kernel ? kFewTiles : kBlockTiles);
  const Planes kernel(block_inputs, outputs.size());
  const Planes image(block_tiles, block_inputs);
  const Planes sums(block_tiles, outputs.size());

  for (Index tile = share.begin; tile < share.end; tile += block_tiles) {
    const Range tiles = share.block(tile, block_tiles);
    for (Index input = 0; input < x.channels; input += block_inputs) {
      const Range inputs = Range{0, x.channels}.block(input, block_inputs);
      if (!keeps_kernel || tile == share.begin) transform_kernel(taps, inputs, outputs, kernel);
      read_tiles<FromInputs>(x, tiling, tiles, inputs, image);
      for (Index point = 0; point < kPoints; ++point) {
        multiply({tiles.size(), outputs.size(), inputs.size()}, image[point], kernel.panels(point), sums[point],
                 overwrite_if(input == 0));
      }
    }
    if (!write_tiles(sums, tiling, tiles, outputs, y)) return false;
  }
  return true;
}

Threads team_for(const Threads& threads, const Tiling& tiling, Index inputs, Index outputs) {
  return threads.for_work(Sizes{tiling.count(), outputs, inputs}.multiplications() * kPoints);
}

bool correlate(const Threads& threads, const Images<const float>& x, const Taps& taps, const Images<float>& y,
               const Tiling& tiling) {
  const Threads team = team_for(threads, tiling, x.channels, y.channels);
  const Index block_outputs = even_block(y.channels, kBlockOutputs, kLanes);
  const Index blocks = ceil_div(y.channels, block_outputs);
  const Index parts = std::min(team.parts_for(blocks), tiling.count());
  std::atomic<bool> is_finite{true};
  team.for_each(blocks * parts, [&](Index task) {
    const Range share = Range{0, tiling.count()}.part(task / blocks, parts);
    const Range outputs = Range{0, y.channels}.block(task % blocks * block_outputs, block_outputs);
    if (!correlate_share(x, taps, y, tiling, share, outputs)) is_finite = false;
  });
  if (is_finite) repair_tiles(threads, x, taps, y, tiling);
  return is_finite;
}

// One block of the kernel's gradient, summed over some tiles. `d_kernel` has the whole kernel's shape.
bool kernel_gradient_share(const Images<const float>& x, const Images<const float>& d_y, const Tiling& tiling,
                           Range share, Range inputs, Range outputs, float* d_kernel) {
  const Index block_tiles = even_block(share.size(), kGradientTiles);
  const Planes image(block_tiles, inputs.size());
  const Planes gradient(block_tiles, outputs.size());
  const Planes sums(inputs.size(), outputs.size());
  for (Index tile = share.begin; tile < share.end; tile += block_tiles) {
    const Range tiles = share.block(tile, block_tiles);
    read_tiles<FromInputs>(x, tiling, tiles, inputs, image);
    read_tiles<FromOutputs>(d_y, tiling, tiles, outputs, gradient);
    for (Index point = 0; point < kPoints; ++point) {
      multiply({inputs.size(), outputs.size(), tiles.size()}, image[point].transposed(), gradient.panels(point),
               sums[point], overwrite_if(tile == share.begin));
    }
  }

  FiniteCheck finite;
  const Index tap_stride = x.channels * d_y.channels;
  for (Index input = inputs.begin; input < inputs.end; ++input) {
    for (Index at = 0; at < outputs.size(); at += kLanes) {
      const Index left = outputs.size() - at;
      const Integers is_real = first_lanes(left);
      float* first_tap = d_kernel + input * d_y.channels + outputs.begin + at;
      transform_square<ToKernel>(sums.reader(input - inputs.begin, at), [&](int tap, Vector value) {
        finite.add(is_real ? value : Vector{});
        store(first_tap + tap * tap_stride, value, left);
      });
    }
  }
  return finite.holds();
}

Taps taps_of(const Convolution& conv) {
  Taps taps;
  for (Index tap = 0; tap < kTaps; ++tap)
    taps[tap] = ConstMatrix{conv.kernel.data, conv.outputs}.from(tap * conv.inputs);
  return taps;
}

Images<const float> padded_input(const Convolution& conv) {
  const Point& before = conv.window.padding_before();
  return {conv.x.data, conv.x.shape, before[0], before[1]};
}

}  // namespace

bool convolve(const Threads& threads, const Convolution& conv, float* y) {
  return correlate(threads, padded_input(conv), taps_of(conv), {y, conv.output_shape}, Tiling(conv.output_shape));
}

bool input_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_x) {
  // It is a convolution too, with the window mirrored and the inputs and outputs exchanged.
  Taps taps = taps_of(conv);
  std::reverse(taps.begin(), taps.end());
  for (ConstMatrix& tap : taps) tap = tap.transposed();
  const Point& before = conv.window.padding_before();
  const Images<const float> gradient(d_y, conv.output_shape, 2 - before[0], 2 - before[1]);
  return correlate(threads, gradient, taps, {d_x, conv.x.shape}, Tiling(conv.x.shape));
}

bool kernel_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_kernel) {
  const Tiling tiling(conv.output_shape);
  if (spoils_kernel_gradient(threads, padded_input(conv), {d_y, conv.output_shape}, tiling)) return false;

  const Threads team = team_for(threads, tiling, conv.inputs, conv.outputs);
  const Index block_inputs = even_block(conv.inputs, kGradientInputs, kLanes);
  const Index block_outputs = even_block(conv.outputs, kBlockOutputs, kLanes);
  const Index across = ceil_div(conv.outputs, block_outputs);
  const Index blocks = ceil_div(conv.inputs, block_inputs) * across;
  const Index parts = blocks >= team.count() ? 1 : std::min(team.parts_for(blocks), tiling.count());

  // With several parts of the tiles, each sums into a copy of its own.
  const Index size = kTaps * conv.inputs * conv.outputs;
  const Scratch copies(parts > 1 ? parts * size : 0);
  const Matrix targets{parts > 1 ? copies.data() : d_kernel, size};
  std::atomic<bool> is_finite{true};
  team.for_each(blocks * parts, [&](Index task) {
    const Index part = task / blocks;
    const Index block = task % blocks;
    const Range share = Range{0, tiling.count()}.part(part, parts);
    const Range inputs = Range{0, conv.inputs}.block(block / across * block_inputs, block_inputs);
    const Range outputs = Range{0, conv.outputs}.block(block % across * block_outputs, block_outputs);
    if (!kernel_gradient_share(padded_input(conv), {d_y, conv.output_shape}, tiling, share, inputs, outputs,
                               targets.row(part))) {
      is_finite = false;
    }
  });
  if (parts > 1) sum_rows(team, targets, d_kernel, parts, size);
  return is_finite;
}

}  // namespace fusedops::winograd

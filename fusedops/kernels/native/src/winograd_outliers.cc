#include "winograd_outliers.h"

#include <mutex>

#include "product.h"

namespace fusedops::winograd {
namespace {

// How many times larger than a result's own terms the others in its tile may be. Ordinary data stays far below.
constexpr float kLargestRatio = 64;

constexpr Index kWindowSide = 3;

struct Pixel {
  Index image, row, column;
};

// The largest absolute value among each pixel's channels.
class Magnitudes {
 public:
  Magnitudes(const Threads& threads, const Images<const float>& images, Index batch)
      : storage_(batch * images.height * images.width),
        pixels_(storage_.data(), {batch, images.height, images.width, 1, 1}, images.top, images.left) {
    const Index count = batch * images.height * images.width;
    threads.for_pass(count * images.channels).for_parts(count, [&](Range part) {
      for (Index pixel = part.begin; pixel < part.end; ++pixel) {
        storage_.data()[pixel] = largest(images.data + pixel * images.channels, images.channels);
      }
    });
  }

  // Those of a square from a tile's corner, row by row.
  template <int kSide>
  auto square(const Tiling& tiling, Index tile) const {
    static constexpr float kPadding = 0;
    const auto found = pixels_.pixels<kSide>(tiling, tile, 0, &kPadding);
    std::array<float, std::size_t{kSide} * kSide> values;
    std::transform(found.begin(), found.end(), values.begin(), [](const float* value) { return *value; });
    return values;
  }

 private:
  static FUSEDOPS_INLINE float largest(const float* values, Index count) {
    Vector found{};
    for (Index at = 0; at < count; at += kLanes) {
      const Vector next = load(values + at, count - at);
      found = max(max(next, -next), found);
    }
    return max_of_lanes(found);
  }

  Scratch storage_;
  Images<const float> pixels_;
};

template <std::size_t kSize>
float largest_of(const std::array<float, kSize>& values) {
  float found = 0;
  for (const float value : values) found = std::max(found, value);
  return found;
}

// Where in a tile's inputs that tap of that output lies.
constexpr Index input_of(Index output, Index tap) {
  return (output / kTileSide + tap / kWindowSide) * kInputSide + output % kTileSide + tap % kWindowSide;
}

template <class T>
bool contains(const Images<T>& images, const Pixel& pixel) {
  return Range{0, images.height}.contains(pixel.row) && Range{0, images.width}.contains(pixel.column);
}

template <class T>
Index number_of(const Images<T>& images, const Pixel& pixel) {
  return (pixel.image * images.height + pixel.row) * images.width + pixel.column;
}

// Writes zeros where a window holds only zeros. If another window is far smaller than the tile, adds the tile's other
// outputs to `spoiled`.
void examine_tile(const Magnitudes& magnitudes, const Tiling& tiling, Index tile, const Images<float>& y,
                  std::vector<Pixel>& spoiled) {
  const auto inputs = magnitudes.square<kInputSide>(tiling, tile);
  const float least = largest_of(inputs) / kLargestRatio;
  if (std::all_of(inputs.begin(), inputs.end(), [&](float input) { return input >= least; })) return;

  const Pixel corner{tile / (tiling.down * tiling.across), tile / tiling.across % tiling.down * kTileSide,
                     tile % tiling.across * kTileSide};
  const std::size_t before = spoiled.size();
  bool is_spoiled = false;
  for (Index output = 0; output < kTileSide * kTileSide; ++output) {
    const Pixel pixel{corner.image, corner.row + output / kTileSide, corner.column + output % kTileSide};
    if (!contains(y, pixel)) continue;
    float window = 0;
    for (Index tap = 0; tap < kTaps; ++tap) window = std::max(window, inputs[input_of(output, tap)]);
    if (window == 0) {
      zero_row(y.data + number_of(y, pixel) * y.channels, y.channels);
    } else {
      spoiled.push_back(pixel);
      is_spoiled |= window < least;
    }
  }
  if (!is_spoiled) spoiled.resize(before);
}

// Writes the part `depth` of an output's patch, which has all channels of one tap after another.
void copy_patch(const Images<const float>& x, const Pixel& output, Range depth, float* patch) {
  for (Index at = depth.begin; at < depth.end;) {
    const Index tap = at / x.channels;
    const Index channel = at % x.channels;
    const Index count = std::min(x.channels - channel, depth.end - at);
    const Pixel input{output.image, output.row + tap / kWindowSide - x.top, output.column + tap % kWindowSide - x.left};
    if (contains(x, input)) {
      copy_row(x.data + number_of(x, input) * x.channels + channel, patch + (at - depth.begin), count);
    } else {
      zero_row(patch + (at - depth.begin), count);
    }
    at += count;
  }
}

// Computes these outputs directly, as one product of their patches and the kernel.
void recompute(const Threads& threads, const Images<const float>& x, const Taps& taps, const Images<float>& y,
               const std::vector<Pixel>& outputs) {
  const Index width = round_up(y.channels, kLanes);
  const Scratch storage(kTaps * x.channels * width);
  const Matrix kernel{storage.data(), width};
  for (Index tap = 0; tap < kTaps; ++tap) copy_padded(taps[tap], kernel.from(tap * x.channels), x.channels, y.channels);

  const Blocks patches = [&](Range rows, Range depth, float* scratch) -> ConstMatrix {
    const Matrix block{scratch, padded_stride(depth.size())};
    for (Index row = rows.begin; row < rows.end; ++row) copy_patch(x, outputs[row], depth, block.row(row - rows.begin));
    return block;
  };
  std::vector<Index> numbers(outputs.size());
  std::transform(outputs.begin(), outputs.end(), numbers.begin(), [&](const Pixel& at) { return number_of(y, at); });
  const Sizes sizes{static_cast<Index>(outputs.size()), y.channels, kTaps * x.channels};
  product(threads, sizes, patches, kernel, {y.data, y.channels, 1, numbers.data()});
}

double squared(double value) { return value * value; }

}  // namespace

void repair_tiles(const Threads& threads, const Images<const float>& x, const Taps& taps, const Images<float>& y,
                  const Tiling& tiling) {
  const Magnitudes magnitudes(threads, x, tiling.batch);
  std::vector<Pixel> spoiled;
  std::mutex mutex;
  threads.for_pass(tiling.count() * kPoints * kTaps).for_parts(tiling.count(), [&](Range tiles) {
    std::vector<Pixel> found;
    for (Index tile = tiles.begin; tile < tiles.end; ++tile) examine_tile(magnitudes, tiling, tile, y, found);
    const std::scoped_lock lock(mutex);
    spoiled.insert(spoiled.end(), found.begin(), found.end());
  });
  if (!spoiled.empty()) recompute(threads, x, taps, y, spoiled);
}

bool spoils_kernel_gradient(const Threads& threads, const Images<const float>& x, const Images<const float>& d_y,
                            const Tiling& tiling) {
  const Magnitudes of_x(threads, x, tiling.batch);
  const Magnitudes of_d_y(threads, d_y, tiling.batch);

  // Rounding errors add up as squares.
  double mixed = 0;
  std::array<double, kTaps> own{};
  for (Index tile = 0; tile < tiling.count(); ++tile) {
    const auto inputs = of_x.square<kInputSide>(tiling, tile);
    const auto outputs = of_d_y.square<kTileSide>(tiling, tile);
    mixed += squared(double{largest_of(inputs)} * largest_of(outputs));
    FUSEDOPS_UNROLL
    for (Index output = 0; output < kTileSide * kTileSide; ++output) {
      FUSEDOPS_UNROLL
      for (Index tap = 0; tap < kTaps; ++tap) {
        own[tap] += squared(double{inputs[input_of(output, tap)]} * outputs[output]);
      }
    }
  }
  return mixed > squared(kLargestRatio) * *std::min_element(own.begin(), own.end());
}

}  // namespace fusedops::winograd

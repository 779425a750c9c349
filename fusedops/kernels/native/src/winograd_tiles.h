// Moves tiles of images into and out of Winograd's domain, where a convolution is one product for each of 36 points.
#pragma once

#include <vector>

#include "multiply.h"
#include "scratch.h"
#include "winograd_transforms.h"

namespace fusedops::winograd {

constexpr Index kTaps = 9;

// A matrix of `[inputs, outputs]` for each tap.
using Taps = std::array<ConstMatrix, kTaps>;

// A matrix for each point.
class Planes {
 public:
  Planes(Index rows, Index columns)
      : row_stride_(round_up(columns, kLanes)),
        plane_stride_(padded_stride(rows * row_stride_)),
        storage_(kPoints * plane_stride_) {}

  Matrix operator[](Index point) const { return {storage_.data() + point * plane_stride_, row_stride_}; }
  Panels panels(Index point) const { return {(*this)[point].data, row_stride_}; }

  // For `transform_square`: these read and write one vector of every plane.
  auto reader(Index row, Index column) const {
    return [first = (*this)[0].row(row) + column, stride = plane_stride_](int point) {
      return load(first + point * stride);
    };
  }
  auto writer(Index row, Index column) const {
    return [first = (*this)[0].row(row) + column, stride = plane_stride_](int point, Vector value) {
      store(first + point * stride, value);
    };
  }

 private:
  Index row_stride_;
  Index plane_stride_;
  Scratch storage_;
};

// How the outputs are cut into tiles, which are numbered through the whole batch.
struct Tiling {
  Index batch, down, across;

  explicit Tiling(const std::vector<Index>& output_shape)
      : batch(output_shape[0]),
        down(ceil_div(output_shape[1], kTileSide)),
        across(ceil_div(output_shape[2], kTileSide)) {}

  Index count() const { return batch * down * across; }
};

// Channels-last images, with the padding above and to the left of their first tile.
template <class T>
struct Images {
  T* data;
  Index height, width, channels;
  Index top, left;

  Images(T* data, const std::vector<Index>& shape, Index top = 0, Index left = 0)
      : data(data), height(shape[1]), width(shape[2]), channels(shape[4]), top(top), left(left) {}

  // A square from a tile's corner, starting at `channel`. Pixels outside the image are `outside`.
  template <int kSide>
  FUSEDOPS_INLINE auto pixels(const Tiling& tiling, Index tile, Index channel, T* outside) const {
    const Index image = tile / (tiling.down * tiling.across);
    const Index first_row = tile / tiling.across % tiling.down * kTileSide - top;
    const Index first_column = tile % tiling.across * kTileSide - left;
    std::array<T*, std::size_t{kSide} * kSide> found;
    FUSEDOPS_UNROLL
    for (int i = 0; i < kSide; ++i) {
      FUSEDOPS_UNROLL
      for (int j = 0; j < kSide; ++j) {
        const Index row = first_row + i;
        const Index column = first_column + j;
        const bool is_inside = Range{0, height}.contains(row) && Range{0, width}.contains(column);
        found[i * kSide + j] =
            is_inside ? data + ((image * height + row) * width + column) * channels + channel : outside;
      }
    }
    return found;
  }
};

// The most channels that the functions below take at once.
constexpr Index kMostChannels = 128;

// Gives `planes` a row for each tile and a column for each channel.
template <class Transform>
void read_tiles(const Images<const float>& images, const Tiling& tiling, Range tiles, Range channels,
                const Planes& planes) {
  alignas(64) static constexpr std::array<float, kMostChannels> kZeros{};
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    const auto pixels = images.pixels<Transform::kFrom>(tiling, tile, channels.begin, kZeros.data());
    for (Index at = 0; at < channels.size(); at += kLanes) {
      const auto put = planes.writer(tile - tiles.begin, at);
      if (const Index left = channels.size() - at; left >= kLanes) {
        transform_square<Transform>([&](int pixel) { return load(pixels[pixel] + at); }, put);
      } else {
        transform_square<Transform>([&](int pixel) { return load_part(pixels[pixel] + at, left); }, put);
      }
    }
  }
}

// Notices a NaN or an infinity among many values.
class FiniteCheck {
 public:
  FUSEDOPS_INLINE void add(Vector value) { zeros_ += value * 0.0F; }
  bool holds() const { return sum_of_lanes(zeros_) == 0; }

 private:
  Vector zeros_{};
};

// The way back. Returns whether all that it wrote is finite.
inline bool write_tiles(const Planes& planes, const Tiling& tiling, Range tiles, Range channels,
                        const Images<float>& images) {
  alignas(64) std::array<float, kMostChannels> discarded;
  FiniteCheck finite;
  for (Index tile = tiles.begin; tile < tiles.end; ++tile) {
    const auto pixels = images.pixels<kTileSide>(tiling, tile, channels.begin, discarded.data());
    for (Index at = 0; at < channels.size(); at += kLanes) {
      const Index left = channels.size() - at;
      const Integers is_real = first_lanes(left);
      transform_square<ToOutputs>(planes.reader(tile - tiles.begin, at), [&](int pixel, Vector value) {
        finite.add(is_real ? value : Vector{});
        store(pixels[pixel] + at, value, left);
      });
    }
  }
  return finite.holds();
}

}  // namespace fusedops::winograd

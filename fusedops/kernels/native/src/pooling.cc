// Max pooling of channels-last images. Of equal values the first gets the gradient, and a NaN wins, as in PyTorch.
#include "call.h"
#include "matrix.h"
#include "window.h"

namespace fusedops {
namespace {

// Which tap won is kept in a byte.
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

Window describe(const Call& call, const Shape& input, const Shape& output) {
  require(input.back() == output.back(), "the input and the output must have the same channels");
  return {call, three_axes(input), three_axes(output)};
}

Threads team_for(const Call& call, const Window& window, Index channels) {
  return call.threads().for_pass(window.output_pixels() * window.tap_count() * channels / 4);
}

void max_pool(Call& call) {
  const Array<const float> x = call.input(any_images(call));
  const Array<float> y = call.output(any_images(call));
  const Index channels = x.shape.back();
  const Window window = describe(call, x.shape, y.shape);
  const Index stride = round_up(channels, 16);
  std::byte* winners = call.output<std::byte>({window.output_pixels(), stride}).data;
  require(window.tap_count() <= 256, "a window may have at most 256 taps");

  team_for(call, window, channels).for_parts(window.output_pixels(), [&](Range outputs) {
    window.for_each_window(outputs, kEveryPixel, [&](Index pixel, const Window::Read* reads, Index count) {
      for (Index channel = 0; channel < channels; channel += kLanes) {
        const Index left = channels - channel;
        Vector best = broadcast(-kInfinity);
        Integers winner = Integers{} + static_cast<std::int32_t>(count > 0 ? reads[0].tap : 0);
        for (Index index = 0; index < count; ++index) {
          const Vector value = load(x.data + reads[index].pixel * channels + channel, left);
          const Integers wins = (value > best) | ~(value <= kInfinity);
          best = wins ? value : best;
          winner = wins ? static_cast<std::int32_t>(reads[index].tap) : winner;
        }
        store(y.data + pixel * channels + channel, best, left);
        const Bytes bytes = __builtin_convertvector(winner, Bytes);
        std::memcpy(winners + pixel * stride + channel, &bytes, sizeof(bytes));
      }
    });
  });
}

void max_pool_gradient(Call& call) {
  const Array<const float> d_y = call.input(any_images(call));
  const Array<float> d_x = call.output(any_images(call));
  const Index channels = d_y.shape.back();
  const Window window = describe(call, d_x.shape, d_y.shape);
  const Index stride = round_up(channels, 16);
  const std::byte* winners = call.input<std::byte>({window.output_pixels(), stride}).data;

  window.for_each_band(team_for(call, window, channels), [&](Range band, Range outputs) {
    Index zeroed = band.begin;  // just ahead of the windows, so that they find the zeros in the cache
    const auto zero_up_to = [&](Index end) {
      zero_row(d_x.data + zeroed * channels, (end - zeroed) * channels);
      zeroed = std::max(zeroed, end);
    };
    window.for_each_window(outputs, band, [&](Index pixel, const Window::Read* reads, Index count) {
      if (count > 0) zero_up_to(reads[count - 1].pixel + 1);
      for (Index channel = 0; channel < channels; channel += kLanes) {
        const Index left = channels - channel;
        const Vector gradient = load(d_y.data + pixel * channels + channel, left);
        Bytes bytes;
        std::memcpy(&bytes, winners + pixel * stride + channel, sizeof(bytes));
        const Integers winner = __builtin_convertvector(bytes, Integers);
        for (Index index = 0; index < count; ++index) {
          float* sum = d_x.data + reads[index].pixel * channels + channel;
          const Integers won = winner == static_cast<std::int32_t>(reads[index].tap);
          store(sum, load(sum, left) + (won ? gradient : Vector{}), left);
        }
      }
    });
    zero_up_to(band.end);
  });
}

}  // namespace

FUSEDOPS_KERNEL(max_pool)
FUSEDOPS_KERNEL(max_pool_gradient)

}  // namespace fusedops

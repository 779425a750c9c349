// Batch norm of `[rows, channels]`. The forward pass only finds the statistics: XLA applies them, in one loop with the
// activation or the residual sum that follows.
#include "call.h"
#include "matrix.h"
#include "scratch.h"

namespace fusedops {
namespace {

using Pair = std::array<Vector, 2>;

// For each channel, two sums over the rows of `terms(row, channel, channels left)`, which reads `arrays`.
template <class Arrays, class Terms>
std::vector<double> sum_terms(const Threads& threads, Index rows, Index channels, Arrays arrays, const Terms& terms) {
  // Short sums in single precision, of rows that fit the first-level cache, are added up in double precision.
  const Index block_rows = std::clamp<Index>(2048 / channels, 8, 64);
  const Index stride = round_up(channels, kLanes);
  const Threads team = threads.for_pass(rows * channels);
  std::vector<std::vector<double>> parts(team.count());
  team.for_each(team.count(), [&](Index part) {
    const Range own = Range{0, rows}.part(part, team.count());
    std::vector<double> totals(2 * stride);
    for (Index first = own.begin; first < own.end; first += block_rows) {
      const Range block = own.block(first, block_rows);
      // The processor does not foresee this order of reads, so the next block is asked for on the way.
      Index ahead = block.end * channels;
      for (Index channel = 0; channel < channels; channel += kLanes) {
        Pair sums{};
        for (Index row = block.begin; row < block.end; ++row) {
          for (const float* array : arrays) __builtin_prefetch(array + ahead);
          ahead += kLanes;
          const Pair pair = terms(row, channel, channels - channel);
          sums[0] += pair[0];
          sums[1] += pair[1];
        }
        const auto floats = bit_cast<std::array<float, 2 * kLanes>>(sums);
        for (Index lane = 0; lane < kLanes; ++lane) totals[channel + lane] += floats[lane];
        for (Index lane = 0; lane < kLanes; ++lane) totals[stride + channel + lane] += floats[kLanes + lane];
      }
    }
    parts[part] = std::move(totals);
  });

  std::vector<double> totals(2 * channels);
  for (const std::vector<double>& part : parts) {
    for (Index channel = 0; channel < channels; ++channel) {
      totals[channel] += part[channel];
      totals[channels + channel] += part[stride + channel];
    }
  }
  return totals;
}

// A float32 mean near 1e4 is off by 1e-3, so the mean comes in two parts: a rough one, and the mean of what is left.
void batch_statistics(Call& call) {
  const Array<const float> x = call.input({kAny, kAny});
  const Index rows = x.shape[0];
  const Index channels = x.shape[1];
  float* rough = call.output({channels}).data;
  float* rest = call.output({channels}).data;
  float* variance = call.output({channels}).data;

  const auto measure = [&] {
    const std::vector<double> sums =
        sum_terms(call.threads(), rows, channels, std::array{x.data}, [&](Index row, Index channel, Index left) {
          const Vector centered = load(x.data + row * channels + channel, left) - load(rough + channel, left);
          return Pair{centered, centered * centered};
        });
    bool is_accurate = true;
    for (Index channel = 0; channel < channels; ++channel) {
      const double mean = sums[channel] / static_cast<double>(rows);
      const double spread = sums[channels + channel] / static_cast<double>(rows) - mean * mean;
      rest[channel] = static_cast<float>(mean);
      variance[channel] = static_cast<float>(spread < 0 ? 0 : spread);
      is_accurate &= mean * mean <= spread;
    }
    return is_accurate;
  };

  // A sample of the rows nearly always gives a rough mean within a standard deviation. Then one pass is enough.
  const Index samples = std::min<Index>(rows, 61);
  zero_row(rough, channels);
  for (Index sample = 0; sample < samples; ++sample)
    add_row(x.data + sample * rows / samples * channels, rough, channels);
  scale_row(rough, 1 / static_cast<float>(samples), channels);
  if (measure()) return;
  add_row(rest, rough, channels);
  measure();
}

// For `y = (x - rough - rest) * inverse_deviation * scale + bias`. Stored statistics do not depend on `x`.
void batch_norm_gradients(Call& call) {
  const Array<const float> x = call.input({kAny, kAny});
  const Index rows = x.shape[0];
  const Index channels = x.shape[1];
  const float* rough = call.input({channels}).data;
  const float* rest = call.input({channels}).data;
  const float* inverse_deviation = call.input({channels}).data;
  const float* scale = call.input({channels}).data;
  const float* d_y = call.input(x.shape).data;
  float* d_x = call.optional_output(x.shape);
  float* d_scale = call.output({channels}).data;
  float* d_bias = call.output({channels}).data;
  const float share = call.integer("from_batch") != 0 ? 1 / static_cast<float>(rows) : 0;

  const auto normalized = [=](Index row, Index channel, Index left) {
    const Vector centered = load(x.data + row * channels + channel, left) - load(rough + channel, left);
    return (centered - load(rest + channel, left)) * load(inverse_deviation + channel, left);
  };
  const std::vector<double> sums =
      sum_terms(call.threads(), rows, channels, std::array{x.data, d_y}, [&](Index row, Index channel, Index left) {
        const Vector gradient = load(d_y + row * channels + channel, left);
        return Pair{gradient, gradient * normalized(row, channel, left)};
      });
  std::copy_n(sums.begin(), channels, d_bias);
  std::copy_n(sums.begin() + channels, channels, d_scale);
  if (d_x == nullptr) return;

  call.threads().for_pass(rows * channels).for_parts(rows, [&](Range own) {
    for (Index row = own.begin; row < own.end; ++row) {
      for (Index channel = 0; channel < channels; channel += kLanes) {
        const Index left = channels - channel;
        Vector gradient = load(d_y + row * channels + channel, left);
        if (share != 0) {
          gradient -=
              share * (load(d_bias + channel, left) + load(d_scale + channel, left) * normalized(row, channel, left));
        }
        const Vector gain = load(scale + channel, left) * load(inverse_deviation + channel, left);
        store(d_x + row * channels + channel, gradient * gain, left);
      }
    }
  });
}

}  // namespace

FUSEDOPS_KERNEL(batch_statistics)
FUSEDOPS_KERNEL(batch_norm_gradients)

}  // namespace fusedops

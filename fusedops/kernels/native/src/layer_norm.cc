// Layer norm and RMS norm of `[rows, features]`. A row is read from memory once, and then found in the cache.
#include <cmath>

#include "call.h"
#include "matrix.h"
#include "scratch.h"

namespace fusedops {
namespace {

// One row of the input, with its statistics.
class Row {
 public:
  Row(const float* x, Index features, float epsilon, bool centers) : x_(x), features_(features), centers_(centers) {
    if (centers) {
      // A float32 mean near 1e4 is off by 1e-3. Subtracting it is exact, so a second pass finds what it missed.
      rough_ = mean([&](Index at) { return load(x + at, features - at); });
      rest_ = mean([&](Index at) { return load(x + at, features - at) - rough_; });
    }
    const float variance = mean([&](Index at) { return centered(at) * centered(at); });
    inverse_deviation_ = 1 / std::sqrt(variance + epsilon);
  }

  bool centers() const { return centers_; }
  float inverse_deviation() const { return inverse_deviation_; }
  FUSEDOPS_INLINE Vector normalized(Index at) const { return centered(at) * inverse_deviation_; }

  // The mean over the row of `term(at)`, which gives the vector that starts at feature `at`.
  template <class Term>
  FUSEDOPS_INLINE float mean(const Term& term) const {
    // Two sums, so that an addition need not wait for the one before.
    Vector even{};
    Vector odd{};
    Index at = 0;
    for (; at + 2 * kLanes <= features_; at += 2 * kLanes) {
      even += term(at);
      odd += term(at + kLanes);
    }
    for (; at < features_; at += kLanes) even += first_lanes(features_ - at) ? term(at) : Vector{};
    return sum_of_lanes(even + odd) / static_cast<float>(features_);
  }

 private:
  FUSEDOPS_INLINE Vector centered(Index at) const { return load(x_ + at, features_ - at) - rough_ - rest_; }

  const float* x_;
  Index features_;
  bool centers_;
  float rough_ = 0;
  float rest_ = 0;
  float inverse_deviation_ = 0;
};

void layer_norm(Call& call) {
  const Array<const float> x = call.input({kAny, kAny});
  const Index rows = x.shape[0];
  const Index features = x.shape[1];
  const float* scale = call.input({features}).data;
  const float* bias = call.input({features}).data;
  float* y = call.output(x.shape).data;
  const float epsilon = call.real("epsilon");
  const bool centers = call.integer("centers") != 0;

  call.threads().for_pass(rows * features).for_parts(rows, [&](Range own) {
    for (Index index = own.begin; index < own.end; ++index) {
      const Row row(x.data + index * features, features, epsilon, centers);
      for (Index at = 0; at < features; at += kLanes) {
        const Index left = features - at;
        store(y + index * features + at, row.normalized(at) * load(scale + at, left) + load(bias + at, left), left);
      }
    }
  });
}

// Writes one row's `d_x`, and adds its share to the gradients of the scale and the bias.
void pull_back(const Row& row, Index features, const float* scale, const float* d_y, float* d_x, float* d_scale,
               float* d_bias) {
  const auto d_normalized = [&](Index at) { return load(d_y + at, features - at) * load(scale + at, features - at); };
  const float through_mean = row.centers() ? row.mean(d_normalized) : 0;
  const float through_variance = row.mean([&](Index at) { return d_normalized(at) * row.normalized(at); });
  for (Index at = 0; at < features; at += kLanes) {
    const Index left = features - at;
    const Vector normalized = row.normalized(at);
    const Vector d_centered = d_normalized(at) - through_mean - through_variance * normalized;
    store(d_x + at, d_centered * row.inverse_deviation(), left);
    store(d_scale + at, load(d_scale + at, left) + load(d_y + at, left) * normalized, left);
  }
  add_row(d_y, d_bias, features);
}

void layer_norm_gradients(Call& call) {
  const Array<const float> x = call.input({kAny, kAny});
  const Index rows = x.shape[0];
  const Index features = x.shape[1];
  const float* scale = call.input({features}).data;
  const float* d_y = call.input(x.shape).data;
  float* d_x = call.output(x.shape).data;
  float* d_scale = call.output({features}).data;
  float* d_bias = call.output({features}).data;
  const float epsilon = call.real("epsilon");
  const bool centers = call.integer("centers") != 0;

  // Each block of rows has sums of its own. That rounds less than one long sum, and no thread waits for another.
  constexpr Index kBlockRows = 64;
  const Index blocks = ceil_div(rows, kBlockRows);
  const Scratch storage(2 * blocks * features);
  const Matrix scale_sums{storage.data(), 2 * features};
  const Matrix bias_sums = scale_sums.from(0, features);
  const Threads threads = call.threads();
  threads.for_pass(rows * features).for_each(blocks, [&](Index block) {
    zero_row(scale_sums.row(block), features);
    zero_row(bias_sums.row(block), features);
    const Range own = Range{0, rows}.block(block * kBlockRows, kBlockRows);
    for (Index start = own.begin * features; start < own.end * features; start += features) {
      const Row row(x.data + start, features, epsilon, centers);
      pull_back(row, features, scale, d_y + start, d_x + start, scale_sums.row(block), bias_sums.row(block));
    }
  });
  sum_rows(threads, scale_sums, d_scale, blocks, features);
  sum_rows(threads, bias_sums, d_bias, blocks, features);
}

}  // namespace

FUSEDOPS_KERNEL(layer_norm)
FUSEDOPS_KERNEL(layer_norm_gradients)

}  // namespace fusedops

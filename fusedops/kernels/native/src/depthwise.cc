// A convolution in which each channel has its own kernel. A vector holds neighbouring channels.
//
// The result and both gradients are sums of products of pixels. A table of pointers says which pixels, so that one loop
// serves all three, with any stride and padding, and keeps its sums in registers.
#include "convolution.h"
#include "multiply.h"
#include "scratch.h"

namespace fusedops::depthwise {
namespace {

constexpr Index kRows = 5;  // with little left over for 9, 25 and 49 taps
constexpr Index kBlockPixels = 8 * kRows;

// For each pixel of one image and each tap, finds the pixel of the other image that it is paired with.
class Pairs {
 public:
  static Pairs of_outputs(const Convolution& conv) {
    return {conv, conv.output_shape, conv.x.data, conv.x.shape, false};
  }
  static Pairs of_inputs(const Convolution& conv, const float* d_y) {
    return {conv, conv.x.shape, d_y, conv.output_shape, true};
  }

  Index pixels() const { return own_[0] * own_[1] * own_[2] * own_[3]; }

  // Fills a table of `[pixels, taps]`. A tap without a pair gets a pixel of zeros.
  void list(Range pixels, const float** table) const {
    const auto taps = static_cast<Index>(offsets_.size());
    Point at{};
    Index image = pixels.begin;
    for (int axis = 2; axis >= 0; --axis) {
      at[axis] = image % own_[axis + 1];
      image /= own_[axis + 1];
    }
    for (Index pixel = 0; pixel < pixels.size(); ++pixel) {
      list_taps(image, at, table + pixel * taps);
      int axis = 2;
      while (axis >= 0 && ++at[axis] == own_[axis + 1]) at[axis--] = 0;
      if (axis < 0) ++image;
    }
  }

 private:
  // Along one axis, a pixel and a tap have a pair if their phases agree. It lies at the sum of their steps.
  struct Positions {
    std::vector<Index> steps;
    std::vector<Index> phases;

    void add(Index step, Index phase) {
      steps.push_back(step);
      phases.push_back(phase);
    }
  };

  Pairs(const Convolution& conv, Shape own, const float* others, Shape other, bool is_transposed)
      : own_(std::move(own)),
        other_(std::move(other)),
        others_(others),
        zeros_(conv.inputs),
        offsets_(conv.window.tap_count()) {
    for (int axis = 0; axis < 3; ++axis) {
      const Index stride = conv.window.strides()[axis];
      const Index before = conv.window.padding_before()[axis];
      for (Index at = 0; at < own_[axis + 1]; ++at) {
        const Index phase = is_transposed ? ((at + before) % stride + stride) % stride : 0;
        pixels_[axis].add(is_transposed ? (at + before - phase) / stride : at * stride - before, phase);
      }
      for (Index tap = 0; tap < conv.window.tap_count(); ++tap) {
        const Index shift = conv.window.taps()[tap].shift[axis];
        taps_[axis].add(is_transposed ? -(shift / stride) : shift, is_transposed ? shift % stride : 0);
        offsets_[tap] = offsets_[tap] * other_[axis + 1] + taps_[axis].steps.back() * conv.inputs;
      }
    }
  }

  void list_taps(Index image, const Point& at, const float** __restrict row) const {
    Point steps{};
    Point phases{};
    Index corner = image;
    for (int axis = 0; axis < 3; ++axis) {
      steps[axis] = pixels_[axis].steps[at[axis]];
      phases[axis] = pixels_[axis].phases[at[axis]];
      corner = corner * other_[axis + 1] + steps[axis];
    }
    corner *= other_[4];
    const float* zeros = zeros_.data();
    const float* others = others_;
    for (std::size_t tap = 0; tap < offsets_.size(); ++tap) {
      // It has no branches, so that the compiler can vectorise it. It is negative if anything is amiss.
      Index slack = 0;
      FUSEDOPS_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const Index position = steps[axis] + taps_[axis].steps[tap];
        slack |= position | (other_[axis + 1] - 1 - position) | -(phases[axis] ^ taps_[axis].phases[tap]);
      }
      const Index offset = (corner + offsets_[tap]) & ~(slack >> 63);
      row[tap] = (slack < 0 ? zeros : others) + offset;
    }
  }

  Shape own_;
  Shape other_;
  const float* others_;
  std::vector<float> zeros_;
  std::vector<Index> offsets_;  // of each tap's pair from the corner, in floats
  std::array<Positions, 3> pixels_;
  std::array<Positions, 3> taps_;
};

// Row `i` of the result is the sum over `j` of `table[i, j] * factors[j]`. All of these are pixels.
struct Sum {
  View<const float* const> table;
  Index terms;
  ConstMatrix factors;
  Matrix result;
  Write write;
};

// `available` floats of each vector exist.
template <int kVectors>
FUSEDOPS_INLINE void sum_tile(const Sum& sum, Range rows, Index channel, Index available) {
  std::array<const float* const*, kRows> pointers;
  FUSEDOPS_UNROLL
  for (Index row = 0; row < kRows; ++row) pointers[row] = sum.table.row(std::min(rows.begin + row, rows.end - 1));

  std::array<std::array<Vector, kVectors>, kRows> sums{};
  const float* factors = sum.factors.data + channel;
  for (Index term = 0; term < sum.terms; ++term, factors += sum.factors.row_stride) {
    FUSEDOPS_UNROLL
    for (Index row = 0; row < kRows; ++row) {
      const float* pixel = pointers[row][term * sum.table.column_stride] + channel;
      FUSEDOPS_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        sums[row][vector] += load(pixel + vector * kLanes, available) * load(factors + vector * kLanes, available);
      }
    }
  }

  FUSEDOPS_UNROLL
  for (Index row = 0; row < kRows; ++row) {
    if (row >= rows.size()) continue;
    FUSEDOPS_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      float* result = sum.result.row(rows.begin + row) + channel + vector * kLanes;
      store(result, sums[row][vector] + (sum.write == Write::kAdd ? load(result, available) : Vector{}), available);
    }
  }
}

void compute(const Sum& sum, Index rows, Index channels) {
  for (Index first = 0; first < rows; first += kRows) {
    const Range tile = Range{0, rows}.block(first, kRows);
    Index channel = 0;
    for (; channel + 2 * kLanes <= channels; channel += 2 * kLanes) sum_tile<2>(sum, tile, channel, kLanes);
    for (; channel < channels; channel += kLanes) sum_tile<1>(sum, tile, channel, channels - channel);
  }
}

// Calls `visit(block, table)` for blocks of `pixels`.
template <class Visit>
void for_blocks(const Convolution& conv, const Pairs& pairs, Range pixels, const Visit& visit) {
  std::vector<const float*> table(kBlockPixels * conv.window.tap_count());
  for (Index first = pixels.begin; first < pixels.end; first += kBlockPixels) {
    const Range block = pixels.block(first, kBlockPixels);
    pairs.list(block, table.data());
    visit(block, View<const float* const>{table.data(), conv.window.tap_count()});
  }
}

Threads team_for(const Threads& threads, const Convolution& conv, const Pairs& pairs) {
  return threads.for_pass(pairs.pixels() * conv.window.tap_count() * conv.inputs / 4);
}

void sum_over_taps(const Threads& threads, const Convolution& conv, const Pairs& pairs, Matrix result) {
  team_for(threads, conv, pairs).for_parts(pairs.pixels(), [&](Range pixels) {
    for_blocks(conv, pairs, pixels, [&](Range block, View<const float* const> table) {
      const ConstMatrix kernel{conv.kernel.data, conv.inputs};
      compute({table, conv.window.tap_count(), kernel, result.from(block.begin), Write::kOverwrite}, block.size(),
              conv.inputs);
    });
  });
}

}  // namespace

void convolve(const Threads& threads, const Convolution& conv, float* y) {
  sum_over_taps(threads, conv, Pairs::of_outputs(conv), {y, conv.inputs});
}

void input_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_x) {
  sum_over_taps(threads, conv, Pairs::of_inputs(conv, d_y), {d_x, conv.inputs});
}

void kernel_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_kernel) {
  const Index channels = conv.inputs;
  const Index size = conv.window.tap_count() * channels;
  const Pairs pairs = Pairs::of_outputs(conv);
  const Threads team = team_for(threads, conv, pairs);
  // Each part of the pixels has sums of its own. Short sums also round less than a long one.
  const Index parts = team.count() * std::clamp<Index>(pairs.pixels() / 2048 / team.count(), 1, 16);
  const Scratch storage(parts * padded_stride(size));
  const Matrix partial_sums{storage.data(), padded_stride(size)};

  team.for_each(parts, [&](Index part) {
    const Matrix sums{partial_sums.row(part), channels};
    zero_row(sums.data, size);
    for_blocks(
        conv, pairs, Range{0, pairs.pixels()}.part(part, parts), [&](Range block, View<const float* const> table) {
          const ConstMatrix gradient{d_y + block.begin * channels, channels};
          compute({table.transposed(), block.size(), gradient, sums, Write::kAdd}, conv.window.tap_count(), channels);
        });
  });
  sum_rows(threads, partial_sums, d_kernel, parts, size);
}

}  // namespace fusedops::depthwise

// `x @ kernel` for the rows that matter, and its gradients for the rows whose incoming gradient is not zero.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "call.h"
#include "product.h"

namespace fusedops {
namespace {

// The rows of a matrix, divided into those that are multiplied and the others.
struct Rows {
  std::vector<Index> used;
  std::vector<Index> skipped;

  template <class IsUsed>
  Rows(Index count, const IsUsed& is_used) {
    for (Index row = 0; row < count; ++row) (is_used(row) ? used : skipped).push_back(row);
  }

  Index count() const { return static_cast<Index>(used.size()); }

  template <class T>
  View<T> of(T* data, Index width) const {
    return {data, width, 1, used.data()};
  }

  template <class Fill>
  void fill_skipped(const Threads& threads, float* data, Index width, const Fill& fill) const {
    const auto size = static_cast<Index>(skipped.size());
    if (size == 0) return;
    threads.for_pass(size * width).for_parts(size, [&](Range part) {
      for (Index at = part.begin; at < part.end; ++at) fill(data + skipped[at] * width);
    });
  }
};

bool is_zero(const float* row, Index size) {
  for (Index at = 0; at < size; at += kLanes) {
    const Integers differs = load(row + at, size - at) != 0.0F;  // as a NaN does
    if (max_of_lanes(differs ? broadcast(1) : Vector{}) != 0) return false;
  }
  return true;
}

// The inputs that both directions start with.
template <class Weight>
struct Linear {
  Array<const Weight> kernel;  // [inputs, outputs], unless it is transposed
  Array<const std::uint8_t> needed;
  bool is_transposed;
  Index rows = needed.shape[0];
  Index inputs = kernel.shape[is_transposed ? 1 : 0];
  Index outputs = kernel.shape[is_transposed ? 0 : 1];

  explicit Linear(Call& call)
      : kernel(call.input<Weight>({kAny, kAny})),
        needed(call.input<std::uint8_t>({kAny})),
        is_transposed(call.integer("is_transposed") != 0) {}

  ConstView<Weight> inputs_first() const {
    const ConstView<Weight> stored{kernel.data, kernel.shape[1]};
    return is_transposed ? stored.transposed() : stored;
  }
};

template <class Weight>
void forward(Call& call) {
  const Linear<Weight> layer(call);
  const float* x = call.input({layer.rows, layer.inputs}).data;
  const bool adds = call.integer("adds") != 0;  // to a last input, whose memory the result has taken over
  if (adds) call.input({layer.rows, layer.outputs});
  float* y = call.output({layer.rows, layer.outputs}).data;

  const bool needs_none = std::count(layer.needed.data, layer.needed.data + layer.rows, 0) == layer.rows;
  const Rows rows(layer.rows,
                  [&](Index row) { return layer.needed.data[row] != 0 || (row == 0 && needs_none && !adds); });
  const Threads threads = call.threads();
  product<Weight>(threads, {rows.count(), layer.outputs, layer.inputs}, blocks_of(rows.of(x, layer.inputs)),
                  layer.inputs_first(), rows.of(y, layer.outputs), overwrite_if(!adds));
  if (adds) return;
  // Later code may divide by a row's length, so zeros could turn into NaN and reach a gradient. A true row cannot.
  const float* first = rows.of(y, layer.outputs).row(0);
  rows.fill_skipped(threads, y, layer.outputs, [&](float* row) { copy_row(first, row, layer.outputs); });
}

template <class Weight>
void backward(Call& call) {
  const Linear<Weight> layer(call);
  const float* all_d_y = call.input({layer.rows, layer.outputs}).data;
  float* d_x = call.optional_output({layer.rows, layer.inputs});
  float* d_kernel = call.optional_output(layer.kernel.shape);

  const Rows rows(layer.rows, [&](Index row) {
    return layer.needed.data[row] != 0 && !is_zero(all_d_y + row * layer.outputs, layer.outputs);
  });
  const ConstMatrix d_y = rows.of(all_d_y, layer.outputs);
  const Threads threads = call.threads();
  if (d_x != nullptr) {
    product<Weight>(threads, {rows.count(), layer.inputs, layer.outputs}, blocks_of(d_y),
                    layer.inputs_first().transposed(), rows.of(d_x, layer.inputs));
    rows.fill_skipped(threads, d_x, layer.inputs, [&](float* row) { zero_row(row, layer.inputs); });
  }
  if (d_kernel != nullptr) {
    const ConstMatrix x = rows.of(call.input({layer.rows, layer.inputs}).data, layer.inputs);
    const Sizes sizes{layer.kernel.shape[0], layer.kernel.shape[1], rows.count()};
    product(threads, sizes, blocks_of_transposed(layer.is_transposed ? d_y : x), layer.is_transposed ? x : d_y,
            {d_kernel, sizes.columns});
  }
}

void linear(Call& call) { call.integer("is_narrow") != 0 ? forward<Bfloat16>(call) : forward<float>(call); }

void linear_gradients(Call& call) { call.integer("is_narrow") != 0 ? backward<Bfloat16>(call) : backward<float>(call); }

// An operand for XLA's product in bfloat16.
void transposed(Call& call) {
  const Array<const Bfloat16> input = call.input<Bfloat16>({kAny, kAny});
  const Range rows{0, input.shape[1]};  // of the result
  const Range columns{0, input.shape[0]};
  const View<const Bfloat16> from{input.data, rows.size()};
  const View<Bfloat16> to{call.output<Bfloat16>({rows.size(), columns.size()}).data, columns.size()};

  constexpr Index kSide = 256;  // both a block and its transpose stay in the cache
  const Index across = ceil_div(columns.size(), kSide);
  const Threads threads = call.threads().for_pass(rows.size() * columns.size());
  threads.for_each(ceil_div(rows.size(), kSide) * across, [&](Index block) {
    const Range down = rows.block(block / across * kSide, kSide);
    const Range along = columns.block(block % across * kSide, kSide);
    copy_transposed(from.from(along.begin, down.begin), to.from(down.begin, along.begin), down.size(), along.size());
  });
}

}  // namespace

FUSEDOPS_KERNEL(transposed)
FUSEDOPS_KERNEL(linear)
FUSEDOPS_KERNEL(linear_gradients)

}  // namespace fusedops

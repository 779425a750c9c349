// The grouped product of a mixture of experts: each run of rows is multiplied by its own expert's matrix.
#include "call.h"
#include "product.h"

namespace fusedops {
namespace {

// With this many tasks for each thread, none is left idle for long.
constexpr Index kTasksPerThread = 4;

// `T` is the type that the weights are stored in.
template <class T>
struct Experts {
  Array<const float> x;    // [rows, inputs]
  Array<const T> weights;  // [groups, outputs, inputs]
  Index rows = x.shape[0];
  Index outputs = weights.shape[1];
  Index inputs = weights.shape[2];
  std::vector<Range> groups;

  explicit Experts(Call& call) : x(call.input({kAny, kAny})), weights(call.input<T>({kAny, kAny, x.shape[1]})) {
    const std::int32_t* ends = call.input<std::int32_t>({weights.shape[0]}).data;
    Index begin = 0;
    for (Index group = 0; group < weights.shape[0]; ++group) {
      const Index end = std::clamp<Index>(ends[group], begin, rows);  // under `jit` nothing has checked it
      groups.push_back({begin, end});
      begin = end;
    }
  }

  template <class Element>
  View<Element> matrix_of(Index group, Element* stack) const {
    return {stack + group * outputs * inputs, inputs};
  }

  // Runs `task(group, part, alone)` for parts of `[0, size)` in every group, each on one thread. A group with more
  // rows has more parts.
  void for_each_part(const Threads& threads, Index size,
                     const std::function<void(Index, Range, const Threads&)>& task) const {
    const Threads team =
        threads.for_work(Sizes{rows + static_cast<Index>(groups.size()), outputs, inputs}.multiplications());
    const Index wanted = team.count() > 1 ? kTasksPerThread * team.count() : 1;
    std::vector<std::pair<Index, Range>> tasks;
    for (Index group = 0; group < static_cast<Index>(groups.size()); ++group) {
      const Index parts =
          std::clamp<Index>(ceil_div(groups[group].size() * wanted, rows), 1, ceil_div(size, kPanelWidth));
      for (Index part = 0; part < parts; ++part)
        tasks.emplace_back(group, Range{0, size}.part(part, parts, kPanelWidth));
    }
    const Threads alone = threads.for_work(0);
    team.for_each(static_cast<Index>(tasks.size()),
                  [&](Index index) { task(tasks[index].first, tasks[index].second, alone); });
  }

  // For an array of `[rows, width]`.
  void zero_rows_without_group(float* data, Index width) const {
    const Index first = groups.back().end;
    zero_row(data + first * width, (rows - first) * width);
  }
};

template <class T>
void forward(Call& call) {
  const Experts<T> layer(call);
  const ConstMatrix x{layer.x.data, layer.inputs};
  const Matrix y{call.output({layer.rows, layer.outputs}).data, layer.outputs};
  layer.for_each_part(call.threads(), layer.outputs, [&](Index group, Range outputs, const Threads& alone) {
    const Range rows = layer.groups[group];
    if (rows.size() == 0) return;
    product<T>(alone, {rows.size(), outputs.size(), layer.inputs}, blocks_of(x.from(rows.begin)),
               layer.matrix_of(group, layer.weights.data).from(outputs.begin).transposed(),
               y.from(rows.begin, outputs.begin));
  });
  layer.zero_rows_without_group(y.data, layer.outputs);
}

template <class T>
void backward(Call& call) {
  const Experts<T> layer(call);
  const ConstMatrix x{layer.x.data, layer.inputs};
  const ConstMatrix d_y{call.input({layer.rows, layer.outputs}).data, layer.outputs};
  const Matrix d_x{call.optional_output(layer.x.shape), layer.inputs};
  float* d_weights = call.optional_output(layer.weights.shape);
  if (d_x.data != nullptr) {
    layer.for_each_part(call.threads(), layer.inputs, [&](Index group, Range inputs, const Threads& alone) {
      const Range rows = layer.groups[group];
      if (rows.size() == 0) return;
      product<T>(alone, {rows.size(), inputs.size(), layer.outputs}, blocks_of(d_y.from(rows.begin)),
                 layer.matrix_of(group, layer.weights.data).from(0, inputs.begin), d_x.from(rows.begin, inputs.begin));
    });
    layer.zero_rows_without_group(d_x.data, layer.inputs);
  }
  if (d_weights == nullptr) return;
  layer.for_each_part(call.threads(), layer.outputs, [&](Index group, Range outputs, const Threads& alone) {
    const Range rows = layer.groups[group];  // an expert without rows gets zeros
    product(alone, {outputs.size(), layer.inputs, rows.size()},
            blocks_of_transposed(d_y.from(rows.begin, outputs.begin)), x.from(rows.begin),
            layer.matrix_of(group, d_weights).from(outputs.begin));
  });
}

void grouped_product(Call& call) {
  if (call.integer("is_narrow") != 0) {
    forward<Bfloat16>(call);
  } else {
    forward<float>(call);
  }
}

void grouped_product_gradients(Call& call) {
  if (call.integer("is_narrow") != 0) {
    backward<Bfloat16>(call);
  } else {
    backward<float>(call);
  }
}

}  // namespace

FUSEDOPS_KERNEL(grouped_product)
FUSEDOPS_KERNEL(grouped_product_gradients)

}  // namespace fusedops

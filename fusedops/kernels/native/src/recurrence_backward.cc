// A recurrent layer's backward pass. The loop carries only the state's gradient, and turns the saved gates into their
// gradients in place. Each weight's gradient is then one large product.
#include "product.h"
#include "recurrence.h"
#include "scratch.h"

namespace fusedops {
namespace {

template <class Cell>
class Backward {
 public:
  explicit Backward(Call& call) : layer_(call, Cell::kGates), threads_(call.threads()), shares_(threads_, layer_) {
    const Index hidden = layer_.hidden;
    const Shape state_shape{Cell::kHasCellState ? 2 : 1, layer_.batch, hidden};
    const Shape gates_shape = layer_.saved_shape(layer_.width);
    const Shape extra_shape = layer_.saved_shape(kHasExtra<Cell> ? hidden : 0);
    const float* gates = call.opaque_input(gates_shape).data;
    const float* previous = call.opaque_input(layer_.saved_shape(hidden)).data;
    const float* extra = call.opaque_input(extra_shape).data;
    d_outputs_ = layer_.packing.by_row(call.input({layer_.batch, layer_.steps, hidden}).data, hidden);
    const float* d_final = call.input(state_shape).data;

    d_x_ = call.optional_output(layer_.x.shape);
    d_kernel_hh_ = call.optional_output(layer_.kernel_hh.shape);
    d_kernel_ih_ = call.optional_output(layer_.kernel_ih.shape);
    d_bias_ih_ = call.optional_output({layer_.width});
    d_bias_hh_ = call.optional_output({layer_.width});
    float* d_state = call.output(state_shape).data;
    saved_ = {{call.opaque_output(gates_shape).data, layer_.width},
              {previous, hidden},
              {call.opaque_output(extra_shape).data, hidden},
              hidden};
    require(saved_.gates.data == gates && (!kHasExtra<Cell> || saved_.extra.data == extra),
            "the saved gates must be aliased to outputs");

    copy_row(d_final, d_state, state_shape[0] * layer_.batch * hidden);
    d_h_ = layer_.packing.by_rank(d_state, hidden);
    d_c_ = layer_.packing.by_rank(d_state + layer_.batch * hidden, hidden);
  }

  void run() const {
    run_steps();
    pull_back_products();
  }

 private:
  void run_steps() const {
    const Packing& packing = layer_.packing;
    const Scratch kernel(packed_size(layer_.width, layer_.hidden));
    shares_.for_units(threads_, [&](Range units) {
      const ConstMatrix own_rows = ConstMatrix{layer_.kernel_hh.data, layer_.width}.from(units.begin);
      pack(own_rows.transposed(), layer_.width, units.size(), kernel.data() + units.begin * layer_.width);
    });

    // Each turn first brings the gradient back through the later step's product, which needs the gates of all units.
    // One more turn than there are steps does that for the initial state.
    threads_.in_lockstep(packing.steps() + 1, shares_.count(), [&](Index turn, Index share) {
      const Index later = packing.steps() - turn;
      const Range units = shares_.units(share);
      const Range ranks = shares_.ranks(share, packing.running(std::max<Index>(later - 1, 0)));
      const Range continued{ranks.begin, std::min(ranks.end, packing.running(later))};
      if (continued.size() > 0) {
        multiply(
            {continued.size(), units.size(), layer_.width}, saved_.gates.from(packing.first_row(later) + ranks.begin),
            packed(kernel.data(), layer_.width).from(0, units.begin), d_h_.from(ranks.begin, units.begin), Write::kAdd);
      }
      if (later > 0) pull_back_cell(later - 1, ranks, units);
    });
  }

  void pull_back_cell(Index step, Range ranks, Range own_units) const {
    for (Index rank = ranks.begin; rank < ranks.end; ++rank) {
      const Index row = layer_.packing.first_row(step) + rank;
      const float* d_output = d_outputs_.row(row);
      float* d_h = d_h_.row(rank);
      float* d_c = Cell::kHasCellState ? d_c_.row(rank) : nullptr;
      for (Index unit = own_units.begin; unit < own_units.end; unit += kLanes) {
        const Index left = own_units.end - unit;
        Units<Cell::kGates> units = saved_.read(row, unit, left);
        State d_state{load(d_h + unit, left) + load(d_output + unit, left), Vector{}};
        if (Cell::kHasCellState) d_state.c = load(d_c + unit, left);
        Cell::backward(units, d_state);
        if (Cell::kHasCellState) store(d_c + unit, d_state.c, left);
        store(d_h + unit, d_state.h, left);
        saved_.write(units, row, unit, left);
      }
    }
  }

  void pull_back_products() const {
    const Packing& packing = layer_.packing;
    const Index rows = packing.rows();
    const Index width = layer_.width;
    const Matrix d_gates = saved_.gates;

    product_gradients(threads_, {rows, width, layer_.hidden}, saved_.previous, {}, d_gates, {}, {d_kernel_hh_, width});
    if (d_bias_hh_ != nullptr) sum_rows(threads_, d_gates, d_bias_hh_, rows, width);

    // The input's product has the same gradient, except in a gate where the two are not simply added.
    if (Cell::kSeparateGate != kNoGate) {
      threads_.for_pass(rows * layer_.hidden).for_parts(rows, [&](Range part) {
        copy(saved_.extra.from(part.begin), d_gates.from(part.begin, Cell::kSeparateGate * layer_.hidden), part.size(),
             layer_.hidden);
      });
    }
    product_gradients(threads_, {rows, width, layer_.inputs}, packing.by_row(layer_.x.data, layer_.inputs),
                      {layer_.kernel_ih.data, width}, d_gates, packing.by_row(d_x_, layer_.inputs),
                      {d_kernel_ih_, width});
    layer_.lengths.zero_padding(d_x_, layer_.inputs);
    if (d_bias_ih_ == nullptr) return;
    if (Cell::kSeparateGate == kNoGate && d_bias_hh_ != nullptr) {
      copy_row(d_bias_hh_, d_bias_ih_, width);
    } else {
      sum_rows(threads_, d_gates, d_bias_ih_, rows, width);
    }
  }

  Recurrence layer_;
  Threads threads_;
  Shares shares_;
  ConstMatrix d_outputs_;
  float *d_x_, *d_kernel_hh_, *d_kernel_ih_, *d_bias_ih_, *d_bias_hh_;
  Matrix d_h_, d_c_;
  Saved<Cell> saved_{};
};

void recurrence_gradients(Call& call) {
  with_cell(call, [&](auto cell) { Backward<decltype(cell)>(call).run(); });
}

}  // namespace

FUSEDOPS_KERNEL(recurrence_gradients)

}  // namespace fusedops

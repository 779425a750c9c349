// A recurrent layer's forward pass: one product for all inputs, then a product and the cell at each step.
#include "product.h"
#include "recurrence.h"
#include "scratch.h"

namespace fusedops {
namespace {

template <class Cell>
class Forward {
 public:
  explicit Forward(Call& call) : layer_(call, Cell::kGates), threads_(call.threads()), shares_(threads_, layer_) {
    const Index hidden = layer_.hidden;
    const Shape state_shape{Cell::kHasCellState ? 2 : 1, layer_.batch, hidden};
    bias_ih_ = call.input({layer_.width}).data;
    bias_hh_ = call.input({layer_.width}).data;
    const float* initial = call.input(state_shape).data;
    outputs_ = call.output({layer_.batch, layer_.steps, hidden}).data;
    float* state = call.output(state_shape).data;
    const Array<float> saved_gates = call.opaque_output({kAny, layer_.width});
    capacity_ = saved_gates.shape[0];
    require(capacity_ >= layer_.batch, "there must be room for the gates of one step");
    const Matrix gates{saved_gates.data, layer_.width};
    previous_ = {call.opaque_output({capacity_, hidden}).data, hidden};
    const Matrix extra{call.opaque_output({capacity_, kHasExtra<Cell> ? hidden : 0}).data, hidden};
    saved_ = {gates, previous_, extra, hidden};

    // The final state starts as the initial one, and each step of a sequence overwrites its row.
    copy_row(initial, state, state_shape[0] * layer_.batch * hidden);
    h_ = layer_.packing.by_rank(state, hidden);
    c_ = layer_.packing.by_rank(state + layer_.batch * hidden, hidden);
  }

  void run() {
    const Packing& packing = layer_.packing;
    const Index hidden = layer_.hidden;
    layer_.lengths.zero_padding(outputs_, hidden);

    const Scratch kernels(Cell::kGates * packed_size(hidden, hidden));
    kernels_ = kernels.data();
    shares_.for_units(threads_, [&](Range units) {
      for (int gate = 0; gate < Cell::kGates; ++gate) {
        pack({layer_.kernel_hh.data + gate * hidden + units.begin, layer_.width}, hidden, units.size(),
             kernel_storage(gate, units));
      }
    });

    // Training has room for the gates of all steps. Inference has less, and uses it again for each stretch of steps.
    const Index steps_at_once = capacity_ / layer_.batch;
    for (Index first = 0; first < packing.steps(); first += steps_at_once) {
      stretch_ = Range{0, packing.steps()}.block(first, steps_at_once);
      run_stretch();
    }
  }

 private:
  // Where a step's rows start in the saved arrays.
  Index saved_row(Index step) const {
    return layer_.packing.first_row(step) - layer_.packing.first_row(stretch_.begin);
  }

  void run_stretch() const {
    const Packing& packing = layer_.packing;
    const ConstMatrix x = packing.by_row(layer_.x.data, layer_.inputs).from(packing.first_row(stretch_.begin));
    product(threads_, {saved_row(stretch_.end), layer_.width, layer_.inputs}, blocks_of(x),
            {layer_.kernel_ih.data, layer_.width}, saved_.gates);

    copy(h_, previous_, packing.running(stretch_.begin), layer_.hidden);
    threads_.in_lockstep(stretch_.size(), shares_.count(), [&](Index turn, Index share) {
      const Index step = stretch_.begin + turn;
      const Range ranks = shares_.ranks(share, packing.running(step));
      multiply_hidden_state(step, ranks, shares_.units(share));
      apply_cell(step, ranks, shares_.units(share));
    });
  }

  // The gates of the same units lie together, so that a thread reads its part of the kernel from start to end.
  float* kernel_storage(int gate, Range units) const {
    return kernels_ + Cell::kGates * units.begin * layer_.hidden + gate * packed_size(layer_.hidden, units.size());
  }

  void multiply_hidden_state(Index step, Range ranks, Range units) const {
    const Index row = saved_row(step) + ranks.begin;
    const Sizes sizes{ranks.size(), units.size(), layer_.hidden};
    for (int gate = 0; gate < Cell::kGates; ++gate) {
      const Panels kernel = packed(kernel_storage(gate, units), layer_.hidden);
      if (gate == Cell::kSeparateGate) {
        multiply(sizes, previous_.from(row), kernel, saved_.extra.from(row, units.begin), Write::kOverwrite);
      } else {
        const Matrix sums = saved_.gates.from(row, gate * layer_.hidden + units.begin);
        multiply(sizes, previous_.from(row), kernel, sums, Write::kAdd);
      }
    }
  }

  void apply_cell(Index step, Range ranks, Range own_units) const {
    const Packing& packing = layer_.packing;
    for (Index rank = ranks.begin; rank < ranks.end; ++rank) {
      const Index row = saved_row(step) + rank;
      float* output = packing.by_row(outputs_, layer_.hidden).row(packing.first_row(step) + rank);
      const bool goes_on = stretch_.contains(step + 1) && rank < packing.running(step + 1);
      float* h = goes_on ? previous_.row(saved_row(step + 1) + rank) : h_.row(rank);
      float* c = Cell::kHasCellState ? c_.row(rank) : nullptr;

      for (Index unit = own_units.begin; unit < own_units.end; unit += kLanes) {
        const Index left = own_units.end - unit;
        Units<Cell::kGates> units = saved_.read(row, unit, left);
        FUSEDOPS_UNROLL
        for (int gate = 0; gate < Cell::kGates; ++gate) {
          const Index column = gate * layer_.hidden + unit;
          units.gates[gate] += load(bias_ih_ + column, left);
          (gate == Cell::kSeparateGate ? units.extra : units.gates[gate]) += load(bias_hh_ + column, left);
        }
        State state{};
        if (Cell::kHasCellState) state.c = load(c + unit, left);
        Cell::forward(units, state);
        if (Cell::kHasCellState) store(c + unit, state.c, left);
        store(h + unit, state.h, left);
        store(output + unit, state.h, left);
        saved_.write(units, row, unit, left);
      }
    }
  }

  Recurrence layer_;
  Threads threads_;
  Shares shares_;
  const float* bias_ih_;
  const float* bias_hh_;
  float* outputs_;
  float* kernels_ = nullptr;
  Index capacity_;  // the rows of the saved arrays
  Range stretch_;   // the steps that they hold now
  Matrix h_, c_, previous_;
  Saved<Cell> saved_{};
};

void recurrence(Call& call) {
  with_cell(call, [&](auto cell) { Forward<decltype(cell)>(call).run(); });
}

}  // namespace

FUSEDOPS_KERNEL(recurrence)

}  // namespace fusedops

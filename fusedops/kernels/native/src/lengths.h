// The lengths of a padded batch of sequences.
#pragma once

#include <cstdint>
#include <vector>

#include "call.h"
#include "matrix.h"

namespace fusedops {

class Lengths {
 public:
  // Takes the call's next input. Under `jit` nothing has checked its values, so they are clamped.
  Lengths(Call& call, Index batch, Index steps) : steps_(steps) {
    const std::int32_t* given = call.input<std::int32_t>({batch}).data;
    for (Index sequence = 0; sequence < batch; ++sequence) {
      lengths_.push_back(std::clamp<Index>(given[sequence], 0, steps));
    }
  }

  Index batch() const { return static_cast<Index>(lengths_.size()); }
  Index steps() const { return steps_; }
  Index operator[](Index sequence) const { return lengths_[sequence]; }

  // For an array of `[batch, steps, width]`, or null.
  void zero_padding(float* data, Index width) const {
    if (data == nullptr) return;
    for (Index sequence = 0; sequence < batch(); ++sequence) {
      const Index length = lengths_[sequence];
      zero_row(data + (sequence * steps_ + length) * width, (steps_ - length) * width);
    }
  }

 private:
  std::vector<Index> lengths_;
  Index steps_;
};

}  // namespace fusedops

// Cuts the cost of page faults in XLA's buffers.
#pragma once

#include <cstddef>

namespace fusedops {

// XLA maps large buffers afresh for every run. Their page faults can take a third of a training step, and far less with
// huge pages. NumPy gives the same advice for its large arrays.
void advise_huge_pages(void* data, std::size_t bytes);

}  // namespace fusedops

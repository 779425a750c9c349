// The operands of a convolution, and the three ways to compute one.
#pragma once

#include "call.h"
#include "window.h"

namespace fusedops {

struct Convolution {
  Array<const float> x;       // [batch, *space, inputs]
  Array<const float> kernel;  // [taps, inputs / groups, outputs]
  Shape output_shape;         // [batch, *new_space, outputs]
  Window window;
  Index inputs = x.shape[4];
  Index outputs = kernel.shape[2];
  Index groups = inputs / kernel.shape[1];
};

// As one product of the image's patches and the kernel. It takes any convolution.
namespace direct {
void convolve(const Threads& threads, const Convolution& conv, float* y);
void input_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_x);
void kernel_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_kernel);
}  // namespace direct

// For one input and one output in each group.
namespace depthwise {
void convolve(const Threads& threads, const Convolution& conv, float* y);
void input_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_x);
void kernel_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_kernel);
}  // namespace depthwise

// For a 3x3 window on a plane, with one group and no stride or dilation. Each returns whether its result stands. It
// does not if it is not finite, or if an outlier would spoil it.
namespace winograd {
bool convolve(const Threads& threads, const Convolution& conv, float* y);
bool input_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_x);
bool kernel_gradient(const Threads& threads, const Convolution& conv, const float* d_y, float* d_kernel);
}  // namespace winograd

}  // namespace fusedops

// Chooses how to compute a convolution.
//
// Winograd's method spreads a NaN or an infinity over a whole tile. When it meets one, the direct method runs after it,
// so that only the pixels which should get one do. winograd_outliers.h deals with values that are merely huge.
#include "convolution.h"

namespace fusedops {
namespace {

Convolution describe(const Call& call, const Array<const float>& x, const Array<const float>& kernel,
                     const Shape& output_shape) {
  Convolution conv{x, kernel, output_shape, Window(call, x.shape, output_shape)};
  require(kernel.shape[0] == conv.window.tap_count(), "the kernel must have a matrix for each tap");
  require(conv.groups * kernel.shape[1] == conv.inputs && conv.outputs % conv.groups == 0,
          "the groups must divide the channels");
  require(output_shape[4] == conv.outputs, "the output must have the kernel's channels");
  return conv;
}

bool is_depthwise(const Convolution& conv) {
  return conv.groups > 1 && conv.groups == conv.inputs && conv.groups == conv.outputs;
}

bool uses_winograd(const Call& call, const Convolution& conv) {
  if (call.integer("winograd") == 0) return false;
  const std::vector<Index> ones{1, 1, 1};
  require(conv.window.size() == Point{3, 3, 1} && conv.x.shape[3] == 1 && conv.output_shape[3] == 1 &&
              conv.groups == 1 && call.integers("strides") == ones && call.integers("dilation") == ones,
          "Winograd's method needs a plain 3x3 convolution");
  return true;
}

void convolution(Call& call) {
  const Array<const float> x = call.input(any_images());
  const Array<const float> kernel = call.input({kAny, kAny, kAny});
  const Array<float> y = call.output(any_images());
  const Convolution conv = describe(call, x, kernel, y.shape);
  const Threads threads = call.threads();
  if (is_depthwise(conv)) {
    depthwise::convolve(threads, conv, y.data);
  } else if (!uses_winograd(call, conv) || !winograd::convolve(threads, conv, y.data)) {
    direct::convolve(threads, conv, y.data);
  }
}

void convolution_gradients(Call& call) {
  const Array<const float> x = call.input(any_images());
  const Array<const float> kernel = call.input({kAny, kAny, kAny});
  const Array<const float> d_y = call.input(any_images());
  float* d_x = call.optional_output(x.shape);
  float* d_kernel = call.optional_output(kernel.shape);
  const Convolution conv = describe(call, x, kernel, d_y.shape);
  const Threads threads = call.threads();

  if (is_depthwise(conv)) {
    if (d_x != nullptr) depthwise::input_gradient(threads, conv, d_y.data, d_x);
    if (d_kernel != nullptr) depthwise::kernel_gradient(threads, conv, d_y.data, d_kernel);
    return;
  }
  const bool tries_winograd = uses_winograd(call, conv);
  if (d_x != nullptr && !(tries_winograd && winograd::input_gradient(threads, conv, d_y.data, d_x))) {
    direct::input_gradient(threads, conv, d_y.data, d_x);
  }
  if (d_kernel != nullptr && !(tries_winograd && winograd::kernel_gradient(threads, conv, d_y.data, d_kernel))) {
    direct::kernel_gradient(threads, conv, d_y.data, d_kernel);
  }
}

}  // namespace

FUSEDOPS_KERNEL(convolution)
FUSEDOPS_KERNEL(convolution_gradients)

}  // namespace fusedops

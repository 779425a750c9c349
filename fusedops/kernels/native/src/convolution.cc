// Chooses how to compute a convolution.
//
// Winograd's method spreads a NaN or an infinity over a whole tile. When it meets one, the direct method runs after it,
// so that only the pixels which should get one do. winograd_outliers.h deals with values that are merely huge.
#include "convolution.h"

namespace fusedops {
namespace {

Convolution describe(const Call& call, const Array<const float>& x, const Array<const float>& kernel,
                     const Shape& output_shape) {
  const Shape input = three_axes(x.shape);
  const Shape output = three_axes(output_shape);
  Convolution conv{{x.data, input}, kernel, output, Window(call, input, output)};
  require(kernel.shape[0] == conv.window.tap_count(), "the kernel must have a matrix for each tap");
  require(conv.groups * kernel.shape[1] == conv.inputs && conv.outputs % conv.groups == 0,
          "the groups must divide the channels");
  require(output[4] == conv.outputs, "the output must have the kernel's channels");
  return conv;
}

bool is_depthwise(const Convolution& conv) {
  return conv.groups > 1 && conv.groups == conv.inputs && conv.groups == conv.outputs;
}

bool uses_winograd(const Call& call, const Convolution& conv) {
  if (call.integer("winograd") == 0) return false;
  const std::vector<Index> ones{1, 1};
  require(conv.window.size() == Point{3, 3, 1} && conv.x.shape[3] == 1 && conv.output_shape[3] == 1 &&
              conv.groups == 1 && call.integers("strides") == ones && call.integers("dilation") == ones,
          "Winograd's method needs a plain 3x3 convolution");
  return true;
}

void convolution(Call& call) {
  const Array<const float> x = call.input(any_images(call));
  const Array<const float> kernel = call.input({kAny, kAny, kAny});
  const Array<float> y = call.output(any_images(call));
  const Convolution conv = describe(call, x, kernel, y.shape);
  const Threads threads = call.threads();
  if (is_depthwise(conv)) {
    depthwise::convolve(threads, conv, y.data);
  } else if (!uses_winograd(call, conv) || !winograd::convolve(threads, conv, y.data)) {
    direct::convolve(threads, conv, y.data);
  }
}

// It does not read `conv.x`.
void input_gradient(const Call& call, const Convolution& conv, const float* d_y, float* d_x) {
  const Threads threads = call.threads();
  if (is_depthwise(conv)) {
    depthwise::input_gradient(threads, conv, d_y, d_x);
  } else if (!uses_winograd(call, conv) || !winograd::input_gradient(threads, conv, d_y, d_x)) {
    direct::input_gradient(threads, conv, d_y, d_x);
  }
}

void kernel_gradient(const Call& call, const Convolution& conv, const float* d_y, float* d_kernel) {
  const Threads threads = call.threads();
  if (is_depthwise(conv)) {
    depthwise::kernel_gradient(threads, conv, d_y, d_kernel);
  } else if (!uses_winograd(call, conv) || !winograd::kernel_gradient(threads, conv, d_y, d_kernel)) {
    direct::kernel_gradient(threads, conv, d_y, d_kernel);
  }
}

void convolution_gradients(Call& call) {
  const Array<const float> x = call.input(any_images(call));
  const Array<const float> kernel = call.input({kAny, kAny, kAny});
  const Array<const float> d_y = call.input(any_images(call));
  float* d_x = call.optional_output(x.shape);
  float* d_kernel = call.optional_output(kernel.shape);
  const Convolution conv = describe(call, x, kernel, d_y.shape);
  if (d_x != nullptr) input_gradient(call, conv, d_y.data, d_x);
  if (d_kernel != nullptr) kernel_gradient(call, conv, d_y.data, d_kernel);
}

// The input's gradient alone, of the convolution that the options describe.
void transposed_convolution(Call& call) {
  const Array<const float> d_y = call.input(any_images(call));
  const Array<const float> kernel = call.input({kAny, kAny, kAny});
  const Array<float> d_x = call.output(any_images(call));
  input_gradient(call, describe(call, {nullptr, d_x.shape}, kernel, d_y.shape), d_y.data, d_x.data);
}

}  // namespace

FUSEDOPS_KERNEL(convolution)
FUSEDOPS_KERNEL(convolution_gradients)
FUSEDOPS_KERNEL(transposed_convolution)

}  // namespace fusedops

#include "window.h"

namespace fusedops {
namespace {

Point option(const Call& call, const char* name, Index least, Index missing) {
  constexpr Index kMost = Index{1} << 30;  // so that no index overflows
  std::vector<Index> values = call.integers(name);
  require(values.size() <= 3, "a window may have at most three axes");
  values.resize(3, missing);
  for (const Index value : values) require(least <= value && value <= kMost, "a window's option is out of range");
  return {values[0], values[1], values[2]};
}

}  // namespace

Shape any_images(const Call& call) {
  Shape shape(call.integers("window").size() + 2, kAny);
  return shape;
}

Shape three_axes(Shape shape) {
  require(shape.size() <= 5, "images may have at most three axes");
  shape.insert(shape.end() - 1, 5 - shape.size(), 1);
  return shape;
}

Window::Window(const Call& call, const Shape& input, const Shape& output)
    : batch_(input[0]),
      input_{input[1], input[2], input[3]},
      output_{output[1], output[2], output[3]},
      size_(option(call, "window", 1, 1)),
      stride_(option(call, "strides", 1, 1)),
      before_(option(call, "before", -(Index{1} << 30), 0)) {
  require(output[0] == batch_, "the input and the output must have the same batch");
  const Point dilation = option(call, "dilation", 1, 1);
  for (Index i = 0; i < size_[0]; ++i) {
    for (Index j = 0; j < size_[1]; ++j) {
      for (Index k = 0; k < size_[2]; ++k) {
        const Point shift{i * dilation[0], j * dilation[1], k * dilation[2]};
        taps_.push_back({shift, (shift[0] * input_[1] + shift[1]) * input_[2] + shift[2]});
      }
    }
  }
  reach_ = taps_.back().shift;
}

Window::Place Window::place(Index output_pixel) const {
  Place place{};
  place.pixel = output_pixel;
  Index rest = output_pixel;
  for (int axis = 2; axis >= 0; --axis) {
    place.output[axis] = rest % output_[axis];
    rest /= output_[axis];
  }
  place.image = rest;
  locate(place);
  return place;
}

void Window::for_each_band(const Threads& threads, const std::function<void(Range, Range)>& task) const {
  // A band is some rows along the first axis. Windows on the edge of two are visited twice, so there are few bands.
  const Index input_row = input_[1] * input_[2];
  const Index output_row = output_[1] * output_[2];
  threads.for_parts(batch_ * input_[0], [&](Range rows) {
    const Index first_image = rows.begin / input_[0];
    const Index last_image = (rows.end - 1) / input_[0];
    // The first window that ends in the band, and the first that starts past it.
    const Index top = rows.begin % input_[0] + before_[0] - reach_[0];
    const Index bottom = (rows.end - 1) % input_[0] + before_[0] + 1;
    const auto first_window_from = [&](Index row) {
      return std::min(ceil_div(std::max<Index>(row, 0), stride_[0]), output_[0]);
    };
    task({rows.begin * input_row, rows.end * input_row},
         {(first_image * output_[0] + first_window_from(top)) * output_row,
          (last_image * output_[0] + first_window_from(bottom)) * output_row});
  });
}

}  // namespace fusedops

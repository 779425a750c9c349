// How a window slides over a batch of channels-last images. Images with fewer than three axes get axes of
// size 1 at the end. If Python added those, XLA would sometimes copy the images.
#pragma once

#include <array>
#include <functional>
#include <limits>
#include <vector>

#include "call.h"
#include "threads.h"

namespace fusedops {

// The expected shape of `[batch, *space, channels]`, with as many axes as the call's window.
Shape any_images(const Call& call);

// The same shape with three axes of space.
Shape three_axes(Shape shape);

using Point = std::array<Index, 3>;

constexpr Range kEveryPixel{0, std::numeric_limits<Index>::max()};

// Pixels are numbered through the whole batch.
class Window {
 public:
  // One element of the window, and how far it lies from the window's first.
  struct Tap {
    Point shift;
    Index pixels;
  };

  // Where the window stands for one output pixel.
  struct Place {
    Index pixel;   // of the output
    Point output;  // the same, within its image
    Index image;
    Point corner;        // of the window in the input; it may lie in the padding
    Index corner_pixel;  // the same as a pixel's number
    bool is_inside;      // whether no tap lies in the padding
  };

  // Both shapes are `[batch, three axes, channels]`. The call's options give the rest.
  Window(const Call& call, const Shape& input, const Shape& output);

  const Point& size() const { return size_; }
  const Point& strides() const { return stride_; }
  const Point& padding_before() const { return before_; }
  const std::vector<Tap>& taps() const { return taps_; }
  Index tap_count() const { return static_cast<Index>(taps_.size()); }
  Index output_pixels() const { return batch_ * output_[0] * output_[1] * output_[2]; }

  Place place(Index output_pixel) const;
  void advance(Place& place) const;

  // Whether the tap lies in the image, and not in the padding.
  bool reads(const Place& place, const Tap& tap) const {
    if (place.is_inside) return true;
    for (int axis = 0; axis < 3; ++axis) {
      if (!Range{0, input_[axis]}.contains(place.corner[axis] + tap.shift[axis])) return false;
    }
    return true;
  }

  // A tap that lies in the image, and the input pixel under it.
  struct Read {
    Index tap;
    Index pixel;
  };

  // Calls `visit(output pixel, reads, count)` for each of `outputs`, with the taps that lie in `band` of the input.
  template <class Visit>
  void for_each_window(Range outputs, Range band, const Visit& visit) const {
    std::vector<Read> found(taps_.size());
    for (Place at = place(outputs.begin); at.pixel < outputs.end; advance(at)) {
      Index count = 0;
      for (Index tap = 0; tap < tap_count(); ++tap) {
        const Index pixel = at.corner_pixel + taps_[tap].pixels;
        if (reads(at, taps_[tap]) && band.contains(pixel)) found[count++] = {tap, pixel};
      }
      visit(at.pixel, found.data(), count);
    }
  }

  // For gradients, which overlapping windows add to. Cuts the input's pixels into bands, and runs `task` on each with
  // the output pixels whose windows may reach it. A task that writes only inside its band needs no lock.
  void for_each_band(const Threads& threads, const std::function<void(Range band, Range outputs)>& task) const;

 private:
  void locate(Place& place) const;

  Index batch_;
  Point input_, output_, size_, stride_, before_;
  Point reach_{};
  std::vector<Tap> taps_;
};

inline void Window::locate(Place& place) const {
  place.corner_pixel = place.image;
  place.is_inside = true;
  for (int axis = 0; axis < 3; ++axis) {
    const Index corner = place.output[axis] * stride_[axis] - before_[axis];
    place.corner[axis] = corner;
    place.corner_pixel = place.corner_pixel * input_[axis] + corner;
    place.is_inside &= corner >= 0 && corner + reach_[axis] < input_[axis];
  }
}

inline void Window::advance(Place& place) const {
  ++place.pixel;
  int axis = 2;
  while (axis >= 0 && ++place.output[axis] == output_[axis]) place.output[axis--] = 0;
  if (axis < 0) ++place.image;
  locate(place);
}

}  // namespace fusedops

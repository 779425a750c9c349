#include "call.h"

#include <array>
#include <exception>
#include <memory>
#include <stdexcept>
#include <string>

#include "pages.h"
#include "xla/ffi/api/c_api.h"

namespace fusedops {
namespace {

// That of the oldest supported jaxlib, 0.10.2. XLA refuses a handler that claims a newer version than its own.
constexpr int kMajorVersion = 0;
constexpr int kMinorVersion = 3;

struct Element {
  XLA_FFI_DataType type;
  std::size_t bytes;
};

// In the order of `Dtype`.
constexpr std::array<Element, 6> kElements{{{XLA_FFI_DataType_PRED, 1},
                                            {XLA_FFI_DataType_U8, 1},
                                            {XLA_FFI_DataType_S32, 4},
                                            {XLA_FFI_DataType_U32, 4},
                                            {XLA_FFI_DataType_BF16, 2},
                                            {XLA_FFI_DataType_F32, 4}}};

template <class Attribute>
const Attribute& find_attribute(const XLA_FFI_Attrs& attributes, std::string_view name, XLA_FFI_AttrType kind,
                                XLA_FFI_DataType dtype) {
  for (Index index = 0; index < attributes.size; ++index) {
    const XLA_FFI_ByteSpan& found = *attributes.names[index];
    if (name == std::string_view(found.ptr, found.len) && attributes.types[index] == kind) {
      const auto& attribute = *static_cast<const Attribute*>(attributes.attrs[index]);
      if (attribute.dtype == dtype) return attribute;
    }
  }
  throw std::invalid_argument("the option `" + std::string(name) + "` is missing or has the wrong type");
}

// Returns whether there was none.
bool discard(const XLA_FFI_Api& api, XLA_FFI_Error* error) {
  if (error == nullptr) return true;
  XLA_FFI_Error_Destroy_Args arguments{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
  api.XLA_FFI_Error_Destroy(&arguments);
  return false;
}

void run_and_delete(void* task) {
  const std::unique_ptr<std::function<void()>> owned(static_cast<std::function<void()>*>(task));
  (*owned)();
}

}  // namespace

void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

Array<void> Call::next_buffer(Side side, Dtype dtype, const Shape& expected) {
  const Element element = kElements.at(static_cast<std::size_t>(dtype));
  const bool is_input = side == Side::kInput;
  const Index index = is_input ? inputs_taken_++ : outputs_taken_++;
  require(index < (is_input ? frame_->args.size : frame_->rets.size), "an array is missing");
  const auto& buffer = *static_cast<XLA_FFI_Buffer*>(is_input ? frame_->args.args[index] : frame_->rets.rets[index]);

  const Shape shape(buffer.dims, buffer.dims + buffer.rank);
  const auto fits = [](Index size, Index wanted) { return size == wanted || (wanted == kAny && size > 0); };
  if (buffer.dtype != element.type || !std::equal(shape.begin(), shape.end(), expected.begin(), expected.end(), fits)) {
    throw std::invalid_argument((is_input ? "input " : "output ") + std::to_string(index) +
                                " has the wrong shape or dtype");
  }
  if (!is_input) {
    std::size_t bytes = element.bytes;
    for (const Index size : shape) bytes *= size;
    advise_huge_pages(buffer.data, bytes);
  }
  return {buffer.data, shape};
}

float* Call::optional_output(const Shape& expected) {
  require(outputs_taken_ < frame_->rets.size, "an array is missing");
  const auto& buffer = *static_cast<XLA_FFI_Buffer*>(frame_->rets.rets[outputs_taken_]);
  if (buffer.rank != 1 || buffer.dims[0] != 0) return output(expected).data;
  ++outputs_taken_;
  return nullptr;
}

Index Call::integer(std::string_view name) const {
  const auto& found =
      find_attribute<XLA_FFI_Scalar>(frame_->attrs, name, XLA_FFI_AttrType_SCALAR, XLA_FFI_DataType_S64);
  return *static_cast<const Index*>(found.value);
}

float Call::real(std::string_view name) const {
  const auto& found =
      find_attribute<XLA_FFI_Scalar>(frame_->attrs, name, XLA_FFI_AttrType_SCALAR, XLA_FFI_DataType_F32);
  return *static_cast<const float*>(found.value);
}

std::vector<Index> Call::integers(std::string_view name) const {
  const auto& found = find_attribute<XLA_FFI_Array>(frame_->attrs, name, XLA_FFI_AttrType_ARRAY, XLA_FFI_DataType_S64);
  const auto* first = static_cast<const Index*>(found.data);
  return {first, first + found.size};
}

Threads Call::threads() const {
  Index count = 1;
  XLA_FFI_ThreadPool_NumThreads_Args query{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr, frame_->ctx,
                                           &count};
  discard(*frame_->api, frame_->api->XLA_FFI_ThreadPool_NumThreads(&query));  // without a pool, the count stays 1

  return {std::max<Index>(count, 1), [frame = frame_](std::function<void()> work) {
            auto* task = new std::function<void()>(std::move(work));
            XLA_FFI_ThreadPool_Schedule_Args arguments{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                                       frame->ctx, run_and_delete, task};
            // If no helper comes, the calling thread does its share.
            if (!discard(*frame->api, frame->api->XLA_FFI_ThreadPool_Schedule(&arguments))) delete task;
          }};
}

XLA_FFI_Error* handle(XLA_FFI_CallFrame* frame, void (*kernel)(Call&)) {
  // When the handler is registered, XLA calls it once only to ask for its version.
  if (frame->extension_start != nullptr && frame->extension_start->type == XLA_FFI_Extension_Metadata) {
    XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
    metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, kMajorVersion, kMinorVersion};
    metadata.traits = 0;
    metadata.state_type_id = {0};
    return nullptr;
  }
  try {
    Call call(frame);
    kernel(call);
    return nullptr;
  } catch (const std::exception& error) {
    const std::string message = std::string("A native kernel of fusedops failed: ") + error.what() + ".";
    XLA_FFI_Error_Create_Args arguments{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message.c_str(),
                                        XLA_FFI_Error_Code_INTERNAL};
    return frame->api->XLA_FFI_Error_Create(&arguments);
  }
}

}  // namespace fusedops

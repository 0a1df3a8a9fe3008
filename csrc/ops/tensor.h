// A tensor, over the stable C interface.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "codegen/input.h"
#include "csrc/ops/stable_abi.h"

namespace fpx::ops {

using Sizes = std::span<const std::int64_t>;

// libtorch reports a bare code, and writes the cause to the standard error stream.
void check(AOTITorchError status, const char* action);

struct Device {
  std::int32_t type;
  std::int32_t index;

  static Device cpu() { return {aoti_torch_device_type_cpu(), -1}; }

  bool operator==(const Device&) const = default;
  bool is_cpu() const { return type == aoti_torch_device_type_cpu(); }
  std::string name() const;
};

std::int32_t torch_dtype(Dtype dtype);
std::int32_t torch_dtype(InputType type);  // of 8 bits

class Tensor {
 public:
  // Takes the handle over.
  explicit Tensor(AtenTensorHandle handle);

  static Tensor empty(Sizes sizes, std::int32_t dtype, Device device);

  AtenTensorHandle handle() const { return handle_.get(); }
  AtenTensorHandle release() { return handle_.release(); }

  Sizes sizes() const { return sizes_; }
  Sizes strides() const;
  std::int64_t count() const;
  std::int32_t dtype() const { return dtype_; }
  std::optional<Dtype> float_dtype() const;
  Device device() const { return device_; }
  bool is_contiguous() const;
  bool is_aligned(std::size_t bytes) const;

  template <class T = void>
  T* data() const {
    return static_cast<T*>(address());
  }

  // The offset counts elements from this tensor's first.
  Tensor view(Sizes sizes, Sizes strides, std::int64_t offset = 0) const;
  Tensor alias() const { return view(sizes(), strides()); }
  void copy_from(const Tensor& source) const;

  Tensor copied_to(Device device) const;

  // Replaces this handle by one to a dense copy. The caller's tensor is untouched.
  void rebind_to_copy(std::int32_t dtype);
  // The same, unless the tensor is dense and aligned already.
  void make_dense(std::size_t alignment = 1);

 private:
  struct Deleter {
    void operator()(AtenTensorHandle handle) const { aoti_torch_delete_tensor_object(handle); }
  };

  void* address() const;

  std::unique_ptr<AtenTensorOpaque, Deleter> handle_;
  Sizes sizes_;
  std::int32_t dtype_ = 0;
  Device device_{};
};

inline const u8* address_of(const std::optional<Tensor>& tensor) {
  return tensor ? tensor->data<const u8>() : nullptr;
}

// Sizes that are held in place. ATen's own kernels stop at this rank too.
class Shape {
 public:
  explicit Shape(Sizes sizes);

  std::int64_t& operator[](std::size_t index) { return sizes_[index]; }
  std::int64_t& back() { return sizes_[rank_ - 1]; }
  operator Sizes() const { return {sizes_.data(), rank_}; }

 private:
  std::array<std::int64_t, 64> sizes_;
  std::size_t rank_;
};

template <class... Size>
std::array<std::int64_t, sizeof...(Size)> dims(Size... sizes) {
  return {sizes...};
}

}  // namespace fpx::ops

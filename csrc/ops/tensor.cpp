#include "csrc/ops/tensor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <utility>

namespace fpx::ops {

void check(AOTITorchError status, const char* action) {
  if (status != 0) {
    throw std::runtime_error(fmt::format("torch failed to {}; its log gives the cause", action));
  }
}

std::string Device::name() const {
  if (is_cpu()) return "cpu";
  if (type == aoti_torch_device_type_cuda()) return fmt::format("cuda:{}", index);
  return "another kind of device";
}

std::int32_t torch_dtype(InputType type) {
  if (type == InputType::int8) return aoti_torch_dtype_int8();
  return type == InputType::e4m3 ? aoti_torch_dtype_float8_e4m3fn()
                                 : aoti_torch_dtype_float8_e4m3fnuz();
}

std::int32_t torch_dtype(Dtype dtype) {
  if (dtype == Dtype::float16) return aoti_torch_dtype_float16();
  return dtype == Dtype::bfloat16 ? aoti_torch_dtype_bfloat16() : aoti_torch_dtype_float32();
}

Shape::Shape(Sizes sizes) : rank_(sizes.size()) {
  if (rank_ > sizes_.size()) {
    throw std::invalid_argument(
        fmt::format("a tensor may have {} dimensions, not {}", sizes_.size(), rank_));
  }
  std::ranges::copy(sizes, sizes_.begin());
}

Tensor::Tensor(AtenTensorHandle handle) : handle_(handle) {
  std::int64_t rank = 0;
  std::int64_t* sizes = nullptr;
  check(aoti_torch_get_dim(handle, &rank) | aoti_torch_get_sizes(handle, &sizes) |
            aoti_torch_get_dtype(handle, &dtype_) |
            aoti_torch_get_device_type(handle, &device_.type) |
            aoti_torch_get_device_index(handle, &device_.index),
        "describe a tensor");
  sizes_ = {sizes, static_cast<std::size_t>(rank)};
}

Tensor Tensor::empty(Sizes sizes, std::int32_t dtype, Device device) {
  Shape strides(sizes);
  std::int64_t stride = 1;
  for (std::size_t i = sizes.size(); i-- > 0;) {
    strides[i] = std::exchange(stride, stride * std::max<std::int64_t>(sizes[i], 1));
  }
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(sizes), sizes.data(), Sizes(strides).data(), dtype,
                               device.type, device.index, &handle) != 0) {
    // Libraries that retry with a smaller batch look for the last three words.
    throw std::runtime_error(
        fmt::format("cannot allocate a tensor of shape {}: {} is probably "
                    "out of memory.",
                    sizes, device.name()));
  }
  return Tensor(handle);
}

Sizes Tensor::strides() const {
  std::int64_t* strides = nullptr;
  check(aoti_torch_get_strides(handle(), &strides), "give a tensor's strides");
  return {strides, sizes_.size()};
}

std::optional<Dtype> Tensor::float_dtype() const {
  for (const Dtype dtype : {Dtype::float16, Dtype::bfloat16, Dtype::float32}) {
    if (dtype_ == torch_dtype(dtype)) return dtype;
  }
  return std::nullopt;
}

std::int64_t Tensor::count() const {
  return std::reduce(sizes_.begin(), sizes_.end(), std::int64_t{1}, std::multiplies{});
}

bool Tensor::is_contiguous() const {
  bool contiguous = false;
  check(aoti_torch_is_contiguous(handle(), &contiguous), "give a tensor's strides");
  return contiguous;
}

bool Tensor::is_aligned(std::size_t bytes) const {
  return reinterpret_cast<std::uintptr_t>(address()) % bytes == 0;
}

void* Tensor::address() const {
  void* data = nullptr;
  check(aoti_torch_get_data_ptr(handle(), &data), "give a tensor's data");
  return data;
}

Tensor Tensor::view(Sizes sizes, Sizes strides, std::int64_t offset) const {
  AtenTensorHandle viewed = nullptr;
  check(aoti_torch__reinterpret_tensor(handle(), std::ssize(sizes), sizes.data(), strides.data(),
                                       offset, &viewed),
        "make a view");
  return Tensor(viewed);
}

void Tensor::copy_from(const Tensor& source) const {
  check(aoti_torch_copy_(handle(), source.handle(), 0), "copy a tensor");
}

Tensor Tensor::copied_to(Device device) const {
  Tensor copy = empty(sizes_, dtype_, device);
  copy.copy_from(*this);
  return copy;
}

void Tensor::rebind_to_copy(std::int32_t dtype) {
  Tensor copy = empty(sizes_, dtype, device_);
  copy.copy_from(*this);
  *this = std::move(copy);
}

void Tensor::make_dense(std::size_t alignment) {
  if (!is_contiguous() || !is_aligned(alignment)) rebind_to_copy(dtype_);
}

}  // namespace fpx::ops

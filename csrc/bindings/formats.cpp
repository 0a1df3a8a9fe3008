#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "codegen/device/common/nested_scales.h"
#include "codegen/problem.h"
#include "csrc/bindings/bindings.h"

namespace fpx {
namespace {

// Its dtype, the bytes of an item, its sizes and strides, and whether it is aligned.
using PythonShape =
    std::tuple<std::string, int, std::vector<std::int64_t>, std::vector<std::int64_t>, bool>;
using MaybeShape = std::optional<PythonShape>;

// [bit of a code][row][k]: which bit of its tile that is.
std::vector<int> code_bit_positions(const Format& format) {
  const Element element = format.layout.element;
  std::vector<int> positions(std::size_t{kTileN} * kTileK * element.bits());
  for (int i = 0; i < kTileN * kTileK; ++i) {
    for (int bit = 0; bit < element.bits(); ++bit) {
      positions[bit * kTileN * kTileK + i] =
          bit_position(format.layout, i / kTileK, i % kTileK, bit);
    }
  }
  return positions;
}

TensorShape shape_of(const PythonShape& tensor) {
  const auto& [dtype, item_bytes, sizes, strides, is_aligned] = tensor;
  ScaleType type = ScaleType::none;
  for (const ScaleType each :
       {ScaleType::int8, ScaleType::float16, ScaleType::bfloat16, ScaleType::float32}) {
    if (name_of(each) == dtype) type = each;
  }
  return {type, item_bytes, sizes, strides, is_aligned};
}

// What the linear op would make of tensors of these shapes.
Problem linear_problem(std::string_view format, i64 size_k, std::string_view dtype, bool has_bias,
                       const PythonShape& codes, const MaybeShape& row_scales,
                       const MaybeShape& block_scales, const MaybeShape& zeros) {
  const auto maybe = [](const MaybeShape& tensor) {
    return tensor ? std::optional(shape_of(*tensor)) : std::nullopt;
  };
  const WeightShapes shapes{shape_of(codes), maybe(row_scales), maybe(block_scales), maybe(zeros)};
  return plain_problem(describe_weight(WeightSpec(format), size_k, shapes), find_dtype(dtype),
                       has_bias);
}

template <class Enum>
std::optional<std::string_view> name_or_none(Enum value) {
  return value == Enum::none ? std::nullopt : std::optional(name_of(value));
}

using MaybeName = std::optional<std::string_view>;

// Null if there is none. Without a group size or a zero's type, the first of any is taken.
const Format* format_with(std::string_view element, MaybeName scale_type,
                          std::optional<int> group_size, MaybeName zero_kind, MaybeName zero_type) {
  for (const Format& format : all_formats()) {
    const Layout& layout = format.layout;
    if (kElements[format.element_index].name == element &&
        name_or_none(layout.block_scale) == scale_type &&
        group_size.value_or(layout.group_size) == layout.group_size &&
        name_or_none(layout.zero_kind) == zero_kind &&
        (!zero_type || name_of(layout.zero_type()) == zero_type)) {
      return &format;
    }
  }
  return nullptr;
}

std::optional<std::vector<float>> table_of(const Format& format) {
  if (!format.layout.element.is_table()) return std::nullopt;
  const TableValues values = values_of(format.layout.element.table);
  return std::vector(values.of, values.of + kTableSize);
}

std::vector<const Format*> listed_formats() {
  std::vector<const Format*> listed;
  for (const Format& format : all_formats()) {
    if (format.is_listed) listed.push_back(&format);
  }
  return listed;
}

}  // namespace

void bind_formats(py::module_& module) {
  module.attr("LAYOUT_VERSION") = kLayoutVersion;
  module.attr("TILE_N") = kTileN;
  module.attr("TILE_K") = kTileK;
  module.attr("MEAN_ROWS") = kMeanRows;
  module.attr("LEVELS") = std::to_array(make_levels().of);

  using F = const Format&;
  py::class_<Format>(module, "Format")
      .def_readonly("name", &Format::name)
      .def_property_readonly("element", [](F f) { return kElements[f.element_index].name; })
      .def_property_readonly("bits", [](F f) { return f.layout.element.bits(); })
      .def_property_readonly("exponent_bits", [](F f) { return f.layout.element.exponent_bits; })
      .def_property_readonly("mantissa_bits", [](F f) { return f.layout.element.mantissa_bits; })
      .def_property_readonly("largest", [](F f) { return largest_value(f.layout.element); })
      .def_property_readonly("lowest", [](F f) { return lowest_value(f.layout.element); })
      .def_property_readonly("table", table_of)
      .def_property_readonly("field_bits", [](F f) { return f.layout.field_bits; })
      .def_property_readonly("record_bytes", [](F f) { return f.layout.record_bytes(); })
      .def_readonly("is_permuted", &Format::is_permuted)
      .def_property_readonly("in_order", in_order, py::return_value_policy::reference)
      .def_property_readonly("is_integer", [](F f) { return f.layout.element.is_integer(); })
      .def_property_readonly("has_nan", [](F f) { return f.layout.element.has_nan(); })
      .def_property_readonly("tile_bytes", [](F f) { return f.layout.tile_bytes(); })
      .def_property_readonly("scales_offset", [](F f) { return f.layout.scales_offset(0); })
      .def_property_readonly("zeros_offset", [](F f) { return f.layout.zeros_offset(0); })
      .def_property_readonly("zero_type", [](F f) { return name_or_none(f.layout.zero_type()); })
      .def_property_readonly("scale_type", [](F f) { return name_or_none(f.layout.block_scale); })
      .def_property_readonly("zero_kind", [](F f) { return name_or_none(f.layout.zero_kind); })
      .def_property_readonly("group_size", [](F f) {
        return f.layout.has_groups() ? std::optional(f.layout.group_size) : std::nullopt;
      });
  constexpr auto kStatic = py::return_value_policy::reference;
  module.def("find_format", find_format, kStatic);
  module.def("format_with", format_with, kStatic, py::arg("element"),
             py::arg("scale_type") = py::none(), py::arg("group_size") = py::none(),
             py::arg("zero_kind") = py::none(), py::arg("zero_type") = py::none());
  module.def("formats", listed_formats, kStatic);
  module.def("all_formats", all_formats, kStatic);
  module.def("code_bit_positions", code_bit_positions);
  module.def("linear_problem", linear_problem);
  py::class_<WeightSpec>(module, "WeightSpec")
      .def(py::init<std::string_view>())
      .def_readonly("size_n", &WeightSpec::size_n)
      .def_property_readonly("is_own",
                             [](const WeightSpec& s) { return s.packing == Packing::own; });
}

}  // namespace fpx

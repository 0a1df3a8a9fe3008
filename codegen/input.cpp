#include "codegen/input.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "codegen/target.h"

namespace fpx {
namespace {

constexpr std::array kInputs{
    InputInfo{InputType::same, "", "Value", {}},
    InputInfo{InputType::e4m3, "float8_e4m3fn", "E4m3", {4, 3, Encoding::top_is_nan}},
    InputInfo{InputType::e4m3_fnuz, "float8_e4m3fnuz", "E4m3Fnuz", {4, 3, Encoding::unsigned_zero}},
    InputInfo{InputType::int8, "int8", "Int8", {0, 7, Encoding::integer}},
};

std::string_view fp8_obstacle(InputType input, const Layout& layout) {
  const Element element = layout.element;
  const bool has_wider_range =
      element.encoding == Encoding::unsigned_zero && input == InputType::e4m3;
  if (element.is_integer() || element.exponent_bits > 4 || element.mantissa_bits > 3 ||
      has_wider_range) {
    return "its codes are not exact in E4M3";
  }
  return layout.has_groups() ? "it has more than one scale a row" : "";
}

std::string_view int8_obstacle(const Layout& layout) {
  const Element element = layout.element;
  if (element.exponent_bits > 2) return "it has over two exponent bits";
  if (layout.zero_kind == ZeroKind::offset) return "it has offsets";
  if (layout.zero_kind == ZeroKind::zero_point && element.bits() == 8) {
    return "a code minus its zero point may not fit int8";
  }
  return layout.has_groups() && layout.group_size < 32 ? "its groups are shorter than 32" : "";
}

}  // namespace

const InputInfo& info(InputType input) { return kInputs.at(static_cast<std::size_t>(input)); }

const Format& format_of(InputType input) {
  if (input == InputType::int8) return find_format("int8");
  return find_format(input == InputType::e4m3 ? "fp8_e4m3" : "fp8_e4m3fnuz");
}

InputType find_input(std::string_view name) {
  for (const InputInfo& row : kInputs) {
    if (row.name == name) return row.input;
  }
  throw std::invalid_argument(fmt::format("unknown type of activations {:?}", name));
}

void validate(InputType input, const Format& format) {
  if (input == InputType::same) return;
  const std::string_view obstacle =
      input == InputType::int8 ? int8_obstacle(format.layout) : fp8_obstacle(input, format.layout);
  if (obstacle.empty()) return;
  throw std::invalid_argument(fmt::format("{} cannot take {} activations: {}", format.name,
                                          input == InputType::int8 ? "int8" : "fp8", obstacle));
}

void validate(InputType input, const Target& target) {
  const Family& family = *target.family;
  if (input == InputType::same || input == family.fp8 ||
      (input == InputType::int8 && family.has_int8))
    return;
  const std::string reason =
      input != InputType::int8 && family.fp8 != InputType::same
          ? fmt::format("its 8-bit float is {}", info(family.fp8).name)
          : fmt::format("{} has no kernel that they would make faster", family.name);
  throw std::invalid_argument(
      fmt::format("{} cannot take {} activations: {}", target.name, info(input).name, reason));
}

InputType choose_input(std::string_view kind, const Format& format, const Target* target) {
  if (kind != "fp8" && kind != "int8") {
    throw std::invalid_argument(fmt::format(R"(activations are "fp8" or "int8", not {:?})", kind));
  }
  InputType input = kind == "fp8" ? InputType::e4m3 : InputType::int8;
  if (target != nullptr) {
    if (input == InputType::e4m3 && target->family->fp8 != InputType::same)
      input = target->family->fp8;
    validate(input, *target);
  }
  validate(input, format);
  return input;
}

}  // namespace fpx

#include "codegen/input.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "codegen/device/common/rotation.h"
#include "codegen/target.h"

namespace fpx {
namespace {

constexpr std::array kInputs{
    InputInfo{InputType::same, "", "Value", {}},
    InputInfo{InputType::e4m3, "float8_e4m3fn", "E4m3", {4, 3, Encoding::top_is_nan}},
    InputInfo{InputType::e4m3_fnuz, "float8_e4m3fnuz", "E4m3Fnuz", {4, 3, Encoding::unsigned_zero}},
    InputInfo{InputType::int8, "int8", "Int8", {0, 7, Encoding::integer}},
};

bool is_exact_in_e4m3(Element element, InputType input) {
  const bool has_wider_range =
      element.encoding == Encoding::unsigned_zero && input == InputType::e4m3;
  return element.is_float() && element.exponent_bits <= 4 && element.mantissa_bits <= 3 &&
         !has_wider_range;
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

bool multiplies_as_stored(const Format& format, InputType input) {
  if (input == InputType::same) return true;
  return !is_rotated(info(input).element) && !format.layout.has_groups() &&
         is_exact_in_e4m3(format.layout.element, input);
}

void validate(InputType input, const Format& format) {
  if (multiplies_as_stored(format, input) || &format == &format_of(input)) return;
  throw std::invalid_argument(fmt::format("{} must be requantized to {} for {} activations",
                                          format.name, format_of(input).name, info(input).name));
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

InputType choose_input(std::string_view kind, const Target* target) {
  if (kind != "fp8" && kind != "int8") {
    throw std::invalid_argument(fmt::format(R"(activations are "fp8" or "int8", not {:?})", kind));
  }
  InputType input = kind == "fp8" ? InputType::e4m3 : InputType::int8;
  if (target != nullptr) {
    if (input == InputType::e4m3 && target->family->fp8 != InputType::same)
      input = target->family->fp8;
    validate(input, *target);
  }
  return input;
}

}  // namespace fpx

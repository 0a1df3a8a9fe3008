// The types of activations, and which weights and GPUs take the 8-bit ones.
#pragma once

#include <cstdint>
#include <string_view>

#include "codegen/format.h"

namespace fpx {

struct Target;

// `same` is the dtype of the output.
enum class InputType : std::uint8_t { same, e4m3, e4m3_fnuz, int8 };

struct InputInfo {
  InputType input;
  std::string_view name;         // torch's
  std::string_view device_type;  // in device/common/dtypes.h
  Element element;               // of an 8-bit type
};

const InputInfo& info(InputType input);

// The format whose codes are of this 8-bit type, with one scale a row.
const Format& format_of(InputType input);

// Otherwise a weight is first requantized to format_of(input).
bool multiplies_as_stored(const Format& format, InputType input);

// All throw std::invalid_argument, with the reason.
InputType find_input(std::string_view name);
void validate(InputType input, const Format& format);
void validate(InputType input, const Target& target);

// For "fp8" or "int8". A null target is the CPU.
InputType choose_input(std::string_view kind, const Target* target);

}  // namespace fpx

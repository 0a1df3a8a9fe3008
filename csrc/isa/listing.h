// Reads the instructions of an AMD kernel from a disassembler's text: comgr's or llvm-objdump's.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fpx::isa {

enum class Kind : std::uint8_t { matrix, dot, vector, lds, global, scalar, wait };

// A bit for each half of 256 vector and 256 accumulator registers.
using Registers = std::bitset<1024>;

struct Operation {
  std::string mnemonic;
  std::string operands;
  Kind kind;
  Registers written;
  Registers read;

  // A matrix or dot product, or the float32 multiply-add that stands in for them.
  bool multiplies() const;
  // What a lane gets from global memory or scratch. Zero for anything but such a load.
  int loaded_bytes() const;
  // If it waits for loads, how many of the latest it leaves in flight.
  std::optional<int> loads_left() const;
};

struct Instruction {
  std::int64_t address;
  std::vector<Operation> operations;  // two in a v_dual pair
  std::optional<std::int64_t> branch_target;

  bool falls_through() const;
};

// In the order of their addresses. Lines without an address, such as headings, are passed over.
// Throws std::runtime_error if there is no instruction, or one that was not decoded.
std::vector<Instruction> parse_listing(std::string_view listing);

}  // namespace fpx::isa

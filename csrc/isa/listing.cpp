#include "csrc/isa/listing.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <initializer_list>
#include <memory>
#include <stdexcept>
#include <utility>

namespace fpx::isa {
namespace {

constexpr std::string_view kBlanks = " \t\r";
constexpr int kRegistersOfAKind = 256;

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> starts) {
  return std::ranges::any_of(starts, [&](auto start) { return text.starts_with(start); });
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

// Removes the text up to a separator, and the separator.
std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(taken.size() + separator.size(), text.size()));
  return taken;
}

bool take(std::string_view& text, std::string_view start) {
  const bool found = text.starts_with(start);
  if (found) text.remove_prefix(start.size());
  return found;
}

template <class Integer = int>
std::optional<Integer> take_number(std::string_view& text, int base = 10) {
  if (take(text, "0x")) base = 16;
  Integer value = 0;
  const char* const first = std::to_address(text.begin());
  const auto [end, error] = std::from_chars(first, first + text.size(), value, base);
  if (error != std::errc{}) return std::nullopt;
  text.remove_prefix(end - first);
  return value;
}

// Of an operand such as v7, -|v7|, sext(v7), v7.h or a[4:7]. None for any other, such as vcc.
Registers registers_of(std::string_view operand) {
  if (contains(operand, "(v")) take_until(operand, "(");
  operand.remove_prefix(std::min(operand.find_first_not_of(" -|"), operand.size()));
  const bool accumulator = take(operand, "a");
  if (!accumulator && !take(operand, "v")) return {};
  take(operand, "[");
  const std::optional<int> first = take_number(operand);
  const std::optional<int> last = take(operand, ":") ? take_number(operand) : first;
  if (!first || !last) return {};
  if (*first < 0 || *last >= kRegistersOfAKind) {
    throw std::runtime_error("the listing names a register that does not exist");
  }
  Registers registers;
  for (int number = *first; number <= *last; ++number) {
    const int low_half = 2 * (number + (accumulator ? kRegistersOfAKind : 0));
    registers[low_half] = !operand.starts_with(".h");
    registers[low_half + 1] = !operand.starts_with(".l");
  }
  return registers;
}

std::optional<Kind> kind_of(std::string_view mnemonic) {
  if (starts_with_any(mnemonic, {"v_wmma", "v_swmmac", "v_mfma", "v_smfmac"})) return Kind::matrix;
  if (starts_with_any(mnemonic, {"v_dot", "v_dual_dot"})) return Kind::dot;
  if (mnemonic.starts_with("v_")) return Kind::vector;
  if (mnemonic.starts_with("ds_")) return Kind::lds;
  if (starts_with_any(mnemonic, {"global_", "buffer_", "flat_", "scratch_"})) return Kind::global;
  if (starts_with_any(mnemonic, {"s_wait", "s_delay_alu", "s_nop", "s_clause"})) return Kind::wait;
  if (mnemonic.starts_with("s_")) return Kind::scalar;
  return std::nullopt;
}

Operation parse_operation(std::string_view text, std::int64_t address) {
  const std::string_view mnemonic = take_until(text, " ");
  const std::optional<Kind> kind = kind_of(mnemonic);
  if (!kind) {
    throw std::runtime_error(
        fmt::format("the instruction at {:#x} is unknown: {:?}", address, mnemonic));
  }
  Operation operation{std::string(mnemonic), std::string(trimmed(text)), *kind, {}, {}};
  const bool writes_first = !contains(mnemonic, "_store") && !mnemonic.starts_with("ds_write") &&
                            !mnemonic.starts_with("v_cmpx");
  if (writes_first) operation.written = registers_of(take_until(text, ","));
  while (!text.empty()) operation.read |= registers_of(take_until(text, ","));
  return operation;
}

std::optional<std::int64_t> branch_target(const Operation& operation, std::int64_t address) {
  if (!starts_with_any(operation.mnemonic, {"s_branch", "s_cbranch"})) return std::nullopt;
  std::string_view operands = operation.operands;
  const std::optional<int> words = take_number(operands);
  if (!words) throw std::runtime_error(fmt::format("the branch at {:#x} has no offset", address));
  // The offset is signed, but printed as if it were not. It counts from the next instruction.
  return address + 4 + std::int64_t{4} * static_cast<std::int16_t>(*words);
}

}  // namespace

bool Operation::multiplies() const {
  return kind == Kind::matrix || kind == Kind::dot ||
         starts_with_any(mnemonic, {"v_fma_f32", "v_fmac_f32", "v_fma_mix_f32", "v_pk_fma_f32",
                                    "v_dual_fmac_f32", "v_mad_f32", "v_mac_f32", "v_mad_mix_f32"});
}

int Operation::loaded_bytes() const {
  if (kind != Kind::global || !contains(mnemonic, "_load_")) return 0;
  // Each narrow width has one name up to RDNA2 and on CDNA, and another from RDNA3 on.
  if (contains(mnemonic, "byte") || mnemonic.ends_with("u8") || mnemonic.ends_with("i8")) return 1;
  if (contains(mnemonic, "short") || mnemonic.ends_with("16")) return 2;
  return 2 * static_cast<int>(written.count());
}

std::optional<int> Operation::loads_left() const {
  std::string_view text = operands;
  if (mnemonic == "s_waitcnt") {
    take_until(text, "vmcnt(");
    return take_number(text);
  }
  if (!mnemonic.starts_with("s_wait_loadcnt")) return std::nullopt;
  const std::optional<int> count = take_number(text);
  // The wait for both loads and LDS has the loads' count in its second byte.
  return count && mnemonic.ends_with("_dscnt") ? *count >> 8 : count;
}

bool Instruction::falls_through() const {
  return !starts_with_any(operations.front().mnemonic, {"s_branch", "s_endpgm", "s_setpc"});
}

std::vector<Instruction> parse_listing(std::string_view listing) {
  std::vector<Instruction> instructions;
  while (!listing.empty()) {
    std::string_view line = take_until(listing, "\n");
    std::string_view text = trimmed(take_until(line, "//"));
    line = trimmed(line);
    const std::optional<std::uint32_t> address = take_number<std::uint32_t>(line, 16);
    if (text.empty() || !address) continue;
    if (!instructions.empty() && std::cmp_less_equal(*address, instructions.back().address)) {
      throw std::runtime_error(fmt::format("the listing is out of order at {:#x}", *address));
    }
    std::vector<Operation> operations;
    while (!text.empty()) {
      operations.push_back(parse_operation(trimmed(take_until(text, "::")), *address));
    }
    const std::optional<std::int64_t> target = branch_target(operations.front(), *address);
    instructions.push_back({*address, std::move(operations), target});
  }
  if (instructions.empty()) throw std::runtime_error("the listing has no instructions");
  return instructions;
}

}  // namespace fpx::isa

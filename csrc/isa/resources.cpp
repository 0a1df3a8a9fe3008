#include "csrc/isa/resources.h"

#include <elf.h>
#include <fmt/format.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <stdexcept>

#include "csrc/runtime/elf.h"

namespace fpx::isa {
namespace {

constexpr Elf64_Word kMetadataNote = 32;  // NT_AMDGPU_METADATA
constexpr int kMaxNesting = 16;
constexpr std::uint64_t kMaxCount = 1 << 24;

// Each whole number in the metadata, under the key of the innermost map.
using Numbers = std::multimap<std::string_view, std::uint64_t>;

[[noreturn]] void fail(std::string_view fault) {
  throw std::runtime_error(fmt::format("the code object's metadata {}", fault));
}

std::string_view take(std::string_view& bytes, std::uint64_t count) {
  if (count > bytes.size()) fail("is cut short");
  const std::string_view taken = bytes.substr(0, count);
  bytes.remove_prefix(count);
  return taken;
}

std::uint64_t take_big_endian(std::string_view& bytes, int count) {
  std::uint64_t value = 0;
  for (const char byte : take(bytes, count)) value = value << 8 | static_cast<std::uint8_t>(byte);
  return value;
}

std::string_view find_metadata(std::string_view notes) {
  const auto padded = [](std::uint64_t size) { return (size + 3) / 4 * 4; };
  while (!notes.empty()) {
    Elf64_Nhdr header;
    std::memcpy(&header, take(notes, sizeof header).data(), sizeof header);
    take(notes, padded(header.n_namesz));
    if (header.n_type == kMetadataNote) return take(notes, header.n_descsz);
    take(notes, padded(header.n_descsz));
  }
  fail("is missing");
}

enum class Type : std::uint8_t { number, string, array, map, other };

struct Head {
  Type type;
  std::uint64_t value;  // the number itself, or a length
};

// The start of a MessagePack value, of the types that compilers write.
Head take_head(std::string_view& bytes) {
  const std::uint64_t tag = take_big_endian(bytes, 1);
  const auto following = [&](std::uint64_t first_tag, int first_size) {
    return take_big_endian(bytes, first_size << (tag - first_tag));
  };
  if (tag <= 0x7F) return {Type::number, tag};
  if (tag <= 0x8F) return {Type::map, tag - 0x80};
  if (tag <= 0x9F) return {Type::array, tag - 0x90};
  if (tag <= 0xBF) return {Type::string, tag - 0xA0};
  if (tag == 0xC0 || tag == 0xC2 || tag == 0xC3) return {Type::other, 0};  // nil, false, true
  if (tag >= 0xCC && tag <= 0xCF) return {Type::number, following(0xCC, 1)};
  if (tag >= 0xD9 && tag <= 0xDB) return {Type::string, following(0xD9, 1)};
  if (tag == 0xDC || tag == 0xDD) return {Type::array, following(0xDC, 2)};
  if (tag == 0xDE || tag == 0xDF) return {Type::map, following(0xDE, 2)};
  fail(fmt::format("has a value of the unknown type {:#x}", tag));
}

void collect(std::string_view& bytes, std::string_view key, int nesting, Numbers& numbers) {
  if (nesting > kMaxNesting) fail("is nested too deeply");
  const auto [type, value] = take_head(bytes);
  if (type == Type::number) numbers.emplace(key, value);
  if (type == Type::string) take(bytes, value);
  if (type != Type::array && type != Type::map) return;
  for (std::uint64_t i = 0; i < value; ++i) {
    if (type == Type::map) {
      const Head name = take_head(bytes);
      if (name.type != Type::string) fail("has a key that is no string");
      key = take(bytes, name.value);
    }
    collect(bytes, key, nesting + 1, numbers);
  }
}

int count(const Numbers& numbers, std::string_view key) {
  if (numbers.count(key) != 1) fail(fmt::format("has {} of {}", numbers.count(key), key));
  const std::uint64_t value = numbers.find(key)->second;
  if (value > kMaxCount) fail(fmt::format("gives {} as {}", key, value));
  return static_cast<int>(value);
}

}  // namespace

Resources read_resources(std::string_view code_object) {
  std::string_view metadata = find_metadata(elf_section(code_object, ".note"));
  Numbers numbers;
  collect(metadata, {}, 0, numbers);
  return {
      .vector_registers = count(numbers, ".vgpr_count"),
      // Only CDNA has any.
      .accumulator_registers = numbers.contains(".agpr_count") ? count(numbers, ".agpr_count") : 0,
      .scalar_registers = count(numbers, ".sgpr_count"),
      .static_lds_bytes = count(numbers, ".group_segment_fixed_size"),
      .scratch_bytes = count(numbers, ".private_segment_fixed_size"),
      .vector_spills = count(numbers, ".vgpr_spill_count"),
      .scalar_spills = count(numbers, ".sgpr_spill_count")};
}

}  // namespace fpx::isa

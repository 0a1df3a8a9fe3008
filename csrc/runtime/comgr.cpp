#include "csrc/runtime/comgr.h"

#include <fmt/format.h>

#include <cstdint>
#include <iterator>
#include <stdexcept>
#include <utility>

#include "csrc/runtime/elf.h"

namespace fpx {
namespace {

constexpr std::string_view kTriple = "amdgcn-amd-amdhsa--";

// Every comgr handle is a struct of one such word.
using Handle = std::uint64_t;

std::string isa_name(const Target& target) { return std::string(kTriple) + target.name; }

void check(int status) {
  if (status != 0) throw std::runtime_error(fmt::format("comgr error {}", status));
}

struct Disassembly {
  std::string_view code;
  std::string instruction;
};

std::uint64_t read_code(std::uint64_t from, char* to, std::uint64_t size, void* data) {
  const std::string_view code = static_cast<Disassembly*>(data)->code;
  return from < code.size() ? code.copy(to, size, from) : 0;
}

void take_instruction(const char* text, void* data) {
  const std::string_view line = text;
  static_cast<Disassembly*>(data)->instruction =
      line.substr(std::min(line.find_first_not_of(" \t"), line.size()));
}

void ignore_address(std::uint64_t, void*) {}

}  // namespace

Comgr::Comgr(SharedLibrary library) : library_(std::move(library)) {}

bool Comgr::knows(const Target& target) const {
  int (*get_metadata)(const char*, Handle*) = library_["amd_comgr_get_isa_metadata"];
  int (*destroy)(Handle) = library_["amd_comgr_destroy_metadata"];
  Handle metadata = 0;
  if (get_metadata(isa_name(target).c_str(), &metadata) != 0) return false;
  check(destroy(metadata));
  return true;
}

std::vector<std::string> Comgr::processors() const {
  int (*get_count)(std::size_t*) = library_["amd_comgr_get_isa_count"];
  int (*get_name)(std::size_t, const char**) = library_["amd_comgr_get_isa_name"];
  std::size_t count = 0;
  check(get_count(&count));
  std::vector<std::string> names;
  for (std::size_t i = 0; i < count; ++i) {
    const char* name = nullptr;
    check(get_name(i, &name));
    const std::string_view processor = std::string_view(name).substr(kTriple.size());
    if (is_supported_target(processor)) names.emplace_back(processor);
  }
  return names;
}

std::string Comgr::disassemble(const Target& target, std::string_view code_object) const {
  int (*create)(const char*, decltype(&read_code), decltype(&take_instruction),
                decltype(&ignore_address), Handle*) = library_["amd_comgr_create_disassembly_info"];
  int (*decode)(Handle, std::uint64_t, void*, std::uint64_t*) =
      library_["amd_comgr_disassemble_instruction"];
  int (*destroy)(Handle) = library_["amd_comgr_destroy_disassembly_info"];

  Disassembly state{elf_section(code_object, ".text"), {}};
  Handle handle = 0;
  // Features change no encoding, and comgr garbles a list of two.
  const std::string isa = std::string(kTriple) + target.name.substr(0, target.name.find(':'));
  if (create(isa.c_str(), read_code, take_instruction, ignore_address, &handle) != 0) {
    throw std::runtime_error(
        fmt::format("{} cannot disassemble {}", library_.path().string(), target.name));
  }
  std::string listing;
  std::size_t end_of_program = 0;
  for (std::uint64_t offset = 0, size = 0; offset < state.code.size(); offset += size) {
    if (decode(handle, offset, &state, &size) != 0) {
      state.instruction = "<unknown>";
      size = 4;
    }
    fmt::format_to(std::back_inserter(listing), "{:<72} // {:04x}\n", state.instruction, offset);
    if (state.instruction.starts_with("s_endpgm") || state.instruction.starts_with("s_branch")) {
      end_of_program = listing.size();
    }
  }
  check(destroy(handle));
  listing.resize(end_of_program);  // what follows is padding
  return listing;
}

}  // namespace fpx

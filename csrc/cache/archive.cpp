#include "csrc/cache/archive.h"

#include <stdexcept>

namespace fpx {
namespace {

constexpr std::string_view kArchiveMagic = "fpxa";
constexpr std::uint32_t kArchiveVersion = 1;
// Each becomes a file, however small it is.
constexpr std::size_t kMostRecords = 100'000;

void require_few_enough(std::size_t count) {
  if (count <= kMostRecords) return;
  throw std::runtime_error("an archive may hold " + std::to_string(kMostRecords) +
                           " records, not " + std::to_string(count));
}

}  // namespace

std::string archive_header(std::size_t count) {
  require_few_enough(count);
  std::string bytes(kArchiveMagic);
  put_integer(bytes, kArchiveVersion);
  put_integer(bytes, count);
  return bytes;
}

void read_archive(Input input, const std::function<void(const Record&)>& take) {
  constexpr const char* kOtherRelease = "it comes from another release of torch-fpx-backend";
  const bool has_magic = input.take(kArchiveMagic.size()) == kArchiveMagic;
  const std::uint32_t version = input.take_integer();
  const std::size_t count = input.take_integer();
  if (!has_magic || input.ran_short()) {
    throw std::runtime_error("it is no archive of `fpx cache export`");
  }
  if (version != kArchiveVersion) throw std::runtime_error(kOtherRelease);
  require_few_enough(count);

  for (std::size_t index = 0; index < count; ++index) {
    const Reading reading = take_record(input, Extent::whole);
    if (reading.condition == Condition::other_version) throw std::runtime_error(kOtherRelease);
    if (reading.condition != Condition::sound) {
      throw std::runtime_error("it is damaged or cut short at record " + std::to_string(index + 1) +
                               " of " + std::to_string(count));
    }
    take(reading.record);
  }
  if (!input.ended_exactly()) throw std::runtime_error("it is damaged: bytes follow its end");
}

}  // namespace fpx

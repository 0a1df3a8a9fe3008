// Notes on what a GPU was found to do: the verdict of a kernel's check, or a timing's winner.
#pragma once

#include <string>
#include <string_view>

#include "csrc/cache/record.h"

namespace fpx {

constexpr std::string_view kPassed = "passed";
constexpr std::string_view kFailed = "failed: ";  // and then how

// Empty if there is none.
std::string read_note(const std::string& key);

// The subject's properties and recipe are kept, for `fpx cache`.
void write_note(const std::string& key, std::string_view text, Record subject = {});

bool is_verdict(const Record& record);
bool is_failed_verdict(const Record& record);

}  // namespace fpx

// The cache as a running program sees it. No state of the disk is an error here: what cannot be
// read is a miss, and what cannot be written stays in memory, each after one warning.
#pragma once

#include <optional>
#include <string>

#include "csrc/cache/record.h"

namespace fpx {

// It counts as a use of the record.
std::optional<Record> load_record(RecordKind kind, const std::string& key);

void save_record(const Record& record);

// Why this kernel lies in memory and not on disk. Empty if it does not.
std::string write_error_of(const std::string& key);

}  // namespace fpx

// Carries kernels and timings between caches. Verdicts never travel: each machine checks for
// itself. Both functions throw std::runtime_error.
#pragma once

#include <filesystem>
#include <vector>

#include "csrc/cache/directory.h"

namespace fpx {

struct Transfer {
  int kernels = 0;
  int timings = 0;
  int already_here = 0;
};

// It leaves out the files that are not sound.
Transfer export_archive(const std::vector<CacheFile>& files, const std::filesystem::path& archive);

// It writes nothing unless the whole archive is sound and within the cache's limit, and replaces no
// sound file.
Transfer import_archive(const std::filesystem::path& archive);

}  // namespace fpx

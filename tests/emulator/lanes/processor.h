// What each GPU has, from AMD's documentation and not from the generator's table.
#pragma once

#include <array>
#include <string_view>

#include "fault.h"

namespace lanes {

enum Feature : unsigned {
  kDot2 = 1,
  kWmmaGfx11 = 2,
  kWmmaGfx12 = 4,
  kMfma = 8,
  kMfmaDepth32 = 16,
  kScaledConversions = 32,
  kFlushesSubnormals = 64,  // the 16-bit inputs of MFMA and dot2
  kMfmaBytes16 = 128,
  kMfmaBytes32 = 256,
  kFnuz = 512,
  kMfmaF8f6f4 = 1024,
  kWideLdsLoads = 2048,
  kLaneSwaps = 4096,
  kFp8Conversions = 8192,
};

// Which lanes of a ds_read_b128 are served together, as measured in docs/empirical-lds of
// nod-ai/amd-shark-ai. Where nobody has measured, the worse of the first two counts.
enum class WideReads { consecutive, interleaved, gfx950, unknown };

struct Processor {
  std::string_view name;
  unsigned lanes;
  unsigned features;
  unsigned lds_bytes;
  unsigned read_banks;
  WideReads wide_reads;
};

constexpr unsigned kMaxLanes = 64;
constexpr unsigned kKiB = 1024;

constexpr std::array kProcessors{
    Processor{"gfx906", 64, kDot2, 64 * kKiB, 32, WideReads::unknown},
    Processor{"gfx90a", 64, kDot2 | kMfma | kMfmaBytes16 | kFlushesSubnormals, 64 * kKiB, 32,
              WideReads::unknown},
    Processor{"gfx942", 64, kDot2 | kMfma | kMfmaBytes32 | kFnuz | kFp8Conversions, 64 * kKiB, 32,
              WideReads::interleaved},
    Processor{"gfx950", 64,
              kDot2 | kMfma | kMfmaBytes32 | kMfmaDepth32 | kMfmaF8f6f4 | kScaledConversions |
                  kWideLdsLoads | kLaneSwaps | kFp8Conversions,
              160 * kKiB, 64, WideReads::gfx950},
    Processor{"gfx1010", 32, 0, 64 * kKiB, 32, WideReads::unknown},
    Processor{"gfx1030", 32, kDot2, 64 * kKiB, 32, WideReads::unknown},
    Processor{"gfx1100", 32, kDot2 | kWmmaGfx11, 64 * kKiB, 32, WideReads::interleaved},
    Processor{"gfx1151", 32, kDot2 | kWmmaGfx11, 64 * kKiB, 32, WideReads::interleaved},
    Processor{"gfx1201", 32, kDot2 | kWmmaGfx12 | kFp8Conversions, 64 * kKiB, 32,
              WideReads::consecutive},
};

// The target may have features after a colon.
inline const Processor& find_processor(std::string_view target) {
  for (const Processor& processor : kProcessors) {
    if (processor.name == target.substr(0, target.find(':'))) return processor;
  }
  fault("the emulator does not know ", target);
}

}  // namespace lanes

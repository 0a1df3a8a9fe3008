#include "csrc/cpu/linear.h"

#include <algorithm>
#include <array>
#include <memory>

#include "csrc/cpu/block_kernels.h"
#include "csrc/runtime/environment.h"

namespace fpx::cpu {
namespace {

// A job's activations and sums then fit in L2, and decoding is a small part of its time.
constexpr i64 kMaxJobTokens = 256;
constexpr i64 kMaxJobRows = 256;
// Up to here, decoding again for each token is cheaper than a decoded copy.
constexpr i64 kMaxDotTokens = 2;
constexpr int kCacheLine = 64;

const BlockKernels& choose_kernels() {
#ifdef __x86_64__
  const std::string limit = environment("ATEN_CPU_CAPABILITY");
  if (limit == "default") return kPortableKernels;
  if (limit != "avx2" && __builtin_cpu_supports("avx512bw")) return kAvx512Kernels;
  // Every processor with these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2Kernels;
#endif
  return kPortableKernels;
}

const BlockKernels& kernels() {
  static const BlockKernels& chosen = choose_kernels();
  return chosen;
}

struct alignas(kCacheLine) Scratch {
  std::array<float, i64{kTileDepth} * kBlockRows> block;
  std::array<float, kMaxJobTokens * kTileDepth> x;
  std::array<float, kMaxJobTokens * kMaxJobRows> sums;  // [row block][token][kBlockRows]
};

Scratch& thread_scratch() {
  thread_local const auto scratch = std::make_unique<Scratch>();
  return *scratch;
}

const FormatKernels& kernels_of(const Weight& weight) {
  return kernels().formats[index_of(*weight.format)];
}

// Calls visit(tile, row_scales, first row in the block) on each tile of a block.
template <class Visit>
void for_each_tile(const Weight& weight, i64 first_row, i64 k, Visit visit) {
  const int tile_bytes = weight.format->layout.tile_bytes();
  const i64 depth_tiles = ceil_div(weight.depth, kTileDepth);
  for (i64 row = first_row; row < std::min(first_row + kBlockRows, weight.rows); row += kTileRows) {
    const u8* const tile =
        weight.codes + (row / kTileRows * depth_tiles + k / kTileDepth) * tile_bytes;
    if (k + kTileDepth < weight.depth) {
      for (int i = 0; i < tile_bytes; i += kCacheLine) __builtin_prefetch(tile + tile_bytes + i);
    }
    const float* scales = weight.scales + row;
    std::array<float, kTileRows> padded{};
    if (row + kTileRows > weight.rows) {
      std::copy(scales, weight.scales + weight.rows, padded.begin());
      scales = padded.data();
    }
    visit(tile, scales, row - first_row);
  }
}

// Past the weight's last tile of rows the block keeps old values, whose sums are never stored.
void decode_block(const Weight& weight, i64 first_row, i64 k, float* block) {
  for_each_tile(weight, first_row, k, [&](const u8* tile, const float* scales, i64 row) {
    kernels_of(weight).decode(tile, scales, block + row);
  });
}

void multiply_block(const Weight& weight, i64 first_row, i64 k, i64 tokens, Scratch& scratch,
                    float* sums) {
  const auto dot = kernels_of(weight).dot;
  if (dot == nullptr || tokens > kMaxDotTokens) {
    decode_block(weight, first_row, k, scratch.block.data());
    kernels().multiply(scratch.block.data(), scratch.x.data(), static_cast<int>(tokens), sums);
    return;
  }
  for_each_tile(weight, first_row, k, [&](const u8* tile, const float* scales, i64 row) {
    for (i64 token = 0; token < tokens; ++token) {
      dot(tile, scales, &scratch.x[token * kTileDepth], sums + token * kBlockRows + row);
    }
  });
}

}  // namespace

std::string_view instruction_set() { return kernels().name; }

Linear::Linear(const Weight& weight, const Operands& operands, int threads)
    : weight_(weight),
      operands_(operands),
      job_tokens_(ceil_div(operands.tokens, ceil_div(operands.tokens, kMaxJobTokens))),
      job_rows_(kBlockRows) {
  // More rows share a copy of the activations, but fewer read the weight in longer runs.
  while (job_rows_ < std::min(kMaxJobRows, 4 * job_tokens_) && jobs() >= i64{8} * threads) {
    job_rows_ *= 2;
  }
}

i64 Linear::jobs() const {
  return ceil_div(operands_.tokens, job_tokens_) * ceil_div(weight_.rows, job_rows_);
}

void Linear::run(i64 first_job, i64 end_job) const {
  Scratch& scratch = thread_scratch();
  const i64 row_jobs = ceil_div(weight_.rows, job_rows_);
  for (i64 job = first_job; job < end_job; ++job) {
    const i64 first_token = job / row_jobs * job_tokens_;
    const i64 first_row = job % row_jobs * job_rows_;
    const i64 tokens = std::min(job_tokens_, operands_.tokens - first_token);
    const i64 rows = std::min(job_rows_, weight_.rows - first_row);

    std::fill_n(scratch.sums.begin(), tokens * job_rows_, 0.0F);
    for (i64 k = 0; k < weight_.depth; k += kTileDepth) {
      const i64 depth = std::min<i64>(kTileDepth, weight_.depth - k);
      for (i64 token = 0; token < tokens; ++token) {
        const float* const from = operands_.x + (first_token + token) * operands_.x_stride + k;
        float* const to = &scratch.x[token * kTileDepth];
        std::fill(std::copy_n(from, depth, to), to + kTileDepth, 0.0F);
      }
      for (i64 row = 0; row < rows; row += kBlockRows) {
        multiply_block(weight_, first_row + row, k, tokens, scratch, &scratch.sums[row * tokens]);
      }
    }

    for (i64 token = 0; token < tokens; ++token) {
      for (i64 row = 0; row < rows; row += kBlockRows) {
        const float* const sums = &scratch.sums[row * tokens + token * kBlockRows];
        float* const out = operands_.out + (first_token + token) * weight_.rows + first_row + row;
        for (i64 i = 0; i < std::min<i64>(kBlockRows, rows - row); ++i) {
          out[i] = sums[i] + (operands_.bias ? operands_.bias[first_row + row + i] : 0);
        }
      }
    }
  }
}

i64 dequantize_jobs(const Weight& weight) { return ceil_div(weight.rows, kBlockRows); }

void dequantize(const Weight& weight, float* out, i64 first_job, i64 end_job) {
  auto& block = thread_scratch().block;
  for (i64 first_row = first_job * kBlockRows; first_row < end_job * kBlockRows;
       first_row += kBlockRows) {
    for (i64 k = 0; k < weight.depth; k += kTileDepth) {
      decode_block(weight, first_row, k, block.data());
      for (i64 row = 0; row < std::min<i64>(kBlockRows, weight.rows - first_row); ++row) {
        float* const to = out + (first_row + row) * weight.depth + k;
        for (i64 i = 0; i < std::min<i64>(kTileDepth, weight.depth - k); ++i) {
          to[i] = block[i * kBlockRows + row];
        }
      }
    }
  }
}

}  // namespace fpx::cpu

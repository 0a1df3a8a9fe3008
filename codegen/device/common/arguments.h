// What each kernel takes. Host and device compile these same structs, because neither driver
// checks the types of a launch's arguments.
#pragma once

#include "codegen/device/common/norms.h"

namespace fpx {

constexpr int kMaxSegments = 32;

// In our layout the tiles are 16-byte aligned and hold all but the float32 scale of each row.
// Otherwise a Storage says what these are.
struct WeightData {
  const u8* codes;
  const void* scales;
  const void* block_scales = nullptr;
  const void* zeros = nullptr;
};

struct TileCoord {
  const WeightData& weight;
  int n_tile;
  int k_tile;
};

constexpr int kRankStep = 16;

// low * up^T is added to a product, in the dtype of the output. Each row is 16-byte aligned.
struct LowRankTerm {
  const void* low = nullptr;  // [M, rank]
  i64 low_stride = 0;
  const void* up = nullptr;  // [N, rank], dense
  i64 rank = 0;              // a multiple of kRankStep, or 0 for no term
};

// One of the weights that share x in a launch, such as q, k and v.
struct Segment {
  WeightData weight;
  const void* bias;  // [N] in the dtype of x, if the problem has one
  void* out;         // [M, N], 16-byte aligned, and dense unless concatenated. A GLU uses its first
  LowRankTerm low_rank{};
};

// The optional inputs of a fused linear. Strides count elements. When 8 divides N, each row of the
// gate and the residual is 16-byte aligned, and otherwise they are dense.
struct EpilogueInputs {
  const float* x_scales;  // [M], of 8-bit activations
  const void* residual;   // [M, N]
  i64 residual_stride;
  const void* gate;  // [M / gate_tokens, N]. It multiplies the output, as adaLN's does
  i64 gate_stride;
  i64 gate_tokens;  // the consecutive tokens that share a row of the gate
  i64 first_token;  // this launch's first token, if M is split over several

  template <class Value>
  FPX_INLINE const Value* residuals(i64 token) const {
    return static_cast<const Value*>(residual) + token * residual_stride;
  }

  template <class Value>
  FPX_INLINE const Value* gates(i64 token) const {
    const u32 row = static_cast<u32>(first_token + token) / static_cast<u32>(gate_tokens);
    return static_cast<const Value*>(gate) + row * gate_stride;
  }
};

// Of a norm that a linear applies to its input.
struct InputNorm {
  i64 epsilon_bits;                          // a float's
  const void* operands[kMaxInputNormSteps];  // [K], 16-byte aligned
};

// The host always passes kMaxSegments. A kernel with fewer segments reads only the start.
template <int kSegments>
struct LinearArguments {
  const void* x;  // [M, K]. When 8 divides K, each row is 16-byte aligned
  i64 x_stride;   // elements from row to row
  i64 size_m;
  EpilogueInputs fused;
  InputNorm norm;
  Segment segment[kSegments];
};

// Of a kernel that splits K across blocks. See gemm/split_k.h.
template <int kSegments>
struct SplitKArguments {
  float* partials;   // 16-byte aligned
  i64 is_reduction;  // 0 in the first launch, and 1 in the second
  i64 whole_tiles;   // of the tiled kernel: the first output tiles, which are not split
  LinearArguments<kSegments> linear;
};

// Rows are aligned like those of the gate. The CPU takes only dense ones, and no scales.
struct EpilogueArguments {
  const void* operands[2];  // [M, N]
  void* out;                // [M, N]. It may be the first operand
  i64 size_m;
  EpilogueInputs fused;
  i64 operand_stride = 0;
  i64 out_stride = 0;
  // [operands, N], after an unscaled GEMM
  const float* scales = nullptr;
  const void* biases = nullptr;
  float* out_scales = nullptr;  // [M], if `out` is rounded to 8 bits
};

constexpr int kMaxTokenParts = 4;

struct TokenPart {
  const void* values;  // [M, its width]. Each row is 16-byte aligned
  i64 stride;
};

// Each row serves a run of adjacent tokens, and is 16-byte aligned.
struct NormOperand {
  const void* rows;
  i64 stride;
  i64 run_tokens;

  template <class Value>
  FPX_INLINE const Value* row(i64 token) const {
    return static_cast<const Value*>(rows) + u32(token) / u32(run_tokens) * stride;
  }
};

struct RoundTokensArguments {
  u8* codes;      // [M, the widths of all parts], dense and 16-byte aligned
  float* scales;  // [M]
  i64 size_m;
  TokenPart parts[kMaxTokenParts];
  // Only of a norm.
  i64 epsilon_bits = 0;    // a float's
  void* values = nullptr;  // like the codes, but unrounded
  NormOperand operands[kMaxNormSteps]{};
};

// Adjacent rows of a weight, from the start of a tile.
struct RowsToDequantize {
  WeightData weight;
  const void* bias;  // [N], or null
  i64 first_row;
  i64 size_n;
  i64 place;  // their first row in the outputs
};

// The grid's y counts the weights. The host always passes kMaxSegments.
template <int kWeights>
struct DequantizeArguments {
  void* out;     // [rows, K], dense and 16-byte aligned
  void* biases;  // [rows], with 0 where a weight has none. Null if they are not wanted
  // Only if `out` has 8 bits: what each row is to be multiplied by, and gemm_scale().
  float* scales;
  float* gemm_scale;
  RowsToDequantize rows[kWeights];

  template <class Value>
  FPX_INLINE void copy_bias(const RowsToDequantize& from, i64 row) const {
    if (biases == nullptr) return;
    static_cast<Value*>(biases)[from.place + row] =
        from.bias ? static_cast<const Value*>(from.bias)[from.first_row + row] : Value{};
  }
};

struct GatherArguments {
  const u8* codes;  // in our layout
  const float* scales;
  i64 size_n;
  const i64* indices;  // [M]
  i64 size_m;
  void* out;  // [M, K], dense and 16-byte aligned
};

// Both are 16-byte aligned.
struct CastArguments {
  const void* in;
  void* out;
  i64 count;
};

struct PackArguments {
  const u8* codes;         // [N, K], one code a byte
  const u8* block_scales;  // [N, groups] if the format has them, or each row's two-level records
  const u8* zeros;         // the same
  u8* tiles;
  i64 size_n;
  i64 size_k;
};

}  // namespace fpx

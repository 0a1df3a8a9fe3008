// Linear and dequantize on the CPU, in float32. Each is cut into jobs that any thread may run.
#pragma once

#include <string_view>

#include "codegen/format.h"

namespace fpx::cpu {

struct Weight {
  const Format* format;
  const u8* codes;
  const float* scales;
  i64 rows;   // N
  i64 depth;  // K
};

// The best that the processor has, unless ATEN_CPU_CAPABILITY asks torch for less.
std::string_view instruction_set();

class Linear {
 public:
  struct Operands {
    const float* x;  // [M, K]
    i64 x_stride;
    i64 tokens;         // M
    const float* bias;  // may be null
    float* out;         // [M, N], dense
  };

  // The result does not depend on `threads`.
  Linear(const Weight& weight, const Operands& operands, int threads);

  i64 jobs() const;
  void run(i64 first_job, i64 end_job) const;

 private:
  Weight weight_;
  Operands operands_;
  i64 job_tokens_;
  i64 job_rows_;
};

i64 dequantize_jobs(const Weight& weight);
void dequantize(const Weight& weight, float* out, i64 first_job, i64 end_job);

}  // namespace fpx::cpu

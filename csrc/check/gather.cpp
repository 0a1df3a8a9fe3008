#include "csrc/check/gather.h"

#include "csrc/check/comparison.h"

namespace fpx {

std::string check_gather(const Problem& problem, Trial& trial, Random& random) {
  // The kernel serves every N and M, so both end in a partial tile.
  constexpr i64 kSizeN = 117;
  constexpr i64 kTokens = 37;
  const SyntheticWeight weight(problem, kSizeN, random);
  std::vector<i64> indices{0, kSizeN - 1};
  while (indices.size() < kTokens) indices.push_back(static_cast<i64>(random() % kSizeN));

  const WeightData data = weight.upload(trial);
  const std::size_t bytes = kTokens * problem.size_k * info(problem.dtype).bytes;
  const GatherArguments arguments{data.codes, static_cast<const float*>(data.scales),
                                  kSizeN,     trial.input(indices),
                                  kTokens,    trial.output(bytes)};
  if (!trial.launch(kTokens, &arguments)) return kOverrun;

  const std::vector<u8> out = trial.read<u8>(arguments.out, bytes);
  Comparison comparison;
  for (i64 token = 0; token < kTokens; ++token) {
    const i64 row = indices[token];
    const float* const sample = weight.sample(row % weight.samples());
    for (i64 k = 0; k < problem.size_k; ++k) {
      const double value = double{sample[k]} * weight.factor(row);
      comparison.add(value_at(problem.dtype, out.data(), token * problem.size_k + k),
                     rounded({value, 0x1p-22 * std::abs(value)}, problem.dtype), token, k);
    }
  }
  return comparison.fault();
}

}  // namespace fpx

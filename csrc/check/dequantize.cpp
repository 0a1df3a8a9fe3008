#include "csrc/check/dequantize.h"

#include "codegen/plain_emitter.h"
#include "csrc/check/comparison.h"

namespace fpx {
namespace {

// A weight's rows from `first_row` on, at `place` in the outputs.
class RowsReference {
 public:
  RowsReference(const Problem& problem, SegmentShape shape, i64 first_row, i64 place,
                Random& random)
      : problem_(problem),
        weight_(problem, shape.size_n, random),
        bias_(shape.has_bias ? random_values(shape.size_n, random) : std::vector<float>()),
        first_row_(first_row),
        size_n_(shape.size_n - first_row),
        place_(place) {}

  i64 end() const { return place_ + size_n_; }

  RowsToDequantize upload(Trial& trial) const {
    return {weight_.upload(trial),
            bias_.empty() ? nullptr : trial.input(to_bytes(bias_, problem_.dtype)), first_row_,
            size_n_, place_};
  }

  // The output may be the size of a whole layer, so only its first and last rows come back.
  void compare(const Trial& trial, const DequantizeArguments<kMaxSegments>& arguments,
               Comparison& comparison) const {
    const i64 count = std::min(size_n_, weight_.samples());
    for (const i64 first : {place_, end() - count}) {
      const auto read = [&](const void* rows, i64 row_bytes) {
        return trial.read<u8>(static_cast<const u8*>(rows) + first * row_bytes, count * row_bytes);
      };
      const std::vector<u8> dense = read(arguments.out, problem_.size_k * problem_.input_bytes());
      const std::vector<u8> biases = read(arguments.biases, info(problem_.dtype).bytes);
      const std::vector<u8> scales = read(arguments.scales, sizeof(float));
      for (i64 i = 0; i < count; ++i) {
        const i64 row = first_row_ + first + i - place_;
        for (i64 k = 0; k < problem_.size_k; ++k) {
          comparison.add(weight_at(dense, scales, i, k), expected(row, k), row, k);
        }
        comparison.add(value_at(problem_.dtype, biases.data(), i),
                       {bias_.empty() ? 0 : bias_[row], 0}, row, problem_.size_k);
      }
    }
  }

 private:
  double weight_at(const std::vector<u8>& dense, const std::vector<u8>& scales, i64 row,
                   i64 k) const {
    const i64 index = row * problem_.size_k + k;
    if (problem_.input == InputType::same) return value_at(problem_.dtype, dense.data(), index);
    return decode_code(info(problem_.input).element, dense[place_of_byte(index)]) *
           value_at(Dtype::float32, scales.data(), row);
  }

  Expected expected(i64 row, i64 k) const {
    const std::optional<i64> sample = weight_.sample_of(row);
    if (!sample) return kUnknown;
    const double value = double{weight_.sample(*sample)[k]} * weight_.factor(row);
    if (problem_.input != InputType::same) return {value, 0};
    return rounded({value, 0x1p-22 * std::abs(value)}, problem_.dtype);
  }

  const Problem& problem_;
  SyntheticWeight weight_;
  std::vector<float> bias_;
  i64 first_row_;
  i64 size_n_;
  i64 place_;
};

}  // namespace

std::string check_dequantize(const Problem& problem, Trial& trial, Random& random) {
  // In our layout the kernel serves every N, so these have whole and partial blocks.
  std::vector<RowsReference> weights;
  if (problem.storage.is_foreign()) {
    weights.emplace_back(problem, SegmentShape{problem.segments[0].size_n, true}, 0, 0, random);
  } else {
    weights.emplace_back(problem, SegmentShape{117, true}, kTileN, 0, random);
  }
  if (problem.segments.size() > 1) {
    weights.emplace_back(problem, SegmentShape{37, false}, 0, weights.back().end(), random);
  }

  const i64 rows = weights.back().end();
  const auto floats = [&](i64 count) {
    return reinterpret_cast<float*>(trial.output(count * sizeof(float)));
  };
  DequantizeArguments<kMaxSegments> arguments{
      trial.output(rows * problem.size_k * problem.input_bytes()),
      trial.output(rows * info(problem.dtype).bytes),
      floats(rows),
      floats(1),
      {}};
  for (std::size_t i = 0; i < weights.size(); ++i) arguments.rows[i] = weights[i].upload(trial);
  if (!trial.launch(arguments, std::ssize(weights))) return kOverrun;

  Comparison comparison;
  for (const RowsReference& weight : weights) weight.compare(trial, arguments, comparison);
  if (problem.input != InputType::same) {
    comparison.add(trial.read<float>(arguments.gemm_scale, 1)[0], {gemm_scale(problem), 0}, rows,
                   0);
  }
  return comparison.fault();
}

}  // namespace fpx

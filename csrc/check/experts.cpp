#include "csrc/check/experts.h"

#include <array>
#include <numeric>

#include "codegen/experts_plan.h"
#include "csrc/check/products.h"

namespace fpx {
namespace {

// The last would be expert 1 in 32 bits.
constexpr std::array<i64, 3> kNoExpert{-1, 1 << 20, (i64{1} << 32) + 1};

// Of two experts, with a tile for each main loop that the kernel may have.
class SyntheticRouting {
 public:
  static constexpr int kExperts = 2;
  static constexpr int kPairsPerRow = 3;

  SyntheticRouting(int block_m, Random& random) : block_m_(block_m) {
    const bool is_sorted = needs_sort(block_m);
    int pairs = 0;
    const auto add_tile = [&](int expert, int count) {
      tiles_.push_back({expert, pairs, is_sorted ? count : 1});
      pairs += tiles_.back().count;
    };
    add_tile(1, block_m);
    add_tile(0, 0);
    add_tile(kExperts, std::min(block_m, 3));
    for (int quarter = 0; quarter < 3; ++quarter) add_tile(quarter % 2, quarter * block_m / 4 + 1);
    order_.resize(pairs);
    std::iota(order_.begin(), order_.end(), 0);
    if (is_sorted) std::ranges::shuffle(order_, random);
    index_.resize(pairs);
    for (const PairTile& tile : tiles_) {
      for (int i = tile.first; i < tile.first + tile.count; ++i) {
        index_[order_[i]] = tile.expert == kExperts ? kNoExpert.back() : tile.expert;
      }
    }
  }

  i64 pairs() const { return std::ssize(index_); }
  i64 tiles() const { return std::ssize(tiles_); }
  int expert_of(i64 pair) const { return expert_or_none(index_[pair], kExperts); }

  Routing upload(Trial& trial) const {
    return {trial.input(index_),
            pairs(),
            kExperts,
            kPairsPerRow,
            block_m_,
            const_cast<int*>(trial.input(order_)),
            const_cast<PairTile*>(trial.input(tiles_))};
  }

 private:
  int block_m_;
  std::vector<i64> index_;
  std::vector<int> order_;
  std::vector<PairTile> tiles_;
};

std::vector<i64> random_index(i64 pairs, i64 experts, Random& random) {
  std::vector<i64> index(pairs);
  for (i64& number : index) {
    // Expert 1 stays empty, and the first is the busiest.
    number = static_cast<i64>(random() % (1 + random() % experts));
    if (number == 1) number = kNoExpert.at(random() % kNoExpert.size());
  }
  return index;
}

}  // namespace

std::string check_grouped(const KernelSource& source, Trial& trial, Random& random) {
  constexpr i64 kExperts = SyntheticRouting::kExperts;
  const Problem& problem = source.problem;
  const auto [width, has_bias] = problem.segments[0];
  const i64 size_n = width * std::ssize(problem.segments);
  const i64 expert_rows = ceil_div(size_n, kTileN) * kTileN;
  const SyntheticRouting routing(source.launch.block_m, random);
  const Activations x(problem, random);
  const SegmentReference weights(source, {kExperts * expert_rows, false}, x, random);
  const std::vector<float> biases = random_values(has_bias ? kExperts * size_n : 0, random);

  LinearArguments<kMaxSegments> rows{nullptr, 0, routing.pairs(), {}, {}, {}};
  x.upload(trial, problem, rows);
  ExpertsArguments<2> arguments{routing.upload(trial),
                                {rows.x, rows.x_stride, rows.size_m, {}, {}, {}}};
  const i64 bytes = routing.pairs() * width * info(problem.dtype).bytes;
  Segment all = weights.upload(trial, problem.dtype);
  all.bias = has_bias ? trial.input(to_bytes(biases, problem.dtype)) : nullptr;
  all.out = trial.output(bytes);
  place_segments(problem, all, arguments);
  if (!trial.launch(routing.tiles() * source.launch.block_m, &arguments)) return kOverrun;

  const auto expected_row = [&](i64 expert, i64 token) {
    const auto product = [&](i64 row) {
      const Expected sum = weights.at(token, expert * expert_rows + row);
      const double bias = has_bias ? biases[expert * size_n + row] : 0;
      return Expected{sum.value + bias, sum.allowance + 0x1p-22 * std::abs(bias)};
    };
    std::vector<Expected> outputs(width);
    for (i64 row = 0; expert < kExperts && row < width; ++row) {
      outputs[row] = rounded(apply(problem.epilogue, product(row), product(size_n - width + row)),
                             problem.dtype);
    }
    return outputs;
  };
  const std::vector<u8> out = trial.read<u8>(all.out, bytes);
  std::vector<std::vector<Expected>> known((kExperts + 1) * kTokenPeriod);
  Comparison comparison;
  for (i64 pair = 0; pair < routing.pairs(); ++pair) {
    const i64 token = pair / SyntheticRouting::kPairsPerRow % kTokenPeriod;
    std::vector<Expected>& expected = known[routing.expert_of(pair) * kTokenPeriod + token];
    if (expected.empty()) expected = expected_row(routing.expert_of(pair), token);
    for (i64 row = 0; row < width; ++row) {
      comparison.add(value_at(problem.dtype, out.data(), pair * width + row), expected[row], pair,
                     row);
    }
  }
  return comparison.fault();
}

std::string check_sort(Trial& trial, Random& random) {
  constexpr i64 kPairs = 5003;  // more than one batch of each thread
  constexpr i64 kExperts = 5;
  const std::vector<i64> index = random_index(kPairs, kExperts, random);
  Routing routing{trial.input(index), kPairs, kExperts, 1, 48, nullptr, nullptr};
  routing.order = reinterpret_cast<int*>(trial.output(kPairs * sizeof(int)));
  routing.tiles =
      reinterpret_cast<PairTile*>(trial.output(routing.tile_count() * sizeof(PairTile)));
  if (!trial.launch(kExperts + 1, &routing)) return kOverrun;

  const std::vector<int> order = trial.read<int>(routing.order, kPairs);
  std::vector<int> uses(kPairs);
  for (const PairTile& tile : trial.read<PairTile>(routing.tiles, routing.tile_count())) {
    if (tile.count < 0 || tile.count > routing.block_m) return "a tile has an impossible size";
    for (i64 place = tile.first; place < i64{tile.first} + tile.count; ++place) {
      if (place < 0 || place >= kPairs || order[place] < 0 || order[place] >= kPairs ||
          expert_or_none(index[order[place]], kExperts) != tile.expert) {
        return "a tile has a pair that is not its expert's";
      }
      ++uses[order[place]];
    }
  }
  return std::ranges::count(uses, 1) == kPairs ? "" : "not every pair is in exactly one tile";
}

std::string check_sum(const Problem& problem, Trial& trial, Random& random) {
  constexpr i64 kTokens = 3;
  constexpr i64 kSlots = 10;  // more than one batch
  constexpr i64 kExperts = 4;
  const i64 width = problem.output_width(0);
  const std::vector<i64> index = random_index(kTokens * kSlots, kExperts, random);
  const std::vector<float> products = random_values(kTokens * kSlots * width, random);
  const std::vector<float> weights = random_values(kTokens * kSlots, random);
  const i64 bytes = kTokens * width * info(problem.dtype).bytes;
  Comparison comparison;
  for (const Dtype of_weights : {Dtype::float32, problem.dtype}) {
    const SumArguments arguments{trial.input(to_bytes(products, problem.dtype)),
                                 trial.output(bytes),
                                 trial.input(index),
                                 trial.input(to_bytes(weights, of_weights)),
                                 of_weights == Dtype::float32,
                                 kTokens,
                                 kSlots,
                                 kExperts};
    if (!trial.launch(kTokens * width, &arguments)) return kOverrun;
    const std::vector<u8> out = trial.read<u8>(arguments.out, bytes);
    for (i64 item = 0; item < kTokens * width; ++item) {
      const i64 token = item / width;
      double sum = 0;  // exact in float32 too, as the values have few bits
      for (i64 pair = token * kSlots; pair < (token + 1) * kSlots; ++pair) {
        if (expert_or_none(index[pair], kExperts) == kExperts) continue;
        sum += double{weights[pair]} * products[pair * width + item % width];
      }
      comparison.add(value_at(problem.dtype, out.data(), item), rounded({sum, 0}, problem.dtype),
                     token, item % width);
    }
  }
  return comparison.fault();
}

}  // namespace fpx

// The experts op on a GPU. Its grids and its scratch memory follow from the shapes alone.
#include <algorithm>
#include <stdexcept>

#include "codegen/experts_plan.h"
#include "csrc/ops/experts.h"
#include "csrc/ops/matrix.h"

namespace fpx::ops {
namespace {

Problem problem_of(const ExpertsCall& call) {
  Problem problem = call.weight.problem(call.dtype(), false);
  problem.segments = {};
  for (i64 i = 0; i < call.operands(); ++i) {
    problem.segments.push_back({call.output_width(), call.bias.has_value()});
  }
  problem.epilogue = call.epilogue;
  problem.experts = call.routing_weights ? Experts::summed : Experts::apart;
  return problem;
}

class GpuExperts final : public TorchCaller {
 public:
  GpuExperts(const ExpertsCall& call, const Tensor& products)
      : TorchCaller(call.x.device()),
        call_(call),
        products_(products),
        problem_(problem_of(call)),
        plan_(gpu().plan(problem_, experts_m(call.tokens(), call.slots(), call.experts()), *this)) {
  }

  void plan_and_run(const Tensor* sums) const {
    if (plan_.path == Kind::expert_by_expert) {
      if (gpu().driver().is_capturing(stream())) {
        throw std::runtime_error(
            "the experts' kernels failed on this GPU, and what takes their place cannot be "
            "captured in a graph");
      }
      run_expert_by_expert(call_, products_, sums);
      return;
    }
    const i64 value_bytes = problem_.input_bytes();
    const i64 stride = make_matrix(call_.x, problem_.size_k % 8 == 0 ? 16 / value_bytes : 1);
    const i64 token_bytes = (call_.shares_x() ? 1 : call_.slots()) * stride * value_bytes;
    // Half of the grid is left for tiles that are not full.
    const i64 most_tokens =
        std::max<i64>(std::min(kernel(plan_.path).launch.max_tokens() / 2 / call_.slots(),
                               (i64{1} << 31) / token_bytes),
                      1);
    for (i64 first = 0; first < call_.tokens(); first += most_tokens) {
      multiply(call_.x.data<u8>() + first * token_bytes, stride, first * call_.slots(),
               std::min(most_tokens, call_.tokens() - first) * call_.slots());
    }
    if (sums != nullptr) sum_slots(*sums);
  }

 private:
  const LoadedKernel& kernel(Kind kind) const {
    return *plan_.kernels[std::ranges::find(plan_.launches, kind, &Launch::kind)->kernel];
  }

  void multiply(const u8* x, i64 stride, i64 first_pair, i64 pairs) const {
    const LoadedKernel& gemm = kernel(plan_.path);
    ExpertsArguments<2> arguments{
        {call_.index.data<i64>() + first_pair, pairs, call_.experts(),
         call_.shares_x() ? call_.slots() : 1, gemm.launch.block_m, nullptr, nullptr},
        {x, stride, pairs, {}, {}, {}}};
    Routing& routing = arguments.routing;
    std::optional<Tensor> scratch;
    if (needs_sort(gemm.launch.block_m)) {
      const i64 words = routing.tile_count() * i64{sizeof(PairTile) / sizeof(int)} + pairs;
      scratch = Tensor::empty(dims(words), aoti_torch_dtype_int32(), call_.x.device());
      routing.tiles = scratch->data<PairTile>();
      routing.order = scratch->data<int>() + (words - pairs);
      launch(kernel(Kind::sort_pairs), routing.experts + 1, &routing);
    }
    const i64 out_bytes = first_pair * call_.output_width() * problem_.input_bytes();
    place_segments(problem_,
                   {call_.weight.data(), address_of(call_.bias), products_.data<u8>() + out_bytes},
                   arguments);
    launch(gemm, routing.tile_count() * routing.block_m, &arguments);
  }

  void sum_slots(const Tensor& sums) const {
    const Tensor& weights = call_.routing_weights.value();  // NOLINT(*-optional-access)
    const SumArguments arguments{products_.data(),
                                 sums.data(),
                                 call_.index.data<i64>(),
                                 weights.data(),
                                 weights.dtype() == aoti_torch_dtype_float32(),
                                 call_.tokens(),
                                 call_.slots(),
                                 call_.experts()};
    launch(kernel(Kind::sum_slots), sums.count(), &arguments);
  }

  const ExpertsCall& call_;
  const Tensor& products_;
  Problem problem_;
  const LoadedPlan& plan_;
};

}  // namespace

void run_experts_on_gpu(const ExpertsCall& call, const Tensor& products, const Tensor* sums) {
  GpuExperts(call, products).plan_and_run(sums);
}

}  // namespace fpx::ops

// torch_fpx_backend._core: the generator, the compilers and the cache. It does not use torch.

#include <vector>

#include "codegen/experts_plan.h"
#include "codegen/plain_emitter.h"
#include "codegen/plan.h"
#include "codegen/requantize_emitter.h"
#include "codegen/vendor_plan.h"
#include "csrc/base/log.h"
#include "csrc/bindings/bindings.h"
#include "csrc/dispatch/gpu.h"
#include "csrc/runtime/build.h"

namespace fpx {
namespace {

void log_to_python(LogLevel level, std::string_view message) {
  const py::gil_scoped_acquire gil;
  // A path in the message need not be UTF-8.
  const py::object text = py::bytes(message).attr("decode")("utf-8", "replace");
  if (level == LogLevel::progress) {
    py::module_::import("torch_fpx_backend._base.logs").attr("show_progress")(text);
    return;
  }
  py::module_::import("logging")
      .attr("getLogger")("torch_fpx_backend.kernels")
      .attr("log")(static_cast<int>(level), "%s", text);
}

Problem make_problem(std::string_view format, std::string_view dtype, i64 size_k,
                     const std::vector<std::pair<i64, bool>>& segments, std::string_view epilogue,
                     std::string_view input, bool has_gate, bool has_residual, bool concatenates,
                     std::string_view output, bool has_low_rank, i64 left_margin, i64 right_margin,
                     std::string_view norm) {
  Problem problem{&in_order(find_format(format)),
                  find_dtype(dtype),
                  size_k,
                  {},
                  find_epilogue(epilogue),
                  {},
                  find_input(input),
                  has_gate,
                  has_residual,
                  concatenates,
                  find_input(output),
                  has_low_rank,
                  {left_margin, right_margin}};
  problem.norm = parse_norm(norm, false);
  for (const auto& [size_n, has_bias] : segments) problem.segments.push_back({size_n, has_bias});
  validate(problem);
  return problem;
}

Problem experts_problem(std::string_view format, std::string_view dtype, i64 size_k, i64 size_n,
                        bool has_bias, std::string_view epilogue, bool sums) {
  Problem problem{&find_format(format), find_dtype(dtype), size_k, {}, find_epilogue(epilogue)};
  const int operands = info(problem.epilogue).operands;
  for (int i = 0; i < operands; ++i) problem.segments.push_back({size_n / operands, has_bias});
  problem.experts = sums ? Experts::summed : Experts::apart;
  validate(problem);
  return problem;
}

void bind_generator(py::module_& module) {
  py::enum_<Vendor>(module, "Vendor").value("amd", Vendor::amd).value("nvidia", Vendor::nvidia);
  py::enum_<Kind>(module, "Kind")
      .value("encode", Kind::encode)
      .value("decode", Kind::decode)
      .value("pack", Kind::pack);

  py::class_<Target>(module, "Target")
      .def(py::init(&target_in_use))
      .def_readonly("name", &Target::name)
      .def_property_readonly("unit", [](const Target& target) { return target.family->unit.name; })
      .def("portable_twin", portable_twin)
      .def_property_readonly("family", [](const Target& target) { return target.family->name; })
      .def_property_readonly("lanes", [](const Target& t) { return t.family->hardware.lanes; })
      .def_property_readonly("vendor", [](const Target& target) { return target.family->vendor; });
  module.attr("MAX_INPUT_NORM_STEPS") = kMaxInputNormSteps;
  module.attr("MAX_NORMALIZED_K") = kMaxNormalizedK;
  module.attr("RANK_STEP") = kRankStep;
  py::class_<Problem>(module, "Problem")
      .def(py::init(&make_problem), "format"_a, "dtype"_a, "size_k"_a, "segments"_a,
           "epilogue"_a = "identity", "input"_a = "", "has_gate"_a = false,
           "has_residual"_a = false, "concatenates"_a = false, "output"_a = "",
           "has_low_rank"_a = false, "left_margin"_a = 0, "right_margin"_a = 0, "norm"_a = "");
  py::class_<SmallMConfig>(module, "SmallMConfig")
      .def(py::init<int, int, int, int, bool, int>(), "block_m"_a, "n_tiles"_a, "waves"_a,
           "stages"_a, "early_pdl"_a = false, "split_k"_a = 1)
      .def_readonly("block_m", &SmallMConfig::block_m)
      .def_readonly("n_tiles", &SmallMConfig::n_tiles)
      .def("__str__", py::overload_cast<const SmallMConfig&>(describe));
  py::class_<TiledConfig>(module, "TiledConfig")
      .def(py::init<int, int, int, int, int, bool, int>(), "block_m"_a, "n_tiles"_a, "waves"_a,
           "stage_steps"_a, "copy_stages"_a = 0, "ping_pong"_a = false, "split_k"_a = 1)
      .def_readonly("block_m", &TiledConfig::block_m)
      .def_readonly("n_tiles", &TiledConfig::n_tiles)
      .def_readonly("waves", &TiledConfig::waves)
      .def("__str__", py::overload_cast<const TiledConfig&>(describe));
  py::class_<WarpgroupConfig>(module, "WarpgroupConfig")
      .def(py::init<int, int, int, int>(), "block_m"_a, "n_tiles"_a, "waves"_a, "split_k"_a)
      .def_readonly("block_m", &WarpgroupConfig::block_m)
      .def_readonly("split_k", &WarpgroupConfig::split_k)
      .def("__str__", py::overload_cast<const WarpgroupConfig&>(describe));
  py::class_<Schedule>(module, "Schedule")
      .def_property_readonly("grid",
                             [](const Schedule& s) { return std::pair{s.grid.x, s.grid.y}; })
      .def_property_readonly(
          "reduction", [](const Schedule& s) { return std::pair{s.reduction.x, s.reduction.y}; })
      .def_readonly("whole_tiles", &Schedule::whole_tiles)
      .def_readonly("scratch_bytes", &Schedule::scratch_bytes);
  py::class_<KernelSource>(module, "KernelSource")
      .def_readonly("name", &KernelSource::name)
      .def_readonly("target", &KernelSource::target)
      .def_readwrite("text", &KernelSource::text)
      .def_readonly("rounds_weights", &KernelSource::rounds_weights)
      .def_readonly("properties", &KernelSource::properties)
      .def_property_readonly("threads", [](const KernelSource& s) { return s.launch.threads; })
      .def_property_readonly("shared_bytes",
                             [](const KernelSource& s) { return s.launch.shared_bytes; })
      .def_property_readonly("max_tokens",
                             [](const KernelSource& s) { return s.launch.max_tokens(); })
      .def(
          "schedule",
          [](const KernelSource& source, i64 size_m, std::optional<i64> whole_tiles) {
            return source.launch.schedule(size_m, whole_tiles);
          },
          "size_m"_a, "whole_tiles"_a = py::none())
      .def("grid",
           [](const KernelSource& source, i64 size_m) {
             const Grid grid = source.launch.grid(size_m);
             return std::pair{grid.x, grid.y};
           })
      .def("__str__", py::overload_cast<const KernelSource&>(describe));

  module.def("fused_obstacle", fused_obstacle);
  module.def("choose_small_m_config", choose_small_m_config);
  module.def("choose_tiled_config", choose_tiled_config);
  module.def("tiled_configs", tiled_configs);
  module.def("emit_tiled", emit_tiled);
  module.def("emit_small_m", emit_small_m);
  module.def(
      "emit_conversion",
      [](Kind conversion, const Format& format, const Target& target, std::string_view dtype) {
        return emit_conversion(conversion, format, target, find_dtype(dtype));
      },
      "conversion"_a, "format"_a, "target"_a, "dtype"_a = "float32");
  module.def("warpgroup_configs", warpgroup_configs);
  module.def("emit_warpgroup", emit_warpgroup);
  module.def("emit_defaults", emit_defaults);
  module.def("emit_epilogue",
             [](const Problem& problem, std::size_t segment, const Target& target) {
               return emit_epilogue(problem, segment, target,
                                    problem.output_width(segment) - problem.margins.total());
             });
  module.def(
      "emit_round_tokens",
      [](std::string_view dtype, const std::vector<i64>& widths, std::string_view type,
         const Target& target, std::string_view norm, bool keeps_values) {
        return emit_round_tokens(rounding_problem(find_dtype(dtype), widths, find_input(type),
                                                  parse_norm(norm, keeps_values)),
                                 target);
      },
      "dtype"_a, "widths"_a, "type"_a, "target"_a, "norm"_a = "", "keeps_values"_a = false);
  module.def("emit_dequantize", emit_dequantize);
  module.def("emit_gather", emit_gather);
  module.def("emit_permute", [](std::string_view dtype, const Target& target) {
    return emit_permute(find_dtype(dtype), target);
  });
  module.def("emit_requantize",
             [](std::string_view format, i64 size_k, std::string_view type, const Target& target) {
               return emit_requantize(
                   requantizing_problem(find_format(format), size_k, find_input(type)), target);
             });
  module.def("emit_likely", emit_likely, "problem"_a, "target"_a, "size_m"_a, "autotune"_a = false);
  module.def("emit_all", emit_all);
  module.def("activation_type", [](std::string_view kind, const Target* target) {
    return info(choose_input(kind, target)).name;
  });
  module.def("format_of", [](std::string_view type) { return format_of(find_input(type)).name; });
  module.def("multiplies_as_stored", [](std::string_view format, std::string_view type) {
    return multiplies_as_stored(find_format(format), find_input(type));
  });
  module.attr("MAX_SEGMENTS") = kMaxSegments;
  const py::dict epilogues;
  module.attr("EPILOGUES") = epilogues;
  for (const EpilogueInfo& row : all_epilogues()) {
    epilogues[py::cast(row.name)] = py::make_tuple(row.activation, row.operands);
  }
}

void bind_plans(py::module_& module) {
  py::enum_<VendorGemm>(module, "VendorGemm")
      .value("wide", VendorGemm::wide)
      .value("scaled", VendorGemm::scaled)
      .value("unscaled", VendorGemm::unscaled);
  py::class_<WeightRows>(module, "WeightRows")
      .def_readonly("segment", &WeightRows::segment)
      .def_readonly("first_row", &WeightRows::first_row)
      .def_readonly("size_n", &WeightRows::size_n)
      .def_readonly("place", &WeightRows::place);
  py::class_<Launch>(module, "Launch")
      .def_property_readonly("kind", [](const Launch& launch) { return name_of(launch.kind); })
      .def_readonly("kernel", &Launch::kernel)
      .def_readonly("rows", &Launch::rows);
  py::class_<PlanSource>(module, "PlanSource")
      .def_property_readonly("label", &PlanSource::label)
      .def_readonly("launches", &PlanSource::launches)
      .def_readonly("kernels", &PlanSource::kernels)
      .def_readonly("dense_rows", &PlanSource::dense_rows);
  module.def("emit_plans", emit_plans, "problem"_a, "target"_a, "size_m"_a, "autotune"_a = false);
  module.def("experts_problem", experts_problem, "format"_a, "dtype"_a, "size_k"_a, "size_n"_a,
             "has_bias"_a = false, "epilogue"_a = "identity", "sums"_a = false);
  module.def("experts_m", experts_m, "tokens"_a, "slots"_a, "experts"_a);
  module.def("leading_gemm", leading_gemm);
  module.attr("MAX_NORM_STEPS") = kMaxNormSteps;
  module.attr("MAX_TOKEN_PARTS") = kMaxTokenParts;
  module.attr("MAX_ROUNDED_N") = kMaxRoundedN;
  module.attr("MAX_DENSE_ROWS") = kMaxDenseRows;
}

}  // namespace
}  // namespace fpx

PYBIND11_MODULE(_core, module) {
  fpx::set_log_sink(fpx::log_to_python);
  fpx::bind_formats(module);
  fpx::bind_generator(module);
  fpx::bind_plans(module);
  fpx::bind_cache(module);
  fpx::bind_isa(module);
  fpx::bind_devices(module);
}

#include "codegen/instantiate.h"

#include <fmt/format.h>

#include "codegen/device_headers.h"

namespace fpx {
namespace {

using fmt::arg;

constexpr std::string_view kPreamble = R"(#define FPX_HAS_PDL {has_pdl:d}
#define FPX_FP8_ENCODING {fp8_encoding}

namespace fpx {{
constexpr int kLanes = {lanes};
}}

)";

constexpr std::string_view kInstantiation = R"(
namespace fpx {{

struct Spec {{
  FPX_INLINE static constexpr Layout layout() {{
    return {layout};  // {format}
  }}
  static constexpr bool kHasPairTable = {has_pair_table};
  static constexpr int kThreads = {threads};{members}
}};

}}  // namespace fpx

FPX_KERNEL({bounds}){attributes} {name}({parameters}) {{
  fpx::{function}<fpx::Spec>({arguments});
}}
)";

constexpr std::string_view kStorageMember = R"(
  FPX_INLINE static constexpr Storage storage() {{
    return {{Packing::{packing}, {row_stride}, {k_stride}, {aligned},
            {row_scales}, {block_scales}, {zeros},
            ZeroKind::{zero_kind}, {scale_block_n}, {scale_block_k}}};
  }})";

constexpr std::string_view kOutputMembers = R"(
  using Value = {value};
  using Epilogue = {epilogue};
  static constexpr bool kHasGate = {has_gate};
  static constexpr bool kHasResidual = {has_residual};
  static constexpr int kConcatenatedN = {concatenated_n};)";

std::string spell(const Layout& layout) {
  const Element element = layout.element;
  return fmt::format(
      "{{{{{}, {}, Encoding{{{}}}, Table{{{}}}}}, ScaleType::{}, {}, ZeroKind::{},\n"
      "            ScaleType::{}, {}}}",
      element.exponent_bits, element.mantissa_bits, static_cast<int>(element.encoding),
      static_cast<int>(element.table), name_of(layout.block_scale), layout.group_size,
      name_of(layout.zero_kind), name_of(layout.zero_point_type), layout.field_bits);
}

std::string spell(const StridedScales& scales) {
  return fmt::format("{{ScaleType::{}, {}, {}, {}}}", name_of(scales.type), scales.row_stride,
                     scales.k_stride, scales.swizzled);
}

std::string storage_member(const Storage& storage) {
  if (!storage.is_foreign()) return {};
  return fmt::format(
      kStorageMember, arg("packing", name_of(storage.packing)),
      arg("row_stride", storage.row_stride), arg("k_stride", storage.k_stride),
      arg("aligned", storage.has_aligned_rows), arg("row_scales", spell(storage.row_scales)),
      arg("block_scales", spell(storage.block_scales)), arg("zeros", spell(storage.zeros)),
      arg("zero_kind", name_of(storage.zero_kind)), arg("scale_block_n", storage.scale_block_n),
      arg("scale_block_k", storage.scale_block_k));
}

std::string join_headers(const Template& kernel, const Problem& problem, const Target& target) {
  const std::string_view vendor =
      target.family->vendor == Vendor::amd ? "arch/amd/amd.h" : "arch/nvidia/nvidia.h";
  if (kernel.unit == nullptr) return join_device_headers({vendor, kernel.header});
  const std::string_view tile =
      problem.storage.is_foreign() ? "weights/foreign_tile.h" : "weights/own_tile.h";
  std::vector headers{vendor, kernel.unit->header, tile, kernel.header};
  headers.insert(headers.end(), kernel.parts.begin(), kernel.parts.end());
  if (kernel.has_pair_table) headers.emplace_back("weights/pair_table.h");
  return join_device_headers(headers);
}

}  // namespace

KernelSource instantiate(const Template& kernel, const Problem& problem, const Target& target,
                         int threads) {
  const std::string_view format = problem.format_name();
  std::string bounds = std::to_string(threads);
  std::string parameters = fmt::format("const fpx::{} args", kernel.arguments);
  const bool takes_map = kernel.kind == Kind::warpgroup;
  if (kernel.resident_blocks > 0) bounds += fmt::format(", {}", kernel.resident_blocks);
  if (takes_map) {
    parameters =
        fmt::format("__grid_constant__ {}, __grid_constant__ const fpx::TensorMap map", parameters);
  }
  const std::string attributes =
      kernel.cluster_blocks == 1
          ? ""
          : fmt::format(" __cluster_dims__({}, 1, 1)", kernel.cluster_blocks);
  const std::string name = fmt::format("fpx_{}_{}", name_of(kernel.kind), format);
  const std::string instantiation = fmt::format(
      kInstantiation, arg("layout", spell(problem.layout())), arg("format", format),
      arg("threads", threads), arg("members", storage_member(problem.storage) + kernel.members),
      arg("name", name), arg("bounds", bounds), arg("attributes", attributes),
      arg("parameters", parameters), arg("arguments", takes_map ? "args, map" : "args"),
      arg("function", name_of(kernel.kind)), arg("has_pair_table", kernel.has_pair_table));
  const auto fp8_encoding = static_cast<int>(info(target.family->fp8).element.encoding);
  KernelSource source{.kind = kernel.kind,
                      .problem = problem,
                      .name = name,
                      .target = target,
                      .text = fmt::format(kPreamble, arg("lanes", target.family->hardware.lanes),
                                          arg("has_pdl", target.family->has_pdl),
                                          arg("fp8_encoding", fp8_encoding)) +
                              join_headers(kernel, problem, target) + instantiation,
                      .properties = {{"kernel", std::string(name_of(kernel.kind))},
                                     {"target", target.name},
                                     {"format", std::string(format)}},
                      .launch = {.threads = threads},
                      .rounds_weights = kernel.rounds_weights};
  if (problem.storage.is_foreign()) {
    source.properties.emplace_back("packing", name_of(problem.storage.packing));
  }
  return source;
}

std::string output_members(const Problem& problem) {
  const bool is_wider = problem.concatenates || problem.margins.total() > 0;
  return fmt::format(kOutputMembers, arg("value", info(problem.dtype).device_type),
                     arg("epilogue", info(problem.epilogue).device_type),
                     arg("has_gate", problem.has_gate), arg("has_residual", problem.has_residual),
                     arg("concatenated_n", is_wider ? problem.output_width(0) : 0));
}

void describe_input(KernelSource& source) {
  if (source.problem.input == InputType::same) return;
  source.properties.emplace_back("activations", info(source.problem.input).name);
}

void describe_norm(KernelSource& source) {
  const Norm& norm = source.problem.norm;
  if (norm) source.properties.emplace_back("norm", norm.kind == NormKind::layer ? "layer" : "rms");
}

void describe_epilogue(KernelSource& source) {
  const Problem& problem = source.problem;
  source.properties.emplace_back(
      "epilogue",
      fmt::format("{}{}{}{}{}", info(problem.epilogue).name, problem.has_gate ? ",gate" : "",
                  problem.has_residual ? ",residual" : "",
                  problem.concatenates ? ",concatenated" : "",
                  problem.margins.total() > 0 ? ",joined" : ""));
}

}  // namespace fpx

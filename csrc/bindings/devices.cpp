#include <pybind11/functional.h>

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <vector>

#include "csrc/bindings/bindings.h"
#include "csrc/check/check.h"
#include "csrc/cpu/weight.h"
#include "csrc/dispatch/budget.h"
#include "csrc/dispatch/gpu.h"
#include "csrc/runtime/launch.h"

namespace fpx {
namespace {

// A segment is the words of struct Segment.
using Segments = std::vector<std::array<std::uintptr_t, sizeof(Segment) / 8>>;

using FusedWords = std::array<std::uintptr_t, sizeof(EpilogueInputs) / 8>;

using RunPath = std::function<bool(std::string_view, std::string_view)>;

// For tuning and for tests, which own the memory.
void launch(const Gpu& gpu, const LoadedKernel& kernel, std::uintptr_t x, i64 x_stride, i64 size_m,
            const Segments& segments, std::uintptr_t stream, const FusedWords& fused,
            std::uintptr_t scratch) {
  if (segments.size() > kMaxSegments) throw std::invalid_argument("there are too many segments");
  LinearArguments<kMaxSegments> arguments{std::bit_cast<const void*>(x),        x_stride, size_m,
                                          std::bit_cast<EpilogueInputs>(fused), {},       {}};
  for (std::size_t i = 0; i < segments.size(); ++i) {
    arguments.segment[i] = std::bit_cast<Segment>(segments[i]);
  }
  // Freeing it waits for the GPU, so a benchmark or a captured graph brings its own.
  const Schedule schedule = kernel.launch.schedule(size_m);
  const i64 bytes = scratch == 0 ? schedule.scratch_bytes : 0;
  const DeviceMemory own = bytes > 0 ? gpu.driver().allocate(bytes) : nullptr;
  launch_linear(gpu.driver(), kernel, std::bit_cast<Stream>(stream), arguments, schedule,
                own ? own.get() : std::bit_cast<u8*>(scratch));
}

void launch_fused(Gpu& gpu, const Problem& problem, std::uintptr_t x, i64 x_stride, i64 size_m,
                  const Segments& segments, std::uintptr_t stream) {
  if (segments.size() != problem.segments.size()) {
    throw std::invalid_argument("the problem has another number of segments");
  }
  const LoadedPlan& plan =
      gpu.plan(problem, size_m, PlainCaller(gpu.driver(), std::bit_cast<Stream>(stream)));
  if (plan.path == Kind::vendor_gemm) throw std::runtime_error("this call needs the vendor's GEMM");
  launch(gpu, *plan.kernels.front(), x, x_stride, size_m, segments, stream, {}, 0);
}

// For tests of the timing. `run` queues a path's work on the stream, or returns false.
const LoadedPlan& plan_timed(Gpu& gpu, const Problem& problem, i64 size_m, const RunPath& run,
                             bool tunes, std::uintptr_t stream, std::uintptr_t x,
                             std::size_t x_bytes) {
  struct Timed final : PlainCaller {
    Timed(const Driver& driver, Stream stream, const RunPath& function, bool tunes,
          std::span<const u8> x)
        : PlainCaller(driver, stream), queue(function), tuning(tunes), input(x) {}
    bool wants_tuning() const override { return tuning; }
    bool allows_timing() const override { return true; }
    bool vendor_accepts(const LoadedPlan& plan) const override {
      return queue(name_of(plan.path), plan.config);
    }
    void run(const LoadedPlan& plan) const override {
      if (!queue(name_of(plan.path), plan.config)) throw std::runtime_error("it cannot run");
    }
    std::span<const u8> activations() const override { return input; }
    const RunPath& queue;
    bool tuning;
    std::span<const u8> input;
  };
  return gpu.plan(problem, size_m,
                  Timed(gpu.driver(), std::bit_cast<Stream>(stream), run, tunes,
                        {std::bit_cast<const u8*>(x), x_bytes}));
}

std::string check_afresh(Gpu& gpu, const KernelSource& source) {
  return find_fault(source, gpu.load_unchecked(source), gpu.driver(),
                    PlainCaller(gpu.driver(), nullptr));
}

}  // namespace

void bind_devices(py::module_& module) {
  py::class_<RuntimeDescription>(module, "Runtime")
      .def(py::init(
          [](Vendor vendor) { return vendor == Vendor::amd ? describe_hip() : describe_cuda(); }))
      .def_readonly("path", &RuntimeDescription::path)
      .def_readonly("version", &RuntimeDescription::version)
      .def_readonly("devices", &RuntimeDescription::devices)
      .def_readonly("error", &RuntimeDescription::error);
  py::class_<LoadedPlan>(module, "Plan")
      .def_property_readonly("path", [](const LoadedPlan& plan) { return name_of(plan.path); })
      .def_readonly("config", &LoadedPlan::config)
      .def_property_readonly("has_lost_dequantizer",
                             [](const LoadedPlan& plan) {
                               return plan.is_last_resort() && plan.kernels.front() == nullptr;
                             })
      .def_readonly("reason", &LoadedPlan::reason);
  py::class_<LoadedKernel>(module, "LoadedKernel").doc() = "For Gpu.launch.";

  py::class_<Gpu>(module, "Gpu")
      .def_static("get", Gpu::get, py::return_value_policy::reference, ReleasesGil())
      .def_property_readonly("name", [](const Gpu& gpu) { return gpu.description().name; })
      .def_property_readonly("target", &Gpu::target)
      .def("known_plan", &Gpu::known_plan, "problem"_a, "size_m"_a, "allows_timing"_a,
           "autotune"_a = false, py::return_value_policy::reference)
      .def("plan_timed", plan_timed, "problem"_a, "size_m"_a, "run"_a, "autotune"_a = false,
           "stream"_a = 0, "x"_a = 0, "x_bytes"_a = 0, py::return_value_policy::reference)
      .def("find_fault", check_afresh, ReleasesGil())
      .def("load_unchecked", &Gpu::load_unchecked, ReleasesGil())
      .def("launch", launch, "kernel"_a, "x"_a, "x_stride"_a, "size_m"_a, "segments"_a, "stream"_a,
           "extras"_a = FusedWords{}, "scratch"_a = 0, ReleasesGil())
      .def("launch_fused", launch_fused, "problem"_a, "x"_a, "x_stride"_a, "size_m"_a, "segments"_a,
           "stream"_a, ReleasesGil());
  module.def("times_paths", times_paths);
  module.def("seconds_left_to_compile", seconds_left_to_compile);
  module.def("spend_on_timing", spend_on_timing);
  module.def("cpu_instruction_set", [] { return cpu::kernels().name; });
}

}  // namespace fpx

#include "csrc/bindings/cache.h"

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "csrc/runtime/build.h"
#include "csrc/runtime/compiler.h"
#include "csrc/runtime/disk_cache.h"
#include "csrc/runtime/library_search.h"

namespace fpx {

namespace py = pybind11;
using ReleasesGil = py::call_guard<py::gil_scoped_release>;

void bind_cache(py::module_& module) {
  py::register_exception<LibraryNotFound>(module, "LibraryNotFound", PyExc_RuntimeError);
  py::class_<CacheEntry>(module, "CacheEntry")
      .def_readonly("properties", &CacheEntry::properties)
      .def_readonly("recipe", &CacheEntry::recipe)
      .def_readonly("source", &CacheEntry::source)
      .def_property(
          "binary", [](const CacheEntry& e) { return py::bytes(e.binary); },
          [](CacheEntry& e, const py::bytes& binary) { e.binary = binary; });
  py::class_<BuiltKernel>(module, "BuiltKernel")
      .def_readonly("key", &BuiltKernel::key)
      .def_readonly("entry", &BuiltKernel::entry)
      .def_readonly("was_cached", &BuiltKernel::was_cached)
      .def_readonly("write_error", &BuiltKernel::write_error);

  module.def("set_package_directories", set_package_directories);
  module.def("compiler_path", [](Vendor vendor) { return compiler_for(vendor).path(); });
  module.def("describe_comgr", [] { return std::pair{comgr().path(), comgr().processors()}; });
  module.def("build", build, ReleasesGil());
  module.def("cache_directory", cache_directory);
  module.def("cached_keys", cached_keys);
  module.def("read_entry", read_entry);
  module.def("write_entry", write_entry);
  module.def("disassemble_amd", [](const Target& target, std::string_view code_object) {
    return comgr().disassemble(target, code_object);
  });
}

}  // namespace fpx

// The run-time compilers: hipRTC and NVRTC. Neither needs a GPU.
#pragma once

#include <stdexcept>
#include <string>

#include "codegen/emitter.h"
#include "csrc/runtime/comgr.h"

namespace fpx {

// The compiler ran, and refused the source.
struct CompileError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Compiler {
 public:
  virtual ~Compiler() = default;

  virtual std::string path() const = 0;

  // All that decides a binary besides its source: the libraries, the flags and the environment.
  virtual std::string recipe(const Target& target) const = 0;

  // Throws std::invalid_argument for a target that this compiler does not know.
  virtual std::string compile(const KernelSource& source) const = 0;
};

// Throws LibraryNotFound where it is not installed.
const Compiler& compiler_for(Vendor vendor);

// The one that hipRTC uses.
const Comgr& comgr();

}  // namespace fpx

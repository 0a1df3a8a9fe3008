#include "csrc/runtime/build.h"

#include <fmt/format.h>

#include <chrono>
#include <stdexcept>
#include <utility>

#include "csrc/runtime/compiler.h"
#include "csrc/runtime/disk_cache.h"
#include "csrc/runtime/log.h"

namespace fpx {

BuiltKernel build(const KernelSource& source) {
  const Compiler& compiler = compiler_for(source.target.family->vendor);
  const std::string recipe = compiler.recipe(source.target);
  const std::string key = cache_key(recipe, source.text);
  if (auto entry = read_entry(key);
      entry && entry->recipe == recipe && entry->source == source.text) {
    log(LogLevel::debug, fmt::format("found {} in the cache: {}", key, describe(source)));
    return {key, *std::move(entry), true, {}};
  }

  const auto start = std::chrono::steady_clock::now();
  BuiltKernel built{
      key, {source.properties, recipe, source.text, compiler.compile(source)}, false, {}};
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
  built.entry.properties.emplace_back("threads", std::to_string(source.launch.threads));
  built.entry.properties.emplace_back("shared_bytes", std::to_string(source.launch.shared_bytes));
  built.entry.properties.emplace_back("compiler", compiler.path());
  built.entry.properties.emplace_back("compile_seconds", fmt::format("{:.2f}", taken.count()));
  log(LogLevel::info,
      fmt::format("compiled {} in {:.2f} s: {}", key, taken.count(), describe(source)));

  try {
    write_entry(key, built.entry);
  } catch (const std::runtime_error& error) {
    built.write_error = error.what();
  }
  return built;
}

std::string describe(const KernelSource& source) {
  std::string line = source.name;
  for (const auto& [name, value] : source.properties) {
    if (name == "config") {
      line += " " + value;
    } else if (name != "kernel" && name != "format") {
      line += fmt::format(" {}={}", name, value);
    }
  }
  return line;
}

}  // namespace fpx

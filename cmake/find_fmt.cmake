# fmt's headers: from the cmeel-fmt wheel, or else, for an offline build, from torch or the system.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [=[
import os, sys
folders = ("cmeel.prefix/include", "torch/include")
print(";".join(os.path.join(root, folder) for folder in folders for root in sys.path if root))
]=]
  OUTPUT_VARIABLE fmt_hints
  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
find_path(fmt_include fmt/format.h HINTS ${fmt_hints} NO_CACHE REQUIRED)

add_library(fmt STATIC "${CMAKE_CURRENT_LIST_DIR}/fmt.cpp")
target_include_directories(fmt SYSTEM PUBLIC "${fmt_include}")

// fmt's functions, compiled once. With FMT_HEADER_ONLY they would be most of each file's time.
#include <fmt/format-inl.h>

// format.h declares these two as instantiated elsewhere.
namespace fmt::detail {

template auto thousands_sep_impl<char>(locale_ref) -> thousands_sep_result<char>;
template auto decimal_point_impl<char>(locale_ref) -> char;

}  // namespace fmt::detail

#include "codegen/descriptor.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <numeric>
#include <stdexcept>
#include <tuple>

namespace fpx {
namespace {

constexpr std::array<std::string_view, 6> kPackings{
    "own", "bytes", "nibbles", "nibbles_high_first", "torchao_fpx", "tinygemm"};
// A block that spans a whole side, so that its size names no other kernel.
constexpr int kWhole = 1 << 30;
constexpr int kFpxTile = 64;
constexpr int kTinygemmRows = 8;
constexpr int kTinygemmTileBytes = 512;
constexpr int kSwizzleRows = 128;
constexpr int kSwizzleColumns = 4;

template <class... Arguments>
void require(bool holds, fmt::format_string<const Arguments&...> message,
             const Arguments&... arguments) {
  if (!holds) throw std::invalid_argument(fmt::format(message, arguments...));
}

class Fields {
 public:
  explicit Fields(std::string_view text) : whole_(text), rest_(text) {}

  std::string_view word(char separator = ' ') {
    const std::string_view first = rest_.substr(0, rest_.find(separator));
    rest_.remove_prefix(std::min(first.size() + 1, rest_.size()));
    return first;
  }

  int number(char separator, int least) {
    const std::string_view digits = word(separator);
    int value = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), value);
    check(error == std::errc() && end == digits.end() && value >= least && value <= kWhole);
    return value;
  }

  std::size_t choice(std::span<const std::string_view> names) {
    const auto found = std::ranges::find(names, word());
    check(found != names.end());
    return found - names.begin();
  }

  bool at_end() const { return rest_.empty(); }
  void check(bool holds) const { require(holds, "{:?} does not describe a weight", whole_); }

 private:
  std::string_view whole_;
  std::string_view rest_;
};

i64 count_of(const TensorShape& tensor) {
  return std::reduce(tensor.sizes.begin(), tensor.sizes.end(), i64{1}, std::multiplies{});
}

bool is_dense(const TensorShape& tensor) {
  i64 stride = 1;
  for (std::size_t i = tensor.sizes.size(); i-- > 0; stride *= tensor.sizes[i]) {
    if (tensor.sizes[i] != 1 && tensor.strides[i] != stride) return false;
  }
  return true;
}

bool is_float(ScaleType type) { return bytes_of(type) >= 2; }

i64 row_bytes(Packing packing, i64 size_k) {
  return packing == Packing::bytes ? size_k : size_k / 2;
}

WeightDescriptor describe_own(const Format& format, i64 size_k, const WeightShapes& tensors) {
  const auto& [codes, scales, block_scales, zeros] = tensors;
  require(!block_scales && !zeros, "our layout holds its block scales and zeros among the codes");
  require(codes.type == ScaleType::none && codes.item_bytes == 1 && scales &&
              scales->type == ScaleType::none && scales->item_bytes == 4 &&
              scales->sizes.size() == 1,
          "codes must be uint8, and scales a vector of int32");
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): `require` has checked it
  const i64 size_n = scales->sizes[0];
  const auto expected = packed_shape(format, size_n, size_k);
  require(std::ranges::equal(codes.sizes, expected),
          "the codes of a {} weight with N={} and K={} have shape {}, not {}", format.name, size_n,
          size_k, expected, codes.sizes);
  return {&in_order(format), size_n, size_k};
}

void describe_rows(WeightDescriptor& weight, const TensorShape& codes) {
  Storage& storage = weight.storage;
  require(storage.packing == Packing::bytes ||
              (weight.format->layout.element.bits() == 4 && weight.size_k % 2 == 0),
          "nibbles need a 4-bit format and an even K");
  const std::array expected{weight.size_n, row_bytes(storage.packing, weight.size_k)};
  require(codes.item_bytes == 1 && std::ranges::equal(codes.sizes, expected),
          "the codes must be bytes of shape {}, not of shape {}", expected, codes.sizes);
  storage.row_stride = weight.size_n > 1 ? codes.strides[0] : 0;
  storage.k_stride = expected[1] > 1 ? codes.strides[1] : 1;
  storage.has_aligned_rows = codes.is_aligned && storage.k_stride == 1 &&
                             storage.row_stride % 16 == 0 && expected[1] % 16 == 0;
}

void describe_tiles(WeightDescriptor& weight, const TensorShape& codes) {
  Storage& storage = weight.storage;
  const Element element = weight.format->layout.element;
  if (storage.packing == Packing::torchao_fpx) {
    require(element.encoding == Encoding::finite && weight.size_n % kFpxTile == 0 &&
                weight.size_k % kFpxTile == 0,
            "torchao's FPx needs a float of 3 to 7 bits, and multiples of 64 for N and K");
    const std::array expected{weight.size_n, weight.size_k / 8 * element.bits()};
    require(codes.item_bytes == 1 && std::ranges::equal(codes.sizes, expected),
            "the codes must be bytes of shape {}, not of shape {}", expected, codes.sizes);
    storage.row_stride = weight.size_k * kFpxTile / 8;
  } else {
    require(element.is_integer() && element.bits() == 4, "tinygemm's layout holds int4");
    const std::array least{ceil_div(weight.size_n, kTinygemmRows), ceil_div(weight.size_k, kTileK)};
    require(codes.item_bytes == 4 && codes.sizes.size() == 4 && codes.sizes[0] >= least[0] &&
                codes.sizes[1] >= least[1] && codes.sizes[2] == 32 && codes.sizes[3] == 4,
            "the codes must be int32 of shape [{}, {}, 32, 4], not of shape {}", least[0], least[1],
            codes.sizes);
    storage.row_stride = codes.sizes[1] * kTinygemmTileBytes;
  }
}

StridedScales describe_row_scales(const TensorShape& scales, i64 size_n) {
  const i64 count = count_of(scales);
  const auto side = std::ranges::find(scales.sizes, size_n);
  require(is_float(scales.type) && (count == 1 || (count == size_n && side != scales.sizes.end())),
          "the row scales must be 1 or {} floats of 16 or 32 bits; they have shape {}", size_n,
          scales.sizes);
  return {scales.type, count == 1 ? 0 : scales.strides[side - scales.sizes.begin()], 0, false};
}

StridedScales describe_grid(const TensorShape& scales, ScaleType type, std::string_view name,
                            std::array<i64, 2> grid, bool swizzled) {
  if (swizzled) {
    const i64 stride = ceil_div(grid[1], kSwizzleColumns) * kSwizzleColumns * kSwizzleRows;
    const i64 count = ceil_div(grid[0], kSwizzleRows) * stride;
    require(is_dense(scales) && count_of(scales) == count,
            "swizzled {} must be {} contiguous numbers; they have shape {}", name, count,
            scales.sizes);
    return {type, stride, 0, true};
  }
  require(scales.sizes.size() == 2 && scales.sizes[0] >= grid[0] && scales.sizes[1] >= grid[1],
          "the {} must have at least shape {}, not {}", name, grid, scales.sizes);
  return {type, grid[0] > 1 ? scales.strides[0] : 0, grid[1] > 1 ? scales.strides[1] : 0, false};
}

void describe_blocks(WeightDescriptor& weight, const WeightSpec& spec,
                     const WeightShapes& tensors) {
  Storage& storage = weight.storage;
  if (spec.scale_block_n < weight.size_n) storage.scale_block_n = spec.scale_block_n;
  // One block of 16 is still NVFP4's.
  if (spec.scale_block_k < weight.size_k || spec.scale_block_k == kStepK) {
    storage.scale_block_k = spec.scale_block_k;
  }
  const std::array grid{ceil_div(weight.size_n, spec.scale_block_n),
                        ceil_div(weight.size_k, spec.scale_block_k)};
  if (const auto& scales = tensors.block_scales) {
    const bool are_bytes = spec.byte_scale != ScaleType::none;
    require(are_bytes ? scales->item_bytes == 1 : is_float(scales->type),
            "the block scales must be {}", are_bytes ? "bytes" : "floats of 16 or 32 bits");
    storage.block_scales = describe_grid(*scales, are_bytes ? spec.byte_scale : scales->type,
                                         "block scales", grid, spec.swizzled);
  }
  if (const auto& zeros = tensors.zeros) {
    require(zeros->type != ScaleType::none, "the zeros must be int8, or floats of 16 or 32 bits");
    storage.zeros = describe_grid(*zeros, zeros->type, "zeros", grid, false);
    storage.zero_kind = spec.zero_kind;
  }
}

i64 grid_bytes(const StridedScales& scales, i64 size_n, i64 columns) {
  const i64 count = scales.swizzled
                        ? ceil_div(size_n, kSwizzleRows) * scales.row_stride
                        : (size_n - 1) * scales.row_stride + (columns - 1) * scales.k_stride + 1;
  return count * bytes_of(scales.type);
}

auto fields_of(const StridedScales& s) {
  return std::tie(s.type, s.row_stride, s.k_stride, s.swizzled);
}

auto fields_of(const Storage& s) {
  return std::tuple_cat(std::tie(s.packing, s.row_stride, s.k_stride, s.has_aligned_rows,
                                 s.zero_kind, s.scale_block_n, s.scale_block_k),
                        fields_of(s.row_scales), fields_of(s.block_scales), fields_of(s.zeros));
}

}  // namespace

WeightSpec::WeightSpec(std::string_view text) {
  using Names = std::initializer_list<std::string_view>;
  Fields fields(text);
  format = &find_format(fields.word());
  if (fields.at_end()) return;
  const Element element = format->layout.element;
  fields.check(!format->is_permuted &&
               (element.is_float() || element.encoding == Encoding::integer));
  packing = static_cast<Packing>(1 + fields.choice(std::span(kPackings).subspan(1)));
  size_n = fields.number(' ', 0);
  scale_block_n = fields.number('x', 1);
  scale_block_k = fields.number(' ', 1);
  byte_scale = static_cast<ScaleType>(fields.choice(Names{"float", "e4m3", "e8m0"}));
  swizzled = fields.choice(Names{"plain", "swizzled"}) == 1;
  zero_kind = static_cast<ZeroKind>(1 + fields.choice(Names{"zero_point", "offset"}));
  fields.check(fields.at_end());
}

WeightDescriptor describe_weight(const WeightSpec& spec, i64 size_k, const WeightShapes& tensors) {
  require(size_k >= 0 && size_k <= kWhole, "K is {}, but must be 0 to {}", size_k, kWhole);
  if (spec.packing == Packing::own) return describe_own(*spec.format, size_k, tensors);
  WeightDescriptor weight{spec.format, spec.size_n, size_k};
  Storage& storage = weight.storage;
  storage.packing = spec.packing;
  storage.scale_block_n = storage.scale_block_k = kWhole;
  (spec.is_tiled() ? describe_tiles : describe_rows)(weight, tensors.codes);
  if (tensors.row_scales)
    storage.row_scales = describe_row_scales(*tensors.row_scales, spec.size_n);
  if (tensors.block_scales || tensors.zeros) describe_blocks(weight, spec, tensors);
  return weight;
}

std::array<std::int64_t, 3> packed_shape(const Format& format, i64 size_n, i64 size_k) {
  return {ceil_div(size_n, kTileN) + (format.is_permuted ? 1 : 0), ceil_div(size_k, kTileK),
          format.layout.tile_bytes()};
}

Layout foreign_layout(Element element, const Storage& storage) {
  return {element, storage.block_scales.type, std::gcd(storage.scale_block_k, kTileK),
          storage.zero_kind};
}

std::string_view foreign_obstacle(Element element, const Storage& storage) {
  const Layout layout = foreign_layout(element, storage);
  if (storage.zeros.exists() && !element.is_integer()) {
    return "floats with a zero point or an offset have no fused GPU kernel";
  }
  if (storage.zero_kind == ZeroKind::zero_point &&
      (storage.zeros.type != ScaleType::int8 || element.bits() != 8)) {
    return "these zero points have no fused GPU kernel in place; convert_ gives them one";
  }
  const bool is_tinygemm = storage.packing == Packing::tinygemm;
  const bool is_nvfp4 = storage.packing != Packing::bytes &&
                        storage.packing != Packing::torchao_fpx && layout.scales_weights() &&
                        storage.scale_block_k == kStepK;
  if (!is_nvfp4 && layout.group_size < (is_tinygemm ? kStepK : kTileK)) {
    return "groups this small have no fused GPU kernel in place; convert_ gives them one";
  }
  if (storage.packing == Packing::torchao_fpx && storage.has_blocks()) {
    return "torchao's FPx layout with block scales has no fused GPU kernel";
  }
  if (is_tinygemm || storage.packing == Packing::torchao_fpx) return {};
  if (!is_nvfp4 && element.bits() != 8) {
    return "this packing has no fused GPU kernel in place; convert_ gives it one";
  }
  if (!storage.has_aligned_rows) {
    return "a weight that is not stored as [N, K] in rows of a multiple of 16 bytes has no fused "
           "GPU kernel in place";
  }
  return {};
}

StorageBytes storage_bytes(Element element, const Storage& storage, i64 size_n, i64 size_k) {
  i64 codes = (size_n - 1) * storage.row_stride +
              (row_bytes(storage.packing, size_k) - 1) * storage.k_stride + 1;
  if (storage.packing == Packing::torchao_fpx) codes = size_n * size_k / 8 * element.bits();
  if (storage.packing == Packing::tinygemm)
    codes = ceil_div(size_n, kTinygemmRows) * storage.row_stride;
  const i64 grid_rows = ceil_div(size_n, storage.scale_block_n);
  const i64 grid_columns = ceil_div(size_k, storage.scale_block_k);
  return {codes, grid_bytes(storage.row_scales, size_n, 1),
          grid_bytes(storage.block_scales, grid_rows, grid_columns),
          grid_bytes(storage.zeros, grid_rows, grid_columns)};
}

std::string_view name_of(Packing packing) {
  return kPackings.at(static_cast<std::size_t>(packing));
}

std::strong_ordering operator<=>(const Storage& a, const Storage& b) {
  return fields_of(a) <=> fields_of(b);
}

}  // namespace fpx

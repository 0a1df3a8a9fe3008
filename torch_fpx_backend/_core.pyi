from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path

EPILOGUES: dict[str, tuple[str, int]]  # the activation, and the weights that make one output
LAYOUT_VERSION: int
MAX_SEGMENTS: int
RANK_STEP: int
MAX_DENSE_ROWS: int
MAX_ROUNDED_N: int
MAX_TOKEN_PARTS: int
MAX_INPUT_NORM_STEPS: int
MAX_NORMALIZED_K: int
MAX_NORM_STEPS: int
TILE_N: int
TILE_K: int
MEAN_ROWS: int  # that share the mean of their nested scales
LEVELS: list[float]  # of nested scales

class LibraryNotFound(RuntimeError): ...

class Format:
    name: str
    element: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    largest: float
    lowest: float
    table: list[float] | None
    field_bits: int  # of a group's field in a format with records, or 0
    record_bytes: int
    is_permuted: bool
    in_order: Format  # without the permutation
    is_integer: bool
    has_nan: bool
    scale_type: str | None
    group_size: int | None
    zero_kind: str | None
    zero_type: str | None
    scales_offset: int  # in a tile, in bytes
    zeros_offset: int
    tile_bytes: int

class WeightSpec:
    size_n: int
    is_own: bool
    def __init__(self, text: str, /) -> None: ...

class Vendor(Enum):
    amd = ...
    nvidia = ...

class Kind(Enum):
    encode = ...
    decode = ...
    pack = ...

class Target:
    name: str
    vendor: Vendor
    family: str
    unit: str
    lanes: int
    def __init__(self, name: str, /) -> None: ...
    def portable_twin(self) -> Target: ...

class Problem:
    def __init__(
        self,
        format: str,
        dtype: str,
        size_k: int,
        segments: Sequence[tuple[int, bool]],
        epilogue: str = ...,
        input: str = ...,
        has_gate: bool = ...,
        has_residual: bool = ...,
        concatenates: bool = ...,
        output: str = ...,
        has_low_rank: bool = ...,
        left_margin: int = ...,
        right_margin: int = ...,
        norm: str = ...,
    ) -> None: ...

class SmallMConfig:
    block_m: int
    n_tiles: int
    def __init__(
        self,
        block_m: int,
        n_tiles: int,
        waves: int,
        stages: int,
        early_pdl: bool = ...,
        split_k: int = ...,
    ) -> None: ...

class TiledConfig:
    block_m: int
    n_tiles: int
    waves: int
    def __init__(
        self,
        block_m: int,
        n_tiles: int,
        waves: int,
        stage_steps: int,
        copy_stages: int = ...,
        ping_pong: bool = ...,
        split_k: int = ...,
    ) -> None: ...

class WarpgroupConfig:
    block_m: int
    split_k: int
    def __init__(self, block_m: int, n_tiles: int, waves: int, split_k: int) -> None: ...

class Schedule:
    grid: tuple[int, int]
    reduction: tuple[int, int]
    whole_tiles: int
    scratch_bytes: int

class KernelSource:
    name: str
    target: Target
    text: str
    rounds_weights: bool
    threads: int
    shared_bytes: int
    properties: list[tuple[str, str]]
    max_tokens: int
    def schedule(self, size_m: int, whole_tiles: int | None = ...) -> Schedule: ...
    def grid(self, size: int, /) -> tuple[int, int]: ...

class CacheEntry:
    properties: list[tuple[str, str]]
    recipe: str
    source: str
    binary: bytes
    file: CacheFile
    is_verdict: bool
    is_failed_verdict: bool
    def serialize(self) -> bytes: ...

class Condition(Enum):
    sound = ...
    damaged = ...
    other_release = ...
    unreadable = ...
    missing = ...

class Reading:
    condition: Condition
    entry: CacheEntry
    reason: str

class CacheFile:
    path: Path
    key: str
    bytes: int
    last_used: float
    is_note: bool
    is_temporary: bool
    is_abandoned: bool
    def read(self, whole: bool) -> Reading: ...
    def touch(self) -> None: ...
    def remove(self) -> None: ...

class BuiltKernel:
    key: str
    entry: CacheEntry
    was_cached: bool
    write_error: str

class Resources:
    vector_registers: int
    accumulator_registers: int
    scalar_registers: int
    static_lds_bytes: int
    scratch_bytes: int
    vector_spills: int
    scalar_spills: int
    def __init__(
        self,
        vector_registers: int = ...,
        accumulator_registers: int = ...,
        scalar_registers: int = ...,
        static_lds_bytes: int = ...,
    ) -> None: ...

class Occupancy:
    waves: float
    most_waves: int
    limit: str

class MainLoop:
    matrix: int
    vector: int
    lds: int
    global_memory: int
    scalar: int
    waits: int
    multiplies: int
    issue_cycles: float
    matrix_share: float
    weight_loads: int
    weight_bytes: int
    narrowest_weight_load: int
    multiplies_in_flight: int

class Runtime:
    path: str
    version: int
    devices: int
    error: str
    def __init__(self, vendor: Vendor, /) -> None: ...

class Plan:
    path: str
    config: str
    reason: str
    has_lost_dequantizer: bool

class VendorGemm(Enum):
    wide = ...
    scaled = ...
    unscaled = ...

class WeightRows:
    segment: int
    first_row: int
    size_n: int
    place: int

class Launch:
    kind: str
    kernel: int
    rows: list[WeightRows]

class PlanSource:
    label: str
    launches: list[Launch]
    kernels: list[KernelSource]
    dense_rows: int

class LoadedKernel: ...

class Gpu:
    name: str
    target: Target
    @staticmethod
    def get(vendor: Vendor, ordinal: int, /) -> Gpu: ...
    def known_plan(
        self, problem: Problem, size_m: int, allows_timing: bool, autotune: bool = ...
    ) -> Plan | None: ...
    def plan_timed(
        self,
        problem: Problem,
        size_m: int,
        run: Callable[[str, str], bool],
        autotune: bool = ...,
        stream: int = ...,
        x: int = ...,
        x_bytes: int = ...,
    ) -> Plan: ...
    def find_fault(self, source: KernelSource, /) -> str: ...
    def load_unchecked(self, source: KernelSource, /) -> LoadedKernel: ...
    def launch(
        self,
        kernel: LoadedKernel,
        x: int,
        x_stride: int,
        size_m: int,
        segments: Sequence[Sequence[int]],
        stream: int,
        extras: Sequence[int] = ...,
        scratch: int = ...,
    ) -> None: ...
    def launch_fused(
        self,
        problem: Problem,
        x: int,
        x_stride: int,
        size_m: int,
        segments: Sequence[Sequence[int]],
        stream: int,
    ) -> None: ...

def find_format(name: str, /) -> Format: ...
def format_with(
    element: str,
    scale_type: str | None = ...,
    group_size: int | None = ...,
    zero_kind: str | None = ...,
    zero_type: str | None = ...,
) -> Format | None: ...
def formats() -> list[Format]: ...
def all_formats() -> list[Format]: ...

_Shape = tuple[str, int, list[int], list[int], bool]

def linear_problem(
    format: str, size_k: int, dtype: str, has_bias: bool, /, *codes_scales_and_zeros: _Shape | None
) -> Problem: ...
def code_bit_positions(format: Format, /) -> list[int]: ...
def fused_obstacle(problem: Problem, /) -> str: ...
def choose_small_m_config(problem: Problem, target: Target, size_m: int, /) -> SmallMConfig: ...
def choose_tiled_config(problem: Problem, target: Target, size_m: int, /) -> TiledConfig: ...
def tiled_configs(problem: Problem, target: Target, /) -> list[TiledConfig]: ...
def emit_tiled(problem: Problem, config: TiledConfig, target: Target, /) -> KernelSource: ...
def emit_small_m(problem: Problem, config: SmallMConfig, target: Target, /) -> KernelSource: ...
def emit_conversion(
    conversion: Kind, format: Format, target: Target, dtype: str = ...
) -> KernelSource: ...
def warpgroup_configs(
    problem: Problem, target: Target, size_m: int, /
) -> list[WarpgroupConfig]: ...
def emit_warpgroup(
    problem: Problem, config: WarpgroupConfig, target: Target, /
) -> KernelSource: ...
def emit_epilogue(problem: Problem, segment: int, target: Target, /) -> KernelSource: ...
def emit_defaults(
    problem: Problem, target: Target, size_m: int | None, /
) -> list[KernelSource]: ...
def emit_round_tokens(
    dtype: str,
    widths: list[int],
    type: str,
    target: Target,
    norm: str = ...,
    keeps_values: bool = ...,
) -> KernelSource: ...
def emit_dequantize(problem: Problem, target: Target, /) -> KernelSource: ...
def emit_permute(dtype: str, target: Target, /) -> KernelSource: ...
def emit_gather(problem: Problem, target: Target, /) -> KernelSource: ...
def emit_requantize(format: str, size_k: int, type: str, target: Target, /) -> KernelSource: ...
def emit_plans(
    problem: Problem, target: Target, size_m: int, autotune: bool = ...
) -> list[PlanSource]: ...
def leading_gemm(problem: Problem, target: Target, size_m: int, /) -> VendorGemm | None: ...
def emit_likely(
    problem: Problem, target: Target, size_m: int | None, autotune: bool = ...
) -> list[KernelSource]: ...
def experts_problem(
    format: str,
    dtype: str,
    size_k: int,
    size_n: int,
    has_bias: bool = ...,
    epilogue: str = ...,
    sums: bool = ...,
) -> Problem: ...
def experts_m(tokens: int, slots: int, experts: int) -> int: ...
def activation_type(kind: str, target: Target | None, /) -> str: ...
def format_of(type: str, /) -> str: ...
def multiplies_as_stored(format: str, type: str, /) -> bool: ...
def emit_all(problem: Problem, target: Target, /) -> list[KernelSource]: ...
def set_package_directories(directories: Sequence[Path], /) -> None: ...
def compiler_path(vendor: Vendor, /) -> str: ...
def compiler_identity(vendor: Vendor, /) -> str: ...
def recipe(target: Target, /) -> str: ...
def compile(target: Target, name: str, text: str, /) -> bytes: ...
def describe_comgr() -> tuple[str, list[str]]: ...
def build(source: KernelSource, /) -> BuiltKernel: ...
def is_cached(source: KernelSource, /) -> bool: ...
def keep(source: KernelSource, recipe: str, binary: bytes, seconds: float, /) -> BuiltKernel: ...
def times_paths(target: Target, /) -> bool: ...
def seconds_left_to_compile() -> float: ...
def spend_on_timing(seconds: float, /) -> None: ...
def activity() -> dict[str, tuple[int, float]]: ...
def add_activity(name: str, count: int, seconds: float, /) -> None: ...
def cache_directory() -> Path: ...
def required_cache_directory() -> Path: ...
def cache_files() -> list[CacheFile]: ...
def parse_entry(record: bytes, /) -> Reading: ...
def write_entry(key: str, entry: CacheEntry, /) -> None: ...
def read_note(key: str, /) -> str: ...
def write_note(key: str, text: str, subject: KernelSource, device: str, /) -> None: ...
def parse_size(text: str, /) -> int: ...
def size_limit() -> int: ...
def least_recently_used(files: Sequence[CacheFile], size: int, /) -> list[CacheFile]: ...
def disassemble_amd(target: Target, code_object: bytes, /) -> str: ...
def has_scalar_register_waits(code_object: bytes, /) -> bool: ...
def read_resources(code_object: bytes, /) -> Resources: ...
def find_occupancy(
    target: Target, resources: Resources, threads: int, dynamic_lds_bytes: int, /
) -> Occupancy | None: ...
def find_main_loop(target: Target, listing: str, /) -> MainLoop | None: ...
def cpu_instruction_set() -> str: ...

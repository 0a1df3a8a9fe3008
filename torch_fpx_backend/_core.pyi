from collections.abc import Callable, Sequence
from enum import Enum
from pathlib import Path

LAYOUT_VERSION: int
TILE_ROWS: int
TILE_DEPTH: int

class LibraryNotFound(RuntimeError): ...

class Format:
    name: str
    element: str
    bits: int
    largest: float
    is_integer: bool
    has_nan: bool
    scale_type: str | None
    shift: str | None
    tile_bytes: int
    block_size: int | None

class Vendor(Enum):
    amd = ...
    nvidia = ...

class Conversion(Enum):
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
        depth: int,
        segments: Sequence[tuple[int, bool]],
        epilogue: str = ...,
    ) -> None: ...

class Config:
    tokens: int
    def __init__(
        self, tokens: int, row_tiles: int, waves: int, stages: int, yields_early: bool = ...
    ) -> None: ...

class TiledConfig:
    tokens: int
    def __init__(self, tokens: int, row_tiles: int, waves: int, stage_steps: int) -> None: ...

class KernelSource:
    name: str
    text: str
    threads: int
    shared_bytes: int
    properties: list[tuple[str, str]]
    def grid(self, size: int, /) -> tuple[int, int]: ...

class CacheEntry:
    properties: list[tuple[str, str]]
    recipe: str
    source: str
    binary: bytes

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

class LoadedKernel: ...

class Gpu:
    name: str
    target: Target
    @staticmethod
    def get(vendor: Vendor, ordinal: int, /) -> Gpu: ...
    def known_plan(self, problem: Problem, tokens: int, allows_timing: bool, /) -> Plan | None: ...
    def plan_timed(self, problem: Problem, tokens: int, run: Callable[[str], bool], /) -> Plan: ...
    def has_lost_dequantizer(self, problem: Problem, /) -> bool: ...
    def find_fault(self, source: KernelSource, /) -> str: ...
    def load_unchecked(self, source: KernelSource, /) -> LoadedKernel: ...
    def launch(
        self,
        kernel: LoadedKernel,
        x: int,
        x_stride: int,
        tokens: int,
        segments: Sequence[Sequence[int]],
        stream: int,
        /,
    ) -> None: ...
    def launch_fused(
        self,
        problem: Problem,
        x: int,
        x_stride: int,
        tokens: int,
        segments: Sequence[Sequence[int]],
        stream: int,
    ) -> None: ...

def find_format(name: str, /) -> Format: ...
def formats() -> list[Format]: ...
def all_formats() -> list[Format]: ...

_Shape = tuple[str, int, list[int], list[int], bool]

def foreign_problem(
    storage: str, dtype: str, has_bias: bool, data: _Shape, /, *scales_and_shifts: _Shape | None
) -> Problem: ...
def code_bit_positions(format: Format, /) -> list[int]: ...
def fused_obstacle(problem: Problem, /) -> str: ...
def choose_config(problem: Problem, target: Target, tokens: int, /) -> Config: ...
def choose_tiled_config(problem: Problem, target: Target, tokens: int, /) -> TiledConfig: ...
def tiled_configs(problem: Problem, target: Target, /) -> list[TiledConfig]: ...
def emit_tiled(problem: Problem, config: TiledConfig, target: Target, /) -> KernelSource: ...
def emit_small_m(problem: Problem, config: Config, target: Target, /) -> KernelSource: ...
def emit_conversion(
    conversion: Conversion, format: Format, target: Target, dtype: str = ...
) -> KernelSource: ...
def emit_all(problem: Problem, target: Target, /) -> list[KernelSource]: ...
def set_package_directories(directories: Sequence[Path], /) -> None: ...
def compiler_path(vendor: Vendor, /) -> str: ...
def describe_comgr() -> tuple[str, list[str]]: ...
def build(source: KernelSource, /) -> BuiltKernel: ...
def cache_directory() -> Path: ...
def cached_keys() -> list[str]: ...
def read_entry(key: str, /) -> CacheEntry | None: ...
def write_entry(key: str, entry: CacheEntry, /) -> None: ...
def disassemble_amd(target: Target, code_object: bytes, /) -> str: ...
def read_resources(code_object: bytes, /) -> Resources: ...
def find_occupancy(
    target: Target, resources: Resources, threads: int, dynamic_lds_bytes: int, /
) -> Occupancy | None: ...
def find_main_loop(target: Target, listing: str, /) -> MainLoop | None: ...
def cpu_instruction_set() -> str: ...

"""Everything that one compiled layer depends on, and the memory it needs. Plain data."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from moe_backends.config import MoEConfig

MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_GROUPS = 32
SIZE_MULTIPLE = 16
MAX_BANDS = 3

STEP_BYTES = 128
"""Of each weight row, in one step of a GEMM: one line of the 128-byte swizzle."""
ACTIVATION_GROUP = 128
"""The FP8 activations that share a scale."""

SHARED_BYTES = 227 * 1024
_MAX_STAGES = 8


def _parts(total: int, size: int) -> int:
    return -(-total // size)


class Layout:
    """Named buffers, one after the other, each of `fixed + per_token * tokens` bytes."""

    def __init__(self, **sizes: int | tuple[int, int]) -> None:
        self._starts: dict[str, tuple[int, int]] = {}
        self.fixed = self.per_token = 0
        for name, size in sizes.items():
            fixed, per_token = (size, 0) if isinstance(size, int) else size
            self._starts[name] = self.fixed, self.per_token
            self.fixed += 16 * _parts(fixed, 16)
            self.per_token += 16 * _parts(per_token, 16)

    def size(self, tokens: int) -> int:
        return self.fixed + self.per_token * tokens

    def offset(self, name: str, tokens: Any = 0) -> Any:
        fixed, per_token = self._starts[name]
        return fixed + per_token * tokens


@dataclass(frozen=True)
class Projection:
    """One of a layer's two GEMMs. The gated one has a gate row and an up row per column."""

    config: MoEConfig
    gated: bool
    fp8_activations: bool = False

    @property
    def name(self) -> str:
        return "up" if self.gated else "down"

    @property
    def halves(self) -> int:
        return 2 if self.gated else 1

    @property
    def columns(self) -> int:
        return self.config.intermediate_size if self.gated else self.config.hidden_size

    @property
    def depth(self) -> int:
        return self.config.hidden_size if self.gated else self.config.intermediate_size

    @property
    def scaled(self) -> bool:
        return self.config.quant == "fp8_block"

    @property
    def decoded(self) -> bool:
        """Whether weights are widened in registers on their way to the tensor cores."""
        return self.scaled and not self.fp8_activations

    @property
    def weight_size(self) -> int:
        return 1 if self.scaled else 2

    @property
    def activation_size(self) -> int:
        return 1 if self.fp8_activations else 2

    @property
    def step_depth(self) -> int:
        return STEP_BYTES // self.weight_size

    @property
    def steps(self) -> int:
        return _parts(self.depth, self.step_depth)

    @property
    def activation_step_bytes(self) -> int:
        return self.step_depth * self.activation_size

    @property
    def scales_per_step(self) -> int:
        return self.step_depth // self.config.scale_block if self.scaled else 0


@dataclass(frozen=True)
class Tile:
    """How one grouped GEMM is cut into blocks' work."""

    weight_rows: int
    widths: tuple[int, ...]
    """The token counts that a tile's MMAs are compiled for; it takes the least that fits."""
    weights_operand: Literal["A", "B"] = "A"
    """As A, weights can be decoded in registers, and tokens come in any multiple of 8."""
    read_once: bool = False
    """Whether L2 should drop first the weights of an expert that has one tile of tokens."""
    sweep: int = 1
    """The weight tiles that a block takes at a time."""

    @property
    def tokens(self) -> int:
        return self.widths[-1]


@dataclass(frozen=True)
class GroupedGemm:
    """A projection, its tile, and the shared memory that follows from them."""

    projection: Projection
    tile: Tile
    bands: int = 1
    """Equal ranges of the output's columns, one to a launch."""

    @property
    def weight_bytes(self) -> int:
        return self.tile.weight_rows * STEP_BYTES

    @property
    def stage_bytes(self) -> int:
        return self.weight_bytes + self.tile.tokens * self.projection.activation_step_bytes

    @property
    def columns(self) -> int:
        """Of the output, in one tile."""
        return self.tile.weight_rows // self.projection.halves

    @property
    def band_tiles(self) -> int:
        return _parts(self.projection.columns, self.columns * self.bands)

    @property
    def band_columns(self) -> int:
        return min(self.band_tiles * self.columns, self.projection.columns)

    @cached_property
    def stages(self) -> int:
        return _most_stages(self._shared)

    @cached_property
    def shared(self) -> Layout:
        return self._shared(self.stages)

    def _shared(self, stages: int) -> Layout:
        return Layout(
            stages=stages * self.stage_bytes,
            weight_scales=stages * 128 * self.projection.scaled,
            token_scales=stages * 4 * self.tile.tokens * self.projection.fp8_activations,
            full=8 * stages,
            empty=8 * stages,
            jobs=16 * (stages + 1),
            job_ready=8 * (stages + 1),
        )


@dataclass(frozen=True)
class Residence:
    """A down projection whose blocks keep their rows in shared memory, and combine through L2."""

    rows: int
    """That a block has room for."""


@dataclass(frozen=True)
class ResidentGemm:
    """A projection, its residence, and the memory that follows from them."""

    projection: Projection
    residence: Residence
    columns = 64
    band_bytes = 8 << 20
    """A band of outputs is the most tiles of columns that fit this, and at least one."""
    most_bands = 3
    """In L2 at a time."""
    counter_bytes = 128 * (2 + 2 * most_bands)

    @property
    def rows(self) -> int:
        return self.residence.rows

    @property
    def tile(self) -> Tile:
        return Tile(self.columns, (64,), "B", read_once=True)

    def most_tokens(self, blocks: Any) -> Any:
        """Whose rows fit this many blocks, however they are routed. A multiple of 8."""
        config = self.projection.config
        return (blocks * self.rows - 7 * config.num_experts) // (8 * config.top_k) * 8

    @cached_property
    def stages(self) -> int:
        """Each holds the whole depth of one tile of weights."""
        return _most_stages(self._shared)

    @cached_property
    def shared(self) -> Layout:
        return self._shared(self.stages)

    def _shared(self, stages: int) -> Layout:
        steps, rows = self.projection.steps, self.rows
        # An MMA reads up to 56 rows past a segment's last, so other buffers follow the rows'.
        return Layout(
            rows=steps * rows * STEP_BYTES,
            weights=stages * steps * self.columns * STEP_BYTES,
            token_scales=steps * rows * 4 * self.projection.fp8_activations,
            slots=rows * 4,
            segments=rows // 8 * 16,
            weight_scales=stages * steps * 32,
            full=8 * stages,
            empty=8 * stages,
            writable=8 * self.most_bands,
            written=8 * self.most_bands,
            segment_count=4,
            rank=8,
        )


def _most_stages(shared: Callable[[int], Layout]) -> int:
    return sum(shared(stages).fixed <= SHARED_BYTES for stages in range(1, _MAX_STAGES + 1))


@dataclass(frozen=True)
class GroupedPlan:
    """Sort the routes, run two grouped GEMMs, and combine."""

    config: MoEConfig
    up_tile: Tile
    down_tile: Tile | Residence
    fp8_activations: bool = False
    bands: int = 1
    """The down projection and the combine take the columns in turns, to need less scratch."""
    dependent_launch: bool = True

    @property
    def up(self) -> GroupedGemm:
        return GroupedGemm(Projection(self.config, True, self.fp8_activations), self.up_tile)

    @property
    def down(self) -> GroupedGemm | ResidentGemm:
        projection = Projection(self.config, False, self.fp8_activations)
        if isinstance(self.down_tile, Residence):
            return ResidentGemm(projection, self.down_tile)
        return GroupedGemm(projection, self.down_tile, self.bands)

    @cached_property
    def scratch(self) -> Layout:
        config, fp8 = self.config, self.fp8_activations
        top_k, hidden, inner = config.top_k, config.hidden_size, config.intermediate_size
        tile_table = (16 * (config.num_experts + 1), _parts(16 * top_k, 8))
        if isinstance(down := self.down, ResidentGemm):
            outputs = down.most_bands * down.band_bytes, 2 * top_k * down.columns * 2
            counters = down.counter_bytes
        else:
            outputs, counters = (0, top_k * down.band_columns * 2), 0
        return Layout(
            outputs=outputs,
            counters=counters,
            inner=(0, top_k * inner * (1 if fp8 else 2)),
            quantized=(0, hidden * fp8),
            inner_scales=(0, top_k * 4 * _parts(inner, ACTIVATION_GROUP) * fp8),
            quantized_scales=(0, 4 * _parts(hidden, ACTIVATION_GROUP) * fp8),
            ids=(0, 4 * top_k),
            route_weights=(0, 4 * top_k),
            row_of_slot=(0, 4 * top_k),
            slot_of_row=(0, 4 * top_k),
            up_tiles=tile_table,
            down_tiles=tile_table,
        )


@dataclass(frozen=True)
class DensePlan:
    """Stream each routed expert past a few tokens, with no sort."""

    config: MoEConfig
    tokens: int
    """That share one pass over their experts: at most 8, the width of the MMA."""
    warps: int = 8
    stages: int = 2
    """Of each warp's own ring. A deeper one only lengthens the queues that others wait in."""
    dependent_launch: bool = True

    @cached_property
    def scratch(self) -> Layout:
        per_token = self.config.top_k * self.tokens * self.config.intermediate_size * 2
        return Layout(inner=(per_token * (self.tokens - 1), per_token))


Plan = GroupedPlan | DensePlan

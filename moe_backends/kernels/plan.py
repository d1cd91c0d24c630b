"""Everything that one compiled layer depends on, and the memory it needs. Plain data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from moe_backends.arch import HOPPER_FEATURES, Features
from moe_backends.config import MoEConfig
from moe_backends.kernels.layout import Layout, ceil_div, round_up
from moe_backends.kernels.projection import ACTIVATION_GROUP, LINE_BYTES, NIBBLE_RUN, Projection

WARPGROUP = 128
MAX_EXPERTS = 1024
MAX_TOP_K = 32
MAX_GROUPS = 32
SIZE_MULTIPLE = 16
MAX_BANDS = 7
DECODE_TOKENS = 256
"""Up to this batch, a launch fewer is worth more than the best tiles."""
OPERAND_A_TOKENS = 128
"""That two warpgroups hold, where the tokens are operand A."""

_MAX_STAGES = 8
_BARRIER_AREA = 512


@dataclass(frozen=True)
class Tile:
    """How one grouped GEMM is cut into blocks' work."""

    weight_rows: int
    widths: tuple[int, ...]
    """The token counts that a tile's MMAs are compiled for; it takes the least that fits."""
    weights_operand: Literal["A", "B"] = "A"
    """As A, weights can be decoded in registers, and tokens come in any multiple of 8."""
    read_once: bool = False
    """Whether L2 should drop first the weights of an expert that one cluster serves alone."""
    sweep: int = 1
    """The weight tiles that a block takes at a time."""
    cluster: Literal[1, 2] = 1
    """The blocks that take neighbouring tiles of tokens, and share one read of the weights."""
    warpgroups: Literal[1, 2, 4] = 2
    """That multiply. Four hide each other's decoding, and have half the registers."""

    @property
    def label(self) -> str:
        size = f"{self.weight_rows}x{self.tokens}{self.weights_operand}"
        return size + " in pairs" * (self.cluster > 1)

    @property
    def mma_threads(self) -> int:
        return self.warpgroups * WARPGROUP

    @property
    def tokens(self) -> int:
        return self.widths[-1]

    @property
    def overflow(self) -> int:
        """The tokens that do not fit operand A. They meet the weights the other way round."""
        return max(self.tokens - OPERAND_A_TOKENS, 0) if self.weights_operand == "B" else 0


@dataclass(frozen=True)
class _StagedGemm(ABC):
    """A projection whose weights pass through as many stages as shared memory has room for."""

    projection: Projection
    features: Features = field(default=HOPPER_FEATURES, kw_only=True)

    @abstractmethod
    def _shared(self, stages: int) -> Layout: ...

    @cached_property
    def stages(self) -> int:
        counts = range(1, _MAX_STAGES + 1)
        return sum(self._shared(stages).fixed <= self.features.shared_bytes for stages in counts)

    @cached_property
    def shared(self) -> Layout:
        return self._shared(self.stages)


@dataclass(frozen=True)
class GroupedGemm(_StagedGemm):
    """A stage holds one step of a tile's weights and tokens."""

    tile: Tile
    bands: int = 1
    """Ranges of the output's columns, one to a launch."""

    @property
    def label(self) -> str:
        return self.tile.label + " by lines" * self.projection.whole_lines

    @property
    def weight_bytes(self) -> int:
        return self.tile.weight_rows * self.projection.step_bytes

    @property
    def stage_bytes(self) -> int:
        return self.weight_bytes + self.tile.tokens * self.projection.activation_step_bytes

    @property
    def lanes_copy(self) -> bool:
        """Whether the lanes of the warp that fetches weights have copies of their own."""
        return self.projection.has_scales or not self.features.tma

    @cached_property
    def stage_scales(self) -> Layout:
        projection, per_token = self.projection, 4 * self.tile.tokens
        return Layout(
            weights=projection.scale_layout(self.tile.weight_rows).fixed,
            tokens=per_token * projection.fp8_activations,
            routes=per_token * projection.weights_tokens,
        )

    @property
    def columns(self) -> int:
        """Of the output, in one tile."""
        return self.tile.weight_rows // self.projection.halves

    @property
    def tiles(self) -> int:
        return ceil_div(self.projection.columns, self.columns)

    @property
    def band_tiles(self) -> int:
        """Of every band but the last, which may have fewer."""
        return ceil_div(self.tiles, self.bands)

    @property
    def band_columns(self) -> int:
        return min(self.band_tiles * self.columns, self.projection.columns)

    def _shared(self, stages: int) -> Layout:
        buffers = {
            "stages": stages * self.stage_bytes,
            "scales": stages * self.stage_scales.fixed,
            "overflow": 2 * self.tile.overflow * self.columns * 2,
        }
        # The projections may share a launch, so each has its own place for barriers, at the end.
        room = self.features.shared_bytes
        spare = room - 2 * _BARRIER_AREA - sum(buffers.values())
        return Layout(
            **buffers,
            unused=spare + _BARRIER_AREA * self.projection.is_up if spare >= 0 else room,
            full=8 * stages,
            empty=8 * stages,
            jobs=16 * (stages + 1),
            job_ready=8 * (stages + 1),
            tickets=4 * (stages + 1),
            ticket_ready=8 * (stages + 1),
        )


@dataclass(frozen=True)
class ResidentGemm(_StagedGemm):
    """A down projection whose blocks keep their rows in shared memory, and combine through L2.

    A stage holds the whole depth of one tile of weights.
    """

    rows: int
    """That a block has room for."""
    label = "resident"
    columns = 64
    tile = Tile(columns, (64,), "B", read_once=True)
    band_bytes = 8 << 20
    """A band of outputs is the most tiles of columns that fit this, and at least one."""
    most_bands = 3
    """In L2 at a time."""
    counter_bytes = 128 * (2 + 2 * most_bands)

    @property
    def scale_bytes(self) -> int:
        """Of one step."""
        return self.projection.scale_layout(self.columns).fixed

    def most_tokens(self, blocks: Any) -> Any:
        """Whose rows fit this many blocks, however they are routed. A multiple of 8."""
        config = self.projection.config
        return (blocks * self.rows - 7 * config.num_experts) // (8 * config.top_k) * 8

    def _shared(self, stages: int) -> Layout:
        steps, rows = self.projection.steps, self.rows
        # An MMA reads up to 56 rows past a segment's last, so other buffers follow the rows'.
        return Layout(
            rows=steps * rows * LINE_BYTES,
            weights=stages * steps * self.columns * LINE_BYTES,
            token_scales=steps * rows * 4 * self.projection.fp8_activations,
            slots=rows * 4,
            segments=rows // 8 * 16,
            weight_scales=stages * steps * self.scale_bytes,
            full=8 * stages,
            empty=8 * stages,
            writable=8 * self.most_bands,
            written=8 * self.most_bands,
            segment_count=4,
            rank=8,
        )


@dataclass(frozen=True)
class GroupedPlan:
    """Sort the routes, run two grouped GEMMs, and combine."""

    up: GroupedGemm
    down: GroupedGemm | ResidentGemm
    chained: bool = False
    """Whether one launch does both projections and the combine."""
    masked: bool = False
    """Whether `x` and `out` hold an equal batch for each expert, of which only some rows count.

    `routes` is then those counts, and each expert's scales of `x` are stored by columns.
    """
    dependent_launch: bool = True

    @property
    def config(self) -> MoEConfig:
        return self.up.projection.config

    @property
    def label(self) -> str:
        """Tells a backend's candidates apart. Tuned tables store it."""
        return f"up {self.up.label}, down {self.down.label}{', chained' * self.chained}"

    @property
    def features(self) -> Features:
        return self.up.features

    @property
    def fp8_activations(self) -> bool:
        return self.up.projection.fp8_activations

    @property
    def interleaves(self) -> bool:
        """Whether activations are kept in the order that 4-bit weights are decoded in."""
        return self.up.projection.bits == 4

    @property
    def converts_input(self) -> bool:
        return self.fp8_activations or self.interleaves

    @property
    def converts_apart(self) -> bool:
        """Whether that takes a launch of its own."""
        return self.converts_input and not (self.chained or self.masked)

    @property
    def input_buffer(self) -> str:
        """Of the converted input, which is dead by the time a later launch writes outputs."""
        return "converted" if self.chained or self.masked else "outputs"

    @property
    def bands(self) -> int:
        """The down projection and the combine take the columns in turns, to need less scratch."""
        return self.down.bands if isinstance(self.down, GroupedGemm) else 1

    def stored_columns(self, projection: Projection) -> int:
        """Of a row of the activations that the projection reads."""
        return round_up(projection.depth, NIBBLE_RUN if self.interleaves else 1)

    @cached_property
    def scratch(self) -> Layout:
        config, fp8, down = self.config, self.fp8_activations, self.down
        top_k, size = config.top_k, 1 if fp8 else 2
        hidden, inner = (self.stored_columns(gemm.projection) for gemm in (self.up, down))
        tile_table = (16 * (config.num_experts + 2), ceil_div(16 * top_k, 8))
        converted = hidden * size * self.converts_input
        if isinstance(down, ResidentGemm):
            outputs = down.most_bands * down.band_bytes, 2 * top_k * down.columns * 2
            counters = down.counter_bytes
        else:
            outputs = 0, 0 if self.masked else top_k * down.band_columns * 2
            counters = (128 + 4 * config.num_experts) * self.chained
        if self.input_buffer == "outputs":
            outputs, converted = (outputs[0], max(outputs[1], converted)), 0
        return Layout(
            outputs=outputs,
            counters=counters,
            inner=(0, top_k * inner * size),
            converted=(0, converted),
            inner_scales=(0, top_k * 4 * ceil_div(inner, ACTIVATION_GROUP) * fp8),
            converted_scales=(0, 4 * ceil_div(hidden, ACTIVATION_GROUP) * fp8),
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
    features: Features = HOPPER_FEATURES
    dependent_launch: bool = True

    @property
    def label(self) -> str:
        return f"{self.tokens} at a time, {self.warps} warps, {self.stages} stages"

    @cached_property
    def scratch(self) -> Layout:
        per_token = self.config.top_k * self.tokens * self.config.intermediate_size * 2
        return Layout(inner=(per_token * (self.tokens - 1), per_token))


Plan = GroupedPlan | DensePlan


@dataclass(frozen=True)
class CastPlan:
    """Find a tensor's peak, then cast it to NVFP4."""

    dtype: str
    rotates: bool
    features: Features
    dependent_launch: bool = True

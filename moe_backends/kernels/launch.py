"""Kernels, and the one host function that launches all of a layer's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from moe_backends.config import MoEConfig
from moe_backends.formats import get_format
from moe_backends.kernels.arguments import NUMBERS, Arguments
from moe_backends.kernels.dsl import Value
from moe_backends.kernels.plan import Plan

P = TypeVar("P", bound=Plan)
_Map: TypeAlias = cutlass.GridConstant[TensorMap]


class Kernel(ABC, Generic[P]):
    """One launch. `grid` and `tensor_maps` are traced for the host, `run` for the device."""

    name: str
    threads: int
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    """Caps the registers so that this many blocks fit."""
    cluster: int = 1

    def __init__(self, plan: P) -> None:
        self.config: MoEConfig = plan.config
        self.plan: P = plan

    @abstractmethod
    def grid(self, args: Arguments) -> tuple[Value, Value]: ...

    @abstractmethod
    def run(self, args: Arguments, *tensor_maps: Any) -> None: ...

    def tensor_maps(self, args: Arguments) -> list[TensorMap | None]:
        """`run` gets these in the same order."""
        return []

    def scratch(self, args: Arguments, name: str) -> Value:
        """The address of one of the plan's scratch buffers."""
        return args.scratch + self.plan.scratch.offset(name, Int64(args.tokens))

    def launch(self, args: Arguments, stream: Any) -> None:
        wanted = self.tensor_maps(args)
        tensor_maps = [each for each in wanted if each is not None]

        def body(values: tuple[Value, ...], *given: Any) -> None:
            rest = iter(given)
            self.run(Arguments(*values), *(None if each is None else next(rest) for each in wanted))

        entry = (_plain, _with_one_map, _with_two_maps)[len(tensor_maps)]
        entry.set_name_prefix(
            f"moeb_{self.name}", remove_cutlass_symbol=True, keep_mangled_name=False
        )
        entry(body, tuple(args), *tensor_maps).launch(
            grid=[*self.grid(args), 1],
            block=[self.threads, 1, 1],
            cluster=[self.cluster, 1, 1] if self.cluster > 1 else None,
            smem=self.shared_bytes,
            min_blocks_per_mp=self.blocks_per_sm,
            # An SM must drain to change its split of L1 and shared memory, so all ask for one.
            preferred_smem_carveout=100,
            use_pdl=self.plan.dependent_launch,
            stream=stream,
        )


@cute.kernel(preprocess=False)
def _plain(body: cutlass.Constexpr, args: tuple) -> None:
    body(args)


@cute.kernel(preprocess=False)
def _with_one_map(body: cutlass.Constexpr, args: tuple, only: _Map) -> None:
    body(args, only)


@cute.kernel(preprocess=False)
def _with_two_maps(body: cutlass.Constexpr, args: tuple, first: _Map, second: _Map) -> None:
    body(args, first, second)


@cute.jit(preprocess=False)
def _layer(launch_all: cutlass.Constexpr, stream: Any, *values: Any) -> None:
    launch_all(values, stream)


def compile_layer(launch_all: Callable[[Arguments, Any], None], config: MoEConfig, sm: int) -> Any:
    """A function of a stream's handle and the layer's `Arguments`. Needs no GPU."""
    stored = get_format(config.quant).tensors(config)
    names = [n for n in Arguments._fields if n not in Arguments._field_defaults or n in stored]

    def named(values: tuple[Value, ...], stream: Any) -> None:
        launch_all(Arguments(**dict(zip(names, values, strict=True))), stream)

    values = [(Int32 if at < NUMBERS else Int64)(0) for at in range(len(names))]
    options = f"--enable-tvm-ffi --gpu-arch sm_{sm}a"
    return cute.compile(_layer, named, cute.runtime.make_fake_stream(), *values, options=options)

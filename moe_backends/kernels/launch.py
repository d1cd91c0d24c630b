"""Kernels, and the one host function that launches all of a layer's."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from moe_backends.config import MoEConfig
from moe_backends.kernels.arguments import NUMBERS, Arguments
from moe_backends.kernels.dsl import Value
from moe_backends.kernels.plan import Plan

P = TypeVar("P", bound=Plan)


class Kernel(ABC, Generic[P]):
    """One launch. `grid` and `tensor_map` are traced for the host, `run` for the device."""

    name: str
    threads: int
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    """Caps the registers so that this many blocks fit."""

    def __init__(self, plan: P) -> None:
        self.config: MoEConfig = plan.config
        self.plan: P = plan

    @abstractmethod
    def grid(self, args: Arguments) -> tuple[Value, Value]: ...

    @abstractmethod
    def run(self, args: Arguments, tensor_map: Any) -> None: ...

    def tensor_map(self, args: Arguments) -> TensorMap | None:
        return None

    def scratch(self, args: Arguments, name: str) -> Value:
        """The address of one of the plan's scratch buffers."""
        return args.scratch + self.plan.scratch.offset(name, Int64(args.tokens))

    def launch(self, args: Arguments, stream: Any) -> None:
        tensor_map = self.tensor_map(args)
        entry, extra = (_plain, ()) if tensor_map is None else (_with_tensor_map, (tensor_map,))
        entry.set_name_prefix(
            f"moeb_{self.name}", remove_cutlass_symbol=True, keep_mangled_name=False
        )
        entry(self, tuple(args), *extra).launch(
            grid=[*self.grid(args), 1],
            block=[self.threads, 1, 1],
            smem=self.shared_bytes,
            min_blocks_per_mp=self.blocks_per_sm,
            # An SM must drain to change its split of L1 and shared memory, so all ask for one.
            preferred_smem_carveout=100,
            use_pdl=self.plan.dependent_launch,
            stream=stream,
        )


@cute.kernel(preprocess=False)
def _plain(kernel: cutlass.Constexpr, args: tuple) -> None:
    kernel.run(Arguments(*args), None)


@cute.kernel(preprocess=False)
def _with_tensor_map(
    kernel: cutlass.Constexpr, args: tuple, tensor_map: cutlass.GridConstant[TensorMap]
) -> None:
    kernel.run(Arguments(*args), tensor_map)


@cute.jit(preprocess=False)
def _layer(launch_all: cutlass.Constexpr, args: tuple, stream: Any) -> None:
    launch_all(Arguments(*args)._replace(band=Int32(0)), stream)


def compile_layer(launch_all: Callable[[Arguments, Any], None], sm: int) -> Any:
    """A function of (`Arguments` as a tuple, a stream's handle). Needs no GPU."""
    args = tuple(
        (Int32 if at < NUMBERS else Int64)(0) for at in range(Arguments._fields.index("band"))
    )
    options = f"--enable-tvm-ffi --gpu-arch sm_{sm}a"
    return cute.compile(_layer, launch_all, args, cute.runtime.make_fake_stream(), options=options)

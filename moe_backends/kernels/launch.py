"""Turns a list of kernels into one host function that launches them all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute
from cutlass.experimental.cuda import TensorMap

from moe_backends.kernels.arguments import NUMBERS, Arguments
from moe_backends.kernels.dsl import Value
from moe_backends.kernels.plan import Plan


class Kernel(ABC):
    """One launch. `grid` and `tensor_map` are traced for the host, `run` for the device."""

    name: str
    threads: int
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    """Caps the registers so that this many blocks fit."""

    def __init__(self, plan: Plan) -> None:
        self.config = plan.config
        self._plan = plan

    @abstractmethod
    def grid(self, args: Arguments) -> tuple[Value, Value]: ...

    @abstractmethod
    def run(self, args: Arguments, tensor_map: Any) -> None: ...

    def tensor_map(self, args: Arguments) -> TensorMap | None:
        return None

    def scratch(self, args: Arguments, name: str) -> Value:
        """The address of one of the plan's scratch buffers."""
        return args.scratch + self._plan.scratch.offset(name, Int64(args.tokens))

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
            use_pdl=self._plan.dependent_launch,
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
def _layer(kernels: cutlass.Constexpr, args: tuple, stream: Any) -> None:
    for kernel in kernels:
        kernel.launch(Arguments(*args), stream)


def compile_kernels(kernels: Sequence[Kernel], sm: int) -> Any:
    """A function of (`Arguments` as a tuple, a stream's handle). Needs no GPU."""
    args = tuple((Int32 if at < NUMBERS else Int64)(0) for at in range(len(Arguments._fields)))
    options = f"--enable-tvm-ffi --gpu-arch sm_{sm}a"
    return cute.compile(
        _layer, list(kernels), args, cute.runtime.make_fake_stream(), options=options
    )

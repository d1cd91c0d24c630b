"""Kernels, and the one host function that launches all of a plan's."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeAlias, TypeVar

import cutlass
from cutlass import Int64, cute
from cutlass._mlir import ir
from cutlass.experimental.cuda import TensorMap

from moe_backends.arch import ADA, AMPERE
from moe_backends.config import MoEConfig
from moe_backends.kernels.arguments import Arguments
from moe_backends.kernels.dsl import Value
from moe_backends.kernels.plan import CastPlan, Plan

L = TypeVar("L", bound=Plan | CastPlan)
P = TypeVar("P", bound=Plan)
_Map: TypeAlias = cutlass.GridConstant[TensorMap]
_OLDEST_CPUS = {"x86_64": ("x86-64", "sse2"), "aarch64": ("generic", "neon")}


class Launch(ABC, Generic[L]):
    """`grid` and `tensor_maps` are traced for the host, and `run` for the device."""

    name: str
    threads: int
    shared_bytes: int = 0
    blocks_per_sm: int = 0
    """Caps the registers so that this many blocks fit."""
    cluster: int = 1
    shared_percent: int = 0
    """Of an SM's L1, to be set aside as shared memory."""

    def __init__(self, plan: L) -> None:
        self.plan: L = plan

    @abstractmethod
    def grid(self, args: Any) -> tuple[Value, Value]: ...

    @abstractmethod
    def run(self, args: Any, *tensor_maps: Any) -> None: ...

    def tensor_maps(self, args: Any) -> list[TensorMap | None]:
        """`run` gets these in the same order."""
        return []

    def launch(self, args: Any, stream: Any) -> None:
        """`args` is a named tuple."""
        wanted = self.tensor_maps(args)
        tensor_maps = [each for each in wanted if each is not None]

        def body(values: tuple[Value, ...], *given: Any) -> None:
            rest = iter(given)
            self.run(args._make(values), *(None if each is None else next(rest) for each in wanted))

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
            preferred_smem_carveout=self.shared_percent,
            use_pdl=self.plan.dependent_launch and self.plan.features.tma,
            stream=stream,
        )


class Kernel(Launch[P]):
    """One of a layer's launches."""

    # An SM must drain to change its split of L1 and shared memory, so all ask for one.
    shared_percent = 100

    @property
    def config(self) -> MoEConfig:
        return self.plan.config

    def scratch(self, args: Arguments, name: str) -> Value:
        """The address of one of the plan's scratch buffers."""
        return args.scratch + self.plan.scratch.offset(name, Int64(args.tokens))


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


def compile_launches(
    launch_all: Callable[[tuple[Value, ...], Any], None], types: Sequence[Any], sm: int
) -> Any:
    """A function of a stream's handle and of values of these types. Needs no GPU."""
    stream, values = cute.runtime.make_fake_stream(), [kind(0) for kind in types]
    options = f"--enable-tvm-ffi --gpu-arch sm_{sm}{'' if sm in AMPERE | ADA else 'a'}"
    function = cute.compile(_layer, launch_all, stream, *values, options=options)
    _keep_to_any_cpu(function.ir_module)
    return function


def _keep_to_any_cpu(module: ir.Module) -> None:
    """An export would use all of this CPU's instructions, and a cache moves between machines."""
    cpu, feature = _OLDEST_CPUS[platform.machine()]
    with module.context:
        target = {
            "target_cpu": ir.StringAttr.get(cpu),
            # An empty list would mean this CPU's.
            "target_features": ir.Attribute.parse(f'#llvm.target_features<["+{feature}"]>'),
        }
    for each in module.body:
        if each.operation.name == "llvm.func":
            for name, value in target.items():
                each.attributes[name] = value

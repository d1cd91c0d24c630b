"""The tables in docs/support.md. `python -m tests.docs.support_table` rewrites them."""

import re
from pathlib import Path

from moe_backends import arch, available_backends

PAGE = Path(__file__).parents[2] / "docs" / "support.md"


def current_page():
    backends = [
        each
        for _, each in sorted(available_backends().items())
        if each.__module__.startswith("moe_backends.") and each.SUPPORTED_SMS
    ]
    by_sm = [
        [sm, gpus(sm), *(status(each, sm) for each in backends)] for sm in sorted(arch.KNOWN_SMS)
    ]
    by_backend = [
        [
            f"`{each.name}`",
            ", ".join(f"`{mode}`" for mode in sorted(each.SUPPORTED_QUANT_MODES)),
            "yes" if each.BATCH_INVARIANT else "no",
        ]
        for each in backends
    ]
    tables = [
        table(["SM", "GPUs", *(f"`{each.name}`" for each in backends)], by_sm),
        table(["Backend", "Formats", "Batch invariant"], by_backend),
    ]
    pattern = r"(?s)(?<=<!-- generated -->\n).*(?=<!-- end -->)"
    page, found = re.subn(pattern, "\n" + "\n".join(tables) + "\n", PAGE.read_text())
    assert found == 1
    return page


def gpus(sm):
    return ", ".join(name for name, its_sm in arch.SM_OF_GPU.items() if its_sm == sm)


def status(backend, sm):
    if sm not in backend.SUPPORTED_SMS:
        return "no"
    level = "run" if sm in arch.RUN_SMS else "profile" if sm in arch.PROFILED_SMS else "compiled"
    return level + ", by name" * (sm in backend.EMULATED_SMS)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(map(str, cells))} |\n" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(current_page())

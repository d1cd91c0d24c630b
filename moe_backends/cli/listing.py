"""`moe-backends list`: what is installed, and does it fit together?"""

from moe_backends.cli import options
from moe_backends.cli.console import one_line_messages


def list_backends(json: options.Json = False) -> None:
    """List the installed backends, and check library versions."""
    with one_line_messages():
        from moe_backends.cli import report
        from moe_backends.cli.versions import components
        from moe_backends.registry import available_backends

        backends = [
            {
                "name": name,
                "sms": None if each.SUPPORTED_SMS is None else sorted(each.SUPPORTED_SMS),
                "formats": sorted(each.SUPPORTED_QUANT_MODES),
                "priority": each.PRIORITY,
                "package": each.__module__.partition(".")[0],
            }
            for name, each in available_backends().items()
        ]
        versions = components()
        if json:
            report.print_json(backends=backends, versions=versions)
            return
        blanks = {"name": "", "sms": "any", "priority": "by name", "package": "", "formats": ""}
        rows = [[_cell(each[key], blank) for key, blank in blanks.items()] for each in backends]
        report.print_section("Backends", [["name", "SM", "priority", "package", "formats"], *rows])
        report.print_section(
            "Versions", [(v.name, v.installed or "not found", v.required) for v in versions]
        )
        report.print_section("Mismatches", [(v.mismatch,) for v in versions if v.mismatch])


def _cell(value: object, blank: str) -> str:
    if value is None:
        return blank
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)

"""A vLLM worker extension that reports which GPU kernels ran."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch.profiler import ProfilerActivity, profile


class KernelTracing:
    def start_kernel_trace(self) -> None:
        self._kernel_trace = profile(activities=[ProfilerActivity.CUDA])
        self._kernel_trace.start()

    def stop_kernel_trace(self) -> dict[str, list[str]]:
        """The names of the kernels that graphs launched, and of those launched one by one."""
        torch.cuda.synchronize()
        self._kernel_trace.stop()
        with TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._kernel_trace.export_chrome_trace(str(path))
            events = json.loads(path.read_text())["traceEvents"]
        replays = {e["args"]["correlation"] for e in events if "GraphLaunch" in e.get("name", "")}
        names: dict[str, set[str]] = {"graph": set(), "eager": set()}
        for event in events:
            if event.get("cat") == "kernel":
                launch = "graph" if event["args"]["correlation"] in replays else "eager"
                names[launch].add(event["name"])
        return {launch: sorted(kernels) for launch, kernels in names.items()}

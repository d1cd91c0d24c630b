"""`--moe-backend moeb` for vLLM, which calls `register` in each of its processes."""

from moe_backends.vllm_plugin import version


def register() -> None:
    """Add our names to `--moe-backend`. Calling it again changes nothing."""
    if version.is_tested():
        # Another version of vLLM may lack what this module imports.
        from moe_backends.vllm_plugin import hooks

        hooks.install()
    else:
        version.refuse_flag()

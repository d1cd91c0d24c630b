"""`--moe-backend moeb` for vLLM, which calls `register` in each of its processes."""


def register() -> None:
    """Add our names to `--moe-backend`. Calling it again changes nothing."""
    # Not at the top, since the commands use some modules of this package without vLLM.
    from moe_backends.vllm_plugin import version

    if version.is_tested():
        # Another version of vLLM may lack what this module imports.
        from moe_backends.vllm_plugin import hooks

        hooks.install()
    else:
        version.refuse_flag()

"""The errors and warnings of backend selection."""


class UnsupportedError(RuntimeError):
    """No backend, or not the one insisted on, can run a layer. The message says why."""


class OverrideError(UnsupportedError):
    """A layer needs a fallback, which `use_backend` forbids. pytest reports it as a skip."""


class FallbackWarning(UserWarning):
    """A layer runs on something other than what was asked for."""


class BrokenBackendWarning(UserWarning):
    """An installed backend could not be loaded, and is left out."""


class TableWarning(UserWarning):
    """A tuned table is damaged, stale or foreign, and is not used."""

"""CuTe DSL kernels. `plan`, `arguments` and `cache` import no CUTLASS until a kernel is needed."""

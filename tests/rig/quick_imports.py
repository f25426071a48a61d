"""Halve the import of torch_xla 2.9, which is most of what a tiny job costs.

The Makefile has the current stack load this when QUICK_IMPORTS is set. It leaves out two features
that no test uses, and that pull in Inductor. The images' stacks import all of torch_xla.
"""

import gc
import sys
import types

LEFT_OUT = {
    "torch_xla.experimental.gru": ["GRU"],
    "torch_xla.stablehlo": ["save_as_stablehlo", "save_torch_model_as_stablehlo"],
}


class LeftOut:
    def __init__(self, *_, **__):
        raise NotImplementedError("left out by tests/rig/quick_imports.py")


for module, names in LEFT_OUT.items():
    sys.modules[module] = types.ModuleType(module)
    vars(sys.modules[module]).update(dict.fromkeys(names, LeftOut))
gc.set_threshold(100_000)

"""The toolbox: seven files that import no sibling, so each can be copied alone. docs/toolbox.md describes them."""

import importlib
import logging
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

# diffusers and peft import bitsandbytes. On a CPU with AVX-512 it then asks the Hub for an inference kernel that
# nothing here uses, and complains if it gets none. A local override that holds no kernel keeps it off the network.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


class _OldPaths:
    """Lets programs written against earlier releases import `common.run` and the like, from trainer/compat/."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}."):
            return None
        paths = importlib.import_module(f"{__name__.removesuffix('common')}trainer.compat.paths")
        module = paths.old_module(__name__, name.removeprefix(f"{__name__}."))
        return module and ModuleSpec(name, self, loader_state=module)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return spec.loader_state

    def exec_module(self, module: ModuleType) -> None:
        pass


sys.meta_path.append(_OldPaths())  # last, so it is asked only for modules that have no file

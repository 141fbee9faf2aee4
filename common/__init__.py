"""What the scripts share: seven toolbox files, and folders that each import only those before them.

    system, formats, model, dataset, engine, startup, loop

diffusers, transformers and peft are imported inside the functions that use them. They take seconds to import and
print while they do, and a mistyped flag should not wait for that.
"""

import logging
import os

from .system.old_paths import keep_old_paths as _keep_old_paths

# diffusers and peft import bitsandbytes. On a CPU with AVX-512 it then asks the Hub for an inference kernel that
# nothing here uses, and complains if it gets none. A local override that holds no kernel keeps it off the network.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

_keep_old_paths(__name__)

"""The toolbox: seven files that import no sibling, so each can be copied alone. docs/reference.md describes them."""

import logging
import os

__version__ = "0.2.0"

# diffusers and peft import bitsandbytes. On a CPU with AVX-512 it then asks the Hub for an inference kernel that
# nothing here uses, and complains if it gets none. A local override that holds no kernel keeps it off the network.
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)

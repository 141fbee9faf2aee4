"""What the scripts share: seven toolbox files, and folders that each import only those before them.

    system, formats, model, dataset, engine, startup, loop

diffusers, transformers and peft are imported inside the functions that use them. They take seconds to import and
print while they do, and a mistyped flag should not wait for that.
"""

from .system.old_paths import keep_old_paths as _keep_old_paths

_keep_old_paths(__name__)

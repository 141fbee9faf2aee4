"""The trainer imports the files of `common/` through this one, since a wheel names them `cogtune.common`.

Two of them go by longer names here, since `device` and `ema` are variables everywhere.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "trainer":
    from common import __version__, checkpointing, optimizers, rope, samplers, schedules
    from common import device as devices
    from common import ema as ema_tools
else:
    from ..common import __version__, checkpointing, optimizers, rope, samplers, schedules
    from ..common import device as devices
    from ..common import ema as ema_tools

__all__ = ["__version__", "checkpointing", "devices", "ema_tools", "optimizers", "rope", "samplers", "schedules"]

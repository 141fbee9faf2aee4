"""The files of `common/`. That is `common` in a checkout and `cogtune.common` in a wheel, and only this file knows.

Two of them go by longer names here, since `device` and `ema` are variables everywhere.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "trainer":
    from common import checkpointing, optimizers, rope, samplers, schedules
    from common import device as devices
    from common import ema as ema_tools
else:
    from ..common import checkpointing, optimizers, rope, samplers, schedules
    from ..common import device as devices
    from ..common import ema as ema_tools

__all__ = ["checkpointing", "devices", "ema_tools", "optimizers", "rope", "samplers", "schedules"]

"""Every name in `common/`. That is `common` in a checkout and `cogtune.common` in a wheel, and only this file knows."""
# ruff: noqa: F403

from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "trainer":
    from common.checkpointing import *
    from common.device import *
    from common.ema import *
    from common.optimizers import *
    from common.rope import *
    from common.samplers import *
    from common.schedules import *
else:
    from ..common.checkpointing import *
    from ..common.device import *
    from ..common.ema import *
    from ..common.optimizers import *
    from ..common.rope import *
    from ..common.samplers import *
    from ..common.schedules import *

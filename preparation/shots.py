"""The path under which a release offered these names."""

from trainer.data.shots import SHORTEST, Stretch, find_stretches, is_repeat

__all__ = ["SHORTEST", "Stretch", "find_stretches", "is_repeat"]

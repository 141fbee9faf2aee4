"""The path under which a release offered these names."""

from trainer.data.watching import THUMBNAIL, Seen, is_black, watch

__all__ = ["THUMBNAIL", "Seen", "is_black", "watch"]

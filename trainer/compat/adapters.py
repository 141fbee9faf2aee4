"""Released names that today's code has no use for, written on top of what it has."""


def keep_old_paths(package: str) -> None:
    """Importing `common` does this."""

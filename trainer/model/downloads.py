"""Download a model or a data set from the Hugging Face Hub, and explain failures plainly."""

import errno
import re
from pathlib import Path
from typing import Any

from ..console import DISK_FULL
from ..errors import RunError, UserError, first_line


def is_hub_name(name: str) -> bool:
    """Whether a name has the form owner/name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def download(name: str, repo_type: str, **options: Any) -> Path:
    """Download a Hub repository, or part of it, and return its folder. Failures become plain messages."""
    if not is_hub_name(name) or Path(name).exists():
        raise UserError(f"there is no folder {name}, and it is not a Hub {repo_type} name such as owner/name")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, repo_type=repo_type, **options))
    except Exception as error:  # the client has a class for each HTTP and network failure
        raise _download_failure(name, repo_type, error) from error


def _download_failure(name: str, repo_type: str, error: Exception) -> Exception:
    """Return the error to show for a failed download."""
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError, OfflineModeIsEnabled

    kept = "The files that have arrived whole are kept"
    if isinstance(error, OSError) and error.errno in (*DISK_FULL, errno.EROFS, errno.EACCES):
        return UserError(
            f"{name} cannot be downloaded to this disk ({error.strerror}): free some space, or choose another "
            f"place with --cache_dir. {kept}"
        )

    # When the Hub fails, the client looks in its cache, and may wrap the real cause in an error about that.
    cause: BaseException = error
    if isinstance(error, LocalEntryNotFoundError) and error.__cause__:
        cause = error.__cause__
    response = getattr(cause, "response", None)
    status = getattr(response, "status_code", 0)
    if status == 429 or status >= 500:
        return RunError(f"the Hub answered with status {status} for {name}, so it is busy: run again later. {kept}")
    if isinstance(cause, HfHubHTTPError | ValueError):
        return UserError(
            f"there is no folder {name}, and the Hub gave no {repo_type} of that name ({first_line(cause)}). "
            "Check the spelling, and log in if it is private"
        )
    if isinstance(error, LocalEntryNotFoundError | OfflineModeIsEnabled):
        return UserError(
            f"there is no folder {name}, the cache lacks all or part of it, and the Hub gave no {repo_type}, as it "
            f"cannot be reached ({first_line(cause)}). Check the connection, and that HF_HUB_OFFLINE is not set"
        )
    return RunError(f"the download of {name} broke off ({first_line(error)}): run again. {kept}")

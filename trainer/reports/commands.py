"""The commands that report.html gives its reader to paste."""

from html import escape
from pathlib import Path

from ..console import as_installed, command_line


def export_command(checkpoint: Path, folder_suffix: str) -> str:
    flags = ["--checkpoint", checkpoint, "--output_dir", f"{checkpoint.parent}-{folder_suffix}"]
    return f"<code>{as_installed('python export.py')} {escape(command_line(*flags))}</code>"

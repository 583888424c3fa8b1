"""Training rows: reading them from files and datasets, and turning them into token ids."""

from fp8lora.data.files.reader import read_rows
from fp8lora.data.rows import DataError

__all__ = ["DataError", "read_rows"]

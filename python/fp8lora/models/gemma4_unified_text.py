"""The text model of the Gemma 4 with no encoders. Its attention is the same."""

from . import gemma4_text
from .family import Family

FAMILY = Family("gemma4_unified_text", obstacle=gemma4_text.FAMILY.obstacle)

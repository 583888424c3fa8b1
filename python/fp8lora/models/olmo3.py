"""OLMo 3: OLMo 2, with a sliding window in most layers."""

from .family import Family

FAMILY = Family("olmo3")

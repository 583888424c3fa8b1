"""OLMo 2. The fused layer lacks its norms, which follow each sublayer."""

from .family import Family

FAMILY = Family("olmo2")

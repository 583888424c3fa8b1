"""SmolLM3. The fused layer cannot leave out the rotary, as some of its layers do."""

from .family import Family

FAMILY = Family("smollm3")

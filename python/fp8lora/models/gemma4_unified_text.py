"""The text model of the Gemma 4 with no encoders. It has no inputs for each layer."""

from fp8lora.models import gemma4_text
from fp8lora.models.family import Family

FAMILY = Family(
    "gemma4_unified_text",
    "Gemma4UnifiedTextModel",
    gemma4_text.layer("Gemma4Unified"),
    embedding="Gemma4UnifiedTextScaledWordEmbedding",
    package="gemma4_unified",
    obstacle=gemma4_text.obstacle,
)

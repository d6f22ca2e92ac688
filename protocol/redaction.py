"""Declares which fields a redacted trace may show. All other text is replaced."""

from typing import Annotated

# The field names something or says where it is, and holds no prompt, output or secret.
type Unredacted[T] = Annotated[T, "unredacted"]

"""The quantized modules other than FpxLinear, and how a module's kind is told."""

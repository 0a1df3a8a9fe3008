"""The readers of other tools' quantized tensors. Each gives codes that are not yet packed."""

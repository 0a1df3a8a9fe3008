"""Turns a model's layers into quantized ones, and back."""

"""Linears that normalize their input."""

from support.linear_case import LinearCase

# The format, dtype, N of each segment, K and further features.
NORMS = {
    "rms multiply": ("fp6_e2m3", "bfloat16", [48, 16, 16], 2048, {}),
    "rms modulate": ("int4_g128", "float16", [40, 40], 1168, {"epilogue": "swiglu"}),
    "layer multiply add": ("fp6_e3m2", "float16", [24], 4240, {"residual": True}),
    "layer": ("nvfp4", "bfloat16", [24], 48, {}),
}


def norm_case(words, tokens):
    format, dtype, rows, size_k, features = NORMS[words]
    return LinearCase(format, dtype, tokens, rows, size_k, norm=words, **features)

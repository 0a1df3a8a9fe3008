"""What all quantized modules share. FpxLinear stays in _linear.py, where pickles look for it."""

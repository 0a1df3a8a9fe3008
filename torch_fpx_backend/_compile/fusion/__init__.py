"""The passes over Inductor's ATen graphs, after autograd has taken the values that it needs."""

"""Quantizing with the help of sample inputs."""

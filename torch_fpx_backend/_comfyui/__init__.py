"""The nodes for ComfyUI. Only loading.py and nodes.py import it, so the rest is tested without."""

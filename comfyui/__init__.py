"""The node pack. Link or copy this folder into ComfyUI's custom_nodes; see docs/web-uis.md."""

from torch_fpx_backend._comfyui.nodes import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS

__all__ = ["NODE_CLASS_MAPPINGS", "NODE_DISPLAY_NAME_MAPPINGS"]

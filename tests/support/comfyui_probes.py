"""Nodes for the tests, which a real ComfyUI loads from its custom_nodes."""

import torch


class Limit:
    """ComfyUI never loads a model in part on the CPU, so this loads a share and unloads some."""

    FUNCTION, RETURN_TYPES = "run", ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL",), "share": ("FLOAT",)}}

    def run(self, model, share):
        class Limited(type(model)):
            def partially_load(self, device, extra_memory=0, **options):
                # With a shrinking budget, ComfyUI would patch its own dense layers twice.
                self.detach()
                super().partially_load(device, share * self.model_size(), **options)
                return super().partially_load(device, -0.05 * self.model_size(), **options)

        limited = model.clone()
        limited.__class__ = Limited
        return (limited,)


class Keep:
    FUNCTION, RETURN_TYPES, OUTPUT_NODE = "run", (), True

    @classmethod
    def INPUT_TYPES(cls):
        sockets = {"latent": ("LATENT",), "model": ("MODEL",), "text": ("CONDITIONING",)}
        return {"required": {"path": ("STRING",)}, "optional": sockets}

    def run(self, path, latent=None, model=None, text=None):
        sizes = model and (model.model_size(), model.loaded_size())
        torch.save({"values": latent["samples"] if latent else text[0][0], "sizes": sizes}, path)
        return {}


NODE_CLASS_MAPPINGS = {"Limit": Limit, "Keep": Keep}

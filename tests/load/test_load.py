"""fpx.load: its sources, its arguments, and the models that it builds."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.checkpoint_files import check_layer, contents, fp8
from support.gguf_files import blocks, llama_tensors, write_gguf, write_llama
from support.hub_models import flux, flux_pipeline, llama, output, t5, unet
from support.integer_files import nf4

import torch_fpx_backend as fpx


@pytest.mark.parametrize("build", [llama, t5, unet])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_dense_models_and_ours_in_folders_and_files(build, is_quantized, device, tmp_path):
    model = build().to(device)
    if is_quantized:
        fpx.quantize_(model)
    model.save_pretrained(tmp_path / "folder")
    fpx.save(model, tmp_path / "file.safetensors")
    for source in ("folder", "file.safetensors"):
        loaded = fpx.load(tmp_path / source, device, torch.float32)
        assert (type(loaded), loaded.training) == (type(model), False)
        assert torch.equal(output(loaded, device), output(model, device))
    assert str(tmp_path).encode() not in (tmp_path / "file.safetensors").read_bytes()


def test_no_code_is_fetched_for_a_local_model(tmp_path, monkeypatch):
    (model := llama()).save_pretrained(tmp_path)
    load, asked = type(model).from_pretrained, []

    def record(*args, **options):
        asked.append(options.get("use_kernels"))
        return load(*args, **options)

    monkeypatch.setattr(type(model), "from_pretrained", record)
    fpx.load(tmp_path)
    assert asked == [False]


def test_dtypes_are_those_of_from_pretrained(tmp_path):
    (model := t5()).save_pretrained(tmp_path)
    expected = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    assert contents(fpx.load(tmp_path / "model.safetensors", dtype=torch.half)) == contents(
        expected
    )


def test_a_head_that_the_file_unties_stays_so(tmp_path):
    model = llama(tie_word_embeddings=True)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path)
    loaded = fpx.load(tmp_path / "model.safetensors")
    loaded.tie_weights(recompute_mapping=False)
    assert torch.equal(output(loaded), output(model))


def test_a_bare_file_takes_its_config_in_any_form(tmp_path):
    (model := llama()).save_pretrained(folder := tmp_path / "folder")
    file = (folder / "model.safetensors").rename(tmp_path / "bare.safetensors")
    with pytest.raises(ValueError, match=r"bare\.safetensors: .*pass config="):
        fpx.load(file)
    for config in (folder, str(folder / "config.json"), model.config, model.config.to_dict()):
        assert torch.equal(output(fpx.load(file, config=config)), output(model))


def test_a_config_that_is_not_json_does_not_stop_a_save(tmp_path, caplog):
    (model := llama()).config.mine = object()
    fpx.save(model, file := tmp_path / "a.safetensors")
    assert "load will need config=" in caplog.text
    assert torch.equal(output(fpx.load(file, config=llama().config)), output(model))


@pytest.mark.parametrize("name", ["", "model.safetensors"])
def test_a_missing_weight_is_not_made_up(name, tmp_path):
    llama().save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"has no model\.norm\.weight"):
        fpx.load(tmp_path / name)


@pytest.mark.parametrize(
    ("options", "match"),
    [
        ({"source": 3}, "must be a str or a Path"),
        ({"source": "./absent"}, "no such file or folder"),
        ({"source": "absent.gguf"}, "no such file or folder"),
        ({"dtype": "float16"}, "dtype is"),
        ({"device": "gpu"}, "device cannot be"),
        ({"device": "meta"}, "meta"),
        ({"config": 3}, "config is a path"),
        ({"config": {"model_type": "unheard of"}}, "names no architecture"),
    ],
    ids=str,
)
def test_bad_arguments(options, match, tmp_path):
    save_file({"weight": torch.ones(1)}, file := tmp_path / "a.safetensors")
    with pytest.raises(ValueError, match=match):
        fpx.load(**{"source": file} | options)


def test_a_pipeline_with_another_tools_component(tmp_path):
    (pipeline := flux_pipeline()).save_pretrained(tmp_path)
    file = tmp_path / "transformer/diffusion_pytorch_model.safetensors"
    stored = nf4(*pipeline.transformer.proj_out.weight.shape, block=16)
    save_file(load_file(file) | stored.named("proj_out"), file)
    config = json.loads(file.with_name("config.json").read_text())
    config["quantization_config"] = stored.config
    file.with_name("config.json").write_text(json.dumps(config))
    loaded = fpx.load(tmp_path)
    assert type(loaded) is type(pipeline)
    check_layer(loaded.transformer.proj_out, stored.weight)


def test_a_denoisers_prefix_is_taken_off_and_the_rest_of_the_pipeline_left(tmp_path):
    stored = fp8(shape=(), size=(model := flux()).proj_out.weight.shape)
    tensors = model.state_dict() | stored.named("proj_out")
    tensors = {f"model.diffusion_model.{name}": each for name, each in tensors.items()}
    save_file(tensors | {"vae.weight": torch.ones(2)}, file := tmp_path / "all.safetensors")
    check_layer(
        fpx.load(file, config=model.config | {"_class_name": type(model).__name__}).proj_out,
        stored.weight,
    )


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository that is a folder, and the cache that its files are copied to."""
    repository, cache = tmp_path / "repository", tmp_path / "cache"
    repository.mkdir()
    cache.mkdir()

    def names(*_, **__):
        return [str(path.relative_to(repository)) for path in repository.rglob("*.*")]

    def download(_, name, **__):
        (cache / name).parent.mkdir(exist_ok=True)
        shutil.copy(repository / name, cache / name)

    def snapshot(repo, allow_patterns):
        for name in names():
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                download(repo, name)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "list_repo_files", names)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    return repository, lambda: {path.name for path in cache.rglob("*.*")}


def test_of_a_gguf_repository_only_the_chosen_file_is_downloaded(hub):
    repository, cached = hub
    write_llama(repository / "tiny-Q8_0.gguf", llama_tensors("Q8_0"), split_max_tensors=6)
    write_llama(repository / "tiny-Q4_K.gguf", llama_tensors("Q4_K"))
    write_gguf(repository / "mmproj-Q8_0.gguf", {"a": blocks("Q8_0", 1, 32)})
    with pytest.raises(ValueError, match=r"has tiny-Q4_K\.gguf, tiny-Q8_0-00001-of-00002\.gguf;"):
        fpx.load("owner/tiny")
    assert fpx.load("owner/tiny:q8_0").lm_head.format == "int8_g32"
    assert cached() == {f"tiny-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)}
    assert fpx.load("owner/tiny/tiny-Q4_K.gguf").lm_head.format == "q4_k"


def test_a_folder_is_not_confused_with_one_whose_name_is_longer(hub):
    repository, cached = hub
    for name, type in (("Q4_K", "Q4_K"), ("Q4_K_L", "Q6_K")):
        (repository / name).mkdir()
        write_llama(repository / name / f"tiny_{name}.gguf", llama_tensors(type))
    assert fpx.load("owner/tiny/Q4_K").lm_head.format == "q4_k"
    assert cached() == {"tiny_Q4_K.gguf"}
    assert fpx.load("owner/tiny:Q4_K_L").lm_head.format == "q6_k"


def test_of_another_repository_only_the_usual_weights_are_downloaded(hub):
    repository, cached = hub
    (model := llama()).save_pretrained(repository)
    for name in ("pytorch_model.bin", "model.fp16.safetensors", "consolidated.safetensors"):
        (repository / name).touch()
    assert torch.equal(output(fpx.load("owner/tiny")), output(model))
    assert cached() == {"config.json", "generation_config.json", "model.safetensors"}

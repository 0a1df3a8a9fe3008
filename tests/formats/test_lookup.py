"""Formats are found by their fields, whatever their names."""

from torch_fpx_backend._formats.elements import format_name
from torch_fpx_backend._native import core


def test_the_fields_of_a_format_find_it_and_no_other():
    for format in core.all_formats():
        fields = format.element, format.scale_type, format.group_size, format.zero_kind
        assert core.format_with(*fields, format.zero_type).name == format.name


def test_fields_that_no_format_has():
    assert core.format_with("int4") is None
    assert core.format_with("fp4_e2m1", "e8m0", 16) is None
    assert core.format_with("fp4_e2m1", "float16", 32, "offset") is None


def test_another_librarys_weight_is_named_by_its_block_format_or_its_element():
    assert format_name("fp4_e2m1", "e4m3") == "nvfp4"
    assert format_name("fp4_e2m1", "e8m0") == "mxfp4"
    assert format_name("fp8_e4m3fnuz", "e8m0") == "fp8_e4m3fnuz"
    assert format_name("int4", "float") == "int4"

import dataclasses
import random

import pytest

from aoquant.core.scheme import STRINGS, Scheme, parse


@pytest.mark.parametrize(
    ("text", "element", "group_size", "activation", "per_tensor"),
    [
        *((f"int4wo-{size}", "int4", size, None, False) for size in (32, 64, 128, 256)),
        ("int4wo", "int4", 128, None, False),
        ("int4wo-per_row", "int4", None, None, False),
        ("int8wo", "int8", None, None, False),
        ("int8dq", "int8", None, "int8", False),
        ("fp8wo", "fp8", None, None, False),
        ("fp8dq", "fp8", None, "fp8", False),
        ("fp8dq-per_row", "fp8", None, "fp8", False),
        ("fp8dq-per_tensor", "fp8", None, "fp8", True),
    ],
)
def test_each_string_in_any_case_and_spacing(text, element, group_size, activation, per_tensor):
    expected = Scheme(element, group_size, element != "int4", activation, per_tensor)
    assert parse(text) == parse(f" \t{text.upper()}\r\n") == parse(str(expected)) == expected
    assert expected.bits == (4 if element == "int4" else 8)
    assert expected.is_integer == (element != "fp8")


@pytest.mark.parametrize("text", [None, "", "  ", "none", " None "])
def test_no_scheme(text):
    assert parse(text) is None


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("int4wo_128", "int4wo-128"),
        ("int4-64", "int4wo-64"),
        ("int8w0", "int8wo"),
        ("fp8dq-per-tensor", "fp8dq-per_tensor"),
        ("fp8dq-row", "fp8dq-per_row"),
        ("nvfp4", "nvfp4wo"),
        ("MXFP4", "mxfp4wo"),
        ("nf4", "nf4wo-64"),
        ("nf4wo", "nf4wo-64"),
        ("nf4-128", "nf4wo-128"),
        ("IQ4_NL", "iq4wo-32"),
        ("Q4_0", "int4wo-32-sym"),
        ("int4wo-128-symm", "int4wo-128-sym"),
        # SGLang took these.
        ("int8wo-128", "int8wo"),
        ("int8dq-per_row", "int8dq"),
        ("fp8wo-per_row", "fp8wo"),
        ("gemlite-4-64", "int4wo-64"),
        ("gemlite-32-4-128", "int4wo-128"),
        ("gemlite-4-None", "int4wo-per_row"),
        ("gemlite-8-None", "int8wo"),
        ("gemlite-32-8-64", "int8wo"),
        ("gemlite-2-16", "int4wo-128"),
    ],
)
def test_a_wrong_string_gets_the_list_and_what_was_meant(text, meant):
    with pytest.raises(ValueError, match="unknown config string") as error:
        parse(text)
    advice, _, listed = str(error.value).partition("The strings are")
    assert repr(meant) in advice
    assert all(string in listed for string in STRINGS)


def test_one_slip_of_the_finger_is_never_taken_for_another_scheme():
    rng = random.Random(0)
    for _ in range(300):
        text = rng.choice(list(STRINGS))
        at = rng.randrange(len(text))
        typo = text[:at] + rng.choice(["", "x", "0", "--"]) + text[at + 1 :]
        if typo not in STRINGS:
            with pytest.raises(ValueError, match=r"Did you mean|use '"):
                parse(typo)


@pytest.mark.parametrize("value", [4, True, b"int8wo", ["int8wo"]])
def test_only_text_is_parsed(value):
    with pytest.raises(TypeError, match="a config string such as"):
        parse(value)


def test_a_huge_string_gets_a_short_error():
    with pytest.raises(ValueError, match="unknown config string") as error:
        parse("int4" * 100_000)
    assert len(str(error.value)) < 500


def test_other_schemes_print_apart():
    others = [Scheme("int4", 128), Scheme("int8", symmetric=False), Scheme("fp8", 128), Scheme("fp4", 32)]
    assert list(map(str, others)) == ["int4wo-128-sym", "int8wo-asym", "fp8wo-128", "mxfp4wo"]


def test_w4a8_schemes_print_apart():
    schemes = [Scheme("int4", 128, activation=activation) for activation in (None, "int8", "fp8")]
    assert list(map(str, schemes)) == ["int4wo-128-sym", "int4dq-128-sym-act_int8", "int4dq-128-sym-act_fp8"]


def test_a_scheme_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        parse("int4wo").group_size = 64


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("int4wo-128-asym", "int4wo-128"),
        ("int4wo-sym-64", "int4wo-64-sym"),
        ("int4wo-sym", "int4wo-128-sym"),
        ("fp4wo-32", "mxfp4wo"),
        ("mxfp8", "fp8wo"),
        ("Q8_0", "int8wo"),
        ("Q4_0", "int4wo-32-sym"),
        ("Q4_K_M", "iq4wo-32"),
        ("W4A16", "int4wo-128-sym"),
    ],
)
def test_advice_keeps_the_kind_of_weight_that_was_asked_for(text, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        parse(text)

"""Flag and State: contexts, `update`, environment variables and absl flags."""

import concurrent.futures
import json

import jax
import pytest
from absl import flags as absl_flags

import te_jax as te
from te_jax._src.base import flags
from tests.support import run_python

NVTE = "NVTE_JAX_ENFORCE_V2_GROUPED_GEMM"


@pytest.fixture
def declare(monkeypatch):
    """Declares a new option named `trial`, as an import would under the given environment."""

    def declare(kind, *args, environment=None, **kwargs):
        for variable, text in (environment or {}).items():
            monkeypatch.setenv(variable, text)
        return kind("trial", *args, "Help.", **kwargs)

    yield declare
    if flags.OPTIONS.pop("trial", None) is not None:
        delattr(absl_flags.FLAGS, "te_jax_trial")


def test_defaults():
    assert {name: getattr(te.config, name).value for name in flags.OPTIONS} == {
        "enforce_v2_grouped_gemm": False,
        "stream_annotation": True,
        "grouped_gemm_backend": "auto",
        "ep_transport": "auto",
        "compute_capability": "auto",
        "sm_margin": 0,
        "check_values": False,
        "replace_ragged_dot": False,
        "log_fallbacks": True,
    }


@pytest.mark.parametrize(
    ("text", "value"),
    [(t, True) for t in ("1", "true", "YES", "On")]
    + [(t, False) for t in ("0", "False", "no", "OFF")],
)
def test_booleans_from_the_environment(text, value, declare):
    state = declare(te.config.bool_state, not value, environment={"TE_JAX_TRIAL": text})
    assert state.value is value


@pytest.mark.parametrize("text", ["banana", "2", ""])
def test_anything_else_is_an_error_that_names_the_variable(text, declare):
    with pytest.raises(ValueError, match=f"variable OLD must be one of 1/0.*; got '{text}'"):
        declare(te.config.bool_state, False, variables=["OLD"], environment={"OLD": text})


def test_te_jaxs_own_variable_comes_first_and_is_read_once(declare, monkeypatch):
    environment = {"TE_JAX_TRIAL": "0", "OLD": "1"}
    state = declare(te.config.bool_state, True, variables=["OLD"], environment=environment)
    monkeypatch.setenv("TE_JAX_TRIAL", "1")
    assert state.value is False


def test_precedence(declare):
    state = declare(te.config.enum_state, list("abcd"), environment={"TE_JAX_TRIAL": "b"})
    assert state.value == "b"
    with state("d"):
        te.config.update("trial", "c")
        assert state.value == "d"
    assert state.value == "c"


def test_a_context_is_for_one_thread_and_an_update_for_all(declare):
    state = declare(te.config.int_state, 0, maximum=9)
    te.config.update("trial", 1)
    with state(2), concurrent.futures.ThreadPoolExecutor() as pool:
        assert (state.value, pool.submit(lambda: state.value).result()) == (2, 1)


def test_a_state_is_in_the_jit_cache_key(declare):
    state = declare(te.config.int_state, 0, maximum=9)
    read = jax.jit(lambda: state.value)
    assert read() == 0
    with state(2):
        assert read() == 2
    te.config.update("trial", 1)
    assert read() == 1


def test_a_flag_is_set_at_most_once(declare):
    flag = declare(te.config.bool_flag, True)
    te.config.update("trial", False)
    with pytest.raises(RuntimeError, match="trial can be set only once"):
        te.config.update("trial", True)
    assert flag.value is False
    assert not callable(flag)


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("check_values", "banana", "one of 1/0"),
        ("grouped_gemm_backend", "v3", "one of auto, v2, v2_portable"),
        ("sm_margin", -1, "an integer from 0"),
        ("sm_margin", 1.5, "an integer from 0"),
        ("compute_capability", "sm90", "auto or a version such as 9.0"),
    ],
)
def test_bad_values(name, value, allowed):
    for attempt in (getattr(te.config, name), lambda value: te.config.update(name, value)):
        with pytest.raises(ValueError, match=f"{name} must be {allowed}.*; got {value!r}"):
            attempt(value)


def test_misuse():
    with pytest.raises(ValueError, match=r"Unknown option 'enforce'.*enforce_v2_grouped_gemm"):
        te.config.update("enforce", True)
    with pytest.raises(TypeError, match=r"check_values\.value"):
        bool(te.config.check_values)


PROGRAM = """
import json
from absl import app
import te_jax as te

def show():
    names = "enforce_v2_grouped_gemm stream_annotation check_values sm_margin log_fallbacks"
    print(json.dumps([getattr(te.config, name).value for name in names.split()]))

show()
app.run(lambda argv: show())
"""


def test_flags_override_the_environment_in_a_real_absl_program():
    result = run_python(
        PROGRAM,
        "--note_jax_stream_annotation",
        "--te_jax_check_values",
        "--te_jax_sm_margin=8",
        "--te_jax_log_fallbacks=off",
        env={NVTE: "1", "TE_JAX_SM_MARGIN": "4"},
    )
    before, after = map(json.loads, result.stdout.splitlines())
    assert before == [True, True, False, 4, True]
    assert after == [True, False, True, 8, False]


def test_a_bad_flag_or_variable_stops_a_program():
    result = run_python(PROGRAM, "--te_jax_ep_transport=pigeon")
    assert result.returncode != 0
    assert "--te_jax_ep_transport must be one of auto, ragged, padded" in result.stderr
    result = run_python(PROGRAM, env={NVTE: "banana"})
    assert result.returncode != 0
    assert f"{NVTE} must be one of" in result.stderr

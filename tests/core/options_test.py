"""Flag and State: contexts, `update`, environment variables and absl flags."""

import concurrent.futures
import copy
import json
import pickle

import jax
import pytest
from absl import flags as absl_flags
from absl.testing import flagsaver

import te_jax as te
from te_jax._src.core import flags
from tests.support import run_python

NVTE = "NVTE_JAX_ENFORCE_V2_GROUPED_GEMM"
FLAGS = absl_flags.FLAGS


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
        "batch_invariant": False,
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


@pytest.fixture(params=[te.config.bool_state, te.config.bool_flag])
def option(request, declare):
    """An option of each kind, which is off."""
    return declare(request.param, False)


def from_a_flagfile(path):
    path.write_text("--te_jax_trial\n")
    parser = absl_flags.FlagValues()  # Parsing FLAGS itself would outlast the test.
    parser["te_jax_trial"] = FLAGS["te_jax_trial"]
    parser(["program", f"--flagfile={path}"])


@pytest.mark.parametrize(
    "turn_on",
    [
        lambda _: setattr(FLAGS, "te_jax_trial", True),
        lambda _: setattr(FLAGS["te_jax_trial"], "value", "on"),
        lambda _: FLAGS["te_jax_trial"].parse("yes"),
        lambda _: FLAGS.set_default("te_jax_trial", True),
        lambda _: te.config.update("trial", True),
        from_a_flagfile,
    ],
)
def test_every_way_of_setting_is_seen_and_restored(turn_on, option, tmp_path):
    read = jax.jit(lambda: option.value) if callable(option) else lambda: option.value
    assert not read()
    saved = flagsaver.save_flag_values()
    saved["te_jax_trial"] = pickle.loads(pickle.dumps(saved["te_jax_trial"]))
    turn_on(tmp_path / "flags")
    assert (option.value, FLAGS["te_jax_trial"].value, read()) == (True, True, True)
    flagsaver.restore_flag_values(saved)
    assert (option.value, FLAGS["te_jax_trial"].value, read()) == (False, False, False)
    te.config.update("trial", True)
    assert FLAGS.te_jax_trial is True


@pytest.mark.parametrize(
    ("saver", "on", "off"), [(flagsaver.flagsaver, True, False), (flagsaver.as_parsed, "1", "0")]
)
def test_flagsaver_nests_and_decorates(saver, on, off, option):
    te.config.update("trial", False)
    with saver(te_jax_trial=on):
        assert saver(te_jax_trial=off)(lambda: option.value)() is False
        assert option.value is True
    assert option.value is False


def test_a_deep_copy_is_independent(option):
    copied = copy.deepcopy(FLAGS)
    copied.te_jax_trial = True
    assert (copied["te_jax_trial"].value, option.value) == (True, False)


def test_a_bad_assignment_changes_nothing(option):
    with pytest.raises(absl_flags.IllegalFlagValueError, match="--te_jax_trial must be one of"):
        FLAGS.te_jax_trial = "banana"
    assert option.value is False


@pytest.mark.parametrize(("environment", "unset"), [({}, 2), ({"TE_JAX_TRIAL": "1"}, 1)])
def test_a_new_default_comes_last(environment, unset, declare):
    state = declare(te.config.int_state, 0, maximum=9, environment=environment)
    FLAGS.set_default("te_jax_trial", 2)
    assert state.value == unset
    te.config.update("trial", 3)
    FLAGS.set_default("te_jax_trial", 2)
    assert state.value == 3
    FLAGS["te_jax_trial"].unparse()
    assert state.value == unset


def test_an_option_stays_off_if_it_cannot_be_prepared(declare):
    def prepare():
        raise RuntimeError("not today")

    state = declare(te.config.bool_state, False)
    state.when_on(prepare)
    for turn_on in state, lambda on: te.config.update("trial", on), FLAGS["te_jax_trial"].parse:
        with pytest.raises(RuntimeError, match="not today"):
            turn_on(True)
        assert (state.value, FLAGS["te_jax_trial"].value) == (False, False)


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

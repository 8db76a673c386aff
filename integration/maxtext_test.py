"""The real MaxText trains a tiny DeepSeek on te_jax, with the losses that it has on its own."""

import importlib.util
import json
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest

MAXTEXT = pathlib.Path(importlib.util.find_spec("maxtext").origin).parent
# These two keep MaxText from looking for Google Cloud. Never run it without them.
ENVIRONMENT = {"DECOUPLE_GCLOUD": "TRUE", "JAX_PLATFORMS": "cpu"}
OFFLINE = [
    str(MAXTEXT / "configs/decoupled_base_test.yml"),
    "hardware=cpu",
    "skip_jax_distributed_system=True",
    "dataset_type=synthetic",
    "enable_goodput_recording=False",
    "monitor_goodput=False",
    "enable_gcp_goodput_metrics=False",
    "enable_gcp_step_deviation_metrics=False",
    "report_heartbeat_metric_for_gcp_monitoring=False",
    "report_performance_metric_for_gcp_monitoring=False",
    "enable_tensorboard=False",
]

STEPS = 4
MODEL = {
    "model_name": "deepseek3-tiny",
    "override_model_config": True,
    "base_num_decoder_layers": 3,
    "first_num_dense_layers": 1,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "vocab_size": 256,
    "max_target_length": 32,
    "sparse_matmul": True,
    "megablox": False,
    "prefuse_moe_weights": True,
    "dtype": "float32",
    "learning_rate": 0.01,
    "learning_rate_schedule_steps": STEPS,
    "steps": STEPS,
    "ici_expert_parallelism": 2,
    "ici_fsdp_parallelism": 2,
}
# XLA has no ragged all-to-all on the CPU, and MaxText's other way of exchanging tokens needs none.
RING = {"use_ring_of_experts": True}
MOE_BLOCK = {
    "te_moe_block": True,
    "quantization": "te_no_quant",
    "te_gmm_quantization": "te_no_quant",
}

STOCK = ["-m", "maxtext.trainers.pre_train.train"]
ON_TE_JAX = ["-m", "te_jax", "run", *STOCK]
OFF_GPU = ["-m", "te_jax", "run", str(pathlib.Path(__file__).with_name("maxtext_off_gpu.py"))]


def run(folder, program, settings, devices=4):
    """What the program wrote to its standard error."""
    pairs = [f"{name}={value}" for name, value in (MODEL | settings).items()]
    result = subprocess.run(
        [sys.executable, *program, *OFFLINE, f"base_output_directory={folder}", *pairs],
        cwd=folder,
        env=os.environ | ENVIRONMENT | {"JAX_NUM_CPU_DEVICES": str(devices)},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stderr[-8000:]
    return result.stderr


def train(folder, program, settings, devices=4):
    """Each step's loss and gradient norm, and te_jax's closing report."""
    log = run(folder, program, settings | {"metrics_file": folder / "metrics"}, devices)
    steps = map(json.loads, (folder / "metrics").read_text().splitlines())
    curves = np.array([(step["learning/loss"], step["learning/raw_grad_norm"]) for step in steps])
    assert len(curves) == STEPS
    assert curves[-1, 0] < 0.8 * curves[0, 0]
    return curves, log.partition("te_jax served these calls:")[2]


def assert_same(ours, stock):
    print(f"Largest relative difference: {np.abs(ours / stock - 1).max():.2g}")
    np.testing.assert_allclose(ours, stock, rtol=1e-4)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A stock checkpoint, since with `quantization` set MaxText draws other initial weights."""
    folder = tmp_path_factory.mktemp("start")
    run(folder, STOCK, RING | {"enable_checkpointing": True, "steps": 1})
    (items,) = folder.glob("*/checkpoints/0/items")
    return {"enable_checkpointing": True, "load_parameters_path": items}


@pytest.fixture(scope="module")
def stock(tmp_path_factory, start):
    return train(tmp_path_factory.mktemp("stock"), STOCK, RING | start)[0]


@pytest.mark.parametrize(
    ("op", "program", "road"),
    [
        ("ragged_dot", ON_TE_JAX, RING),
        ("grouped_gemm", OFF_GPU, RING | {"use_te_grouped_gemm": True}),
        ("moe", OFF_GPU, MOE_BLOCK),
    ],
    ids=["ragged_dot", "grouped_dense", "moe_block"],
)
def test_a_road_with_expert_parallelism_and_fsdp(tmp_path, start, stock, op, program, road):
    ours, report = train(tmp_path, program, road | start)
    assert re.findall(r"^(\w+) +layers/moe.py:\d+ +cpu", report, re.M) == [op], report
    assert "Not served" not in report
    assert_same(ours, stock)


def test_ragged_dot_in_a_pipeline(tmp_path_factory):
    settings = RING | {"ici_pipeline_parallelism": 2, "per_device_batch_size": 2}
    stock, _ = train(tmp_path_factory.mktemp("stock"), STOCK, settings, devices=8)
    ours, report = train(tmp_path_factory.mktemp("ours"), ON_TE_JAX, settings, devices=8)
    assert re.search(r"ragged_dot +layers/moe.py:\d+ +cpu", report)
    assert "Not served" not in report
    assert_same(ours, stock)


def test_the_step_for_h100s_has_the_fused_kernels(tmp_path):
    settings = {
        "dtype": "bfloat16",
        "base_emb_dim": 512,
        "base_moe_mlp_dim": 256,
        "num_experts": 16,
        "max_target_length": 256,
        "ici_expert_parallelism": 4,
        "compile_topology": "a3",
        "compile_topology_num_slices": 1,
        "remat_policy": "custom",
        "moe_mlpwi_0": "device",
        "moe_mlpwi_1": "device",
    }
    log = run(tmp_path, [*OFF_GPU, "--compile", "step.hlo"], MOE_BLOCK | settings, devices=8)
    assert re.search(r"moe +layers/moe.py:\d+ +.*v2 \(fused\).*v2 \(wgmma\)", log)
    hlo = (tmp_path / "step.hlo").read_text()
    calls = re.findall(r'custom_call_target="te_experts_(\w+)_r\d+".*op_name="(.*?)"', hlo)
    assert {stage for stage, _ in calls} == {"up", "down_grad", "weight_grad"}
    # MaxText's names for remat reach the pre-activations, so the up product is not run again.
    assert "rematted_computation" in hlo
    assert not [stage for stage, scope in calls if "rematted_computation" in scope]
    # Each device keeps its half of H in the gradients of its four experts.
    scattered = " ".join(re.findall(r"= (.*?) reduce-scatter\(", hlo))
    assert "bf16[4,256,512]" in scattered
    assert "bf16[4,256,256]" in scattered

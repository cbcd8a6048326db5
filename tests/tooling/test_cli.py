"""The commands, as the `pagedkv` script starts them on this machine."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pagedkv
from pagedkv import cli
from pagedkv.backends import default_backend


def run_doctor(directory):
    """Return the exit status and the report. A torch.py in `directory` shadows the real torch."""
    script = "import sys, _pagedkv_launcher; sys.exit(_pagedkv_launcher.main())"
    path = [str(directory), str(Path(pagedkv.__file__).parents[1])]
    result = subprocess.run(
        [sys.executable, "-c", script, "doctor", "--json"],
        cwd=directory,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path)},
        capture_output=True,
    )
    return result.returncode, json.loads(result.stdout)


def test_doctor_describes_this_machine(tmp_path):
    status, report = run_doctor(tmp_path)
    assert report["torch"]["version"] == torch.__version__
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    assert report["backends"] == [default_backend(f"cuda:{index}") for index in gpus]
    assert report["attention_failures"] == [None for _ in gpus]
    assert status == (0 if gpus else 1), report["findings"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("print('noise'); raise OSError('libcudnn.so.8: not found')", "libcudnn.so.8"),
        ("import os; os.kill(os.getpid(), 9)", "crashed"),
    ],
)
def test_doctor_reports_a_broken_torch(tmp_path, source, cause):
    (tmp_path / "torch.py").write_text(source)
    status, report = run_doctor(tmp_path)
    [finding] = [finding for finding in report["findings"] if finding["code"] == "torch-broken"]
    assert status == 1
    assert cause in finding["cause"]


def test_demo_prints_backend_error_and_time(capsys):
    assert cli.main(["demo"]) == 0
    rows = {line.split()[0]: line.split()[1] for line in capsys.readouterr().out.splitlines()}
    assert rows["backend"] == default_backend("cuda" if torch.cuda.is_available() else "cpu")
    assert 0 < float(rows["error"]) < 2e-3
    assert float(rows["time"]) > 0


def test_demo_fails_when_the_block_copy_is_skipped(monkeypatch, capsys):
    monkeypatch.setattr(pagedkv, "copy_blocks", lambda caches, pairs: None)
    assert cli.main(["demo"]) == 1
    assert "the error should be at most" in capsys.readouterr().err


def test_invalid_device_prints_a_one_line_error(capsys):
    assert cli.main(["demo", "--device", "tpu"]) == 1
    assert capsys.readouterr().err.startswith("pagedkv demo: --device must be one of cpu")


FAKE_DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return atoi(getenv("FAKE_ERROR")); }
int cuDriverGetVersion(int* version) { *version = 11040; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "Fake GPU"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 80ul << 30; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? 8 : attribute == 76 ? 6 * device : -1;
  return 0;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("error", "capabilities"), [(0, [[8, 0], [8, 6]]), (803, [])])
def test_driver_is_queried_through_libcuda(tmp_path, monkeypatch, error, capabilities):
    library = tmp_path / "compat/libcuda.so.1"
    library.parent.mkdir()
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=FAKE_DRIVER, text=True, check=True)
    (tmp_path / "torch.py").write_text("raise ImportError('torch must not load the fake driver')")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent))
    monkeypatch.setenv("FAKE_ERROR", str(error))
    report = run_doctor(tmp_path)[1]
    driver = report["driver"]
    assert (driver["library"], driver["cuda"], driver["error"]) == (str(library), [11, 4], error)
    assert driver["gpus"] == [
        {"name": "Fake GPU", "capability": capability, "memory_mib": 81920}
        for capability in capabilities
    ]
    commands = [finding["command"] for finding in report["findings"]]
    assert ("export LD_LIBRARY_PATH=''" in commands) == bool(error)

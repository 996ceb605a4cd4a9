"""A wheel and a git URL each install outside the checkout, bring only wrapt, and run the main job."""

import json
import shutil
import sysconfig
import venv

import pytest
from support import IS_ON, ROOT, output

GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]


@pytest.mark.vllm("0.9.2")
@pytest.mark.parametrize("form", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_install_and_verify(form, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "gpu"))
    venv.create(tmp_path / "env", with_pip=True)
    pip, site = tmp_path / "env/bin/pip", next(tmp_path.glob("env/lib/*/site-packages"))
    if form == "wheel":
        output(pip, "wheel", "--no-deps", "-w", tmp_path, source)
        wanted = next(tmp_path.glob("*.whl"))
    else:
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "source"]):
            output(*GIT, *step, cwd=source)
        wanted = f"git+file://{source}"
    output(pip, "install", wanted)
    shutil.rmtree(source)
    installed = {package["name"] for package in json.loads(output(pip, "list", "--format=json"))}
    assert installed - {"pip", "setuptools"} == {"vlm-tp-patch", "wrapt"}

    command, clean = tmp_path / "env/bin/vlm-tp-patch", {"PYTHONPATH": None}
    if form == "wheel":  # a new install starts switched off
        output(command, "enable", env=clean)
        assert output(command.with_name("python"), "-c", IS_ON, env=clean) == "on=True"
        output(pip, "uninstall", "-y", "vlm-tp-patch")
        output(pip, "install", wanted)
    assert output(command.with_name("python"), "-c", IS_ON, env=clean) == "on=False"

    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))  # vLLM, without a second download
    where = output(command.with_name("python"), "-c", "import vlm_tp_patch as p; print(p.__file__)", env=clean)
    assert where.startswith(str(site))
    printed = output(command, "verify", "--case", "deepseek-vl2", "--require-split", env=clean)
    assert printed.endswith("2 of 2 hold") and "engine arguments" not in printed

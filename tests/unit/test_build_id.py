import re
import shutil
import sys

from support import ROOT, output

from vlm_tp_patch import __version__


def test_builds_look_alike_only_if_their_modules_are(tmp_path):
    package = shutil.copytree(ROOT / "vlm_tp_patch", tmp_path / "vlm_tp_patch")

    def version(folder=tmp_path):
        return output(sys.executable, "-m", "vlm_tp_patch", "--version", cwd=folder)

    first = version(ROOT)
    assert re.fullmatch(re.escape(__version__) + r"\+[0-9a-f]{8}", first)
    (package / "._settings.py").write_text("an archive's leftover")
    assert version() == first
    with (package / "encoder/executor.py").open("a") as file:
        file.write("# changed\n")
    assert version() != first

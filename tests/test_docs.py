import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.videos import write_video

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_python_examples_run(tmp_path):
    write_video(tmp_path / "data" / "saycam" / "S_20200215_0614_01.mp4")
    pages = [ROOT / "docs" / "shards.md", *PAGES]  # that one makes the set that the others read
    examples = [
        code for p in pages for code in re.findall(r"```python\n(.*?)```", p.read_text(), re.S)
    ]
    assert len(examples) >= 4
    subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=tmp_path, check=True)


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / file if file else page).read_text(errors="replace")
            headings = re.findall(r"^#+ (.*)", text.lower(), re.M)
            assert not anchor or anchor in [h.replace(" ", "-") for h in headings], (page, anchor)


def test_make_shards_keeps_paths_as_text(tmp_path):
    videos = tmp_path / "the lab's videos; (new)"
    write_video(videos / "A_20200215_0614_01.mp4")
    shutil.copy(ROOT / "Makefile", tmp_path)
    installed = [f"BIN={Path(sys.executable).parent}", "-o", ".venv/installed-core"]
    options = ["CHILD=A", f"VIDEOS={videos}", "WORKSPACE=my space", "ARGS=--fps 1"]
    subprocess.run(["make", *installed, "shards", *options], cwd=tmp_path, check=True)
    assert (tmp_path / "my space" / "shards" / "A" / "A-000000.tar").exists()

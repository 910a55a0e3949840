"""The code in the manual that needs the CUDA compiler."""

import runpy

import pytest
from test_docs import FOR_GPU, PAGES, blocks, name

BLOCKS = {name(page): b for page in PAGES if (b := [*filter(FOR_GPU.match, blocks(page))])}


@pytest.mark.parametrize("page", BLOCKS)
def test_a_pages_code_compiles_for_gpus(page, capsys, tmp_path):
    (script := tmp_path / "page.py").write_text("\n".join(BLOCKS[page]))
    runpy.run_path(str(script))
    assert "redist.jit" in capsys.readouterr().out

from pathlib import Path

import pytest

from corelet.agent import load_config


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(*texts, flags=None):
        paths = [Path(f"{number}.hcl") for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_bytes(text.encode())
        return load_config(paths, flags)

    return load
